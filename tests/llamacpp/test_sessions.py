"""The server's tests of sessions, unchanged, with llama.cpp as the back end."""

import pytest

from tests.server.test_sessions import *  # noqa: F403
from tests.support import tiny_gguf


@pytest.fixture(scope="module")
def endless(made):
    return made(tiny_gguf.llama, context_length=2**17)


@pytest.fixture(scope="module")
def flags():
    return ["--context", 2**17]
