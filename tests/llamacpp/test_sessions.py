"""The server's tests of sessions, unchanged, with llama.cpp as the back end."""

import pytest

from sessionstore.engine.sources import hub
from sessionstore.engine.text.tokenizer import Tokenizer
from tests.server.conftest import keys  # noqa: F401
from tests.server.test_sessions import *  # noqa: F403
from tests.support import tiny_gguf
from tests.support.models import REAL
from tests.support.server import Server


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return tiny_gguf.llama(tmp_path_factory.mktemp("gguf") / "endless.gguf", context_length=2**17)


@pytest.fixture
def server(endless, store):
    with Server("--store", store.path, "--model", endless, "--context", 2**17) as running:
        yield running


@pytest.fixture
def decode():
    return Tokenizer(hub.locate(REAL)).decode
