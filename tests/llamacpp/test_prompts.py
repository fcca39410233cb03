"""The server's tests of prompts, unchanged, with llama.cpp as the back end."""

import pytest

from tests.server.test_prompts import *  # noqa: F403
from tests.server.test_prompts import DATED
from tests.support.server import Server


@pytest.fixture
def server(model, store):
    with Server("--store", store.path, "--model", model) as running:
        yield running


@pytest.fixture
def serve(model, store, tmp_path):
    (file := tmp_path / "template.jinja").write_text(DATED)

    def started(*flags, slots=1, **options):
        own = f"--chat-template-file {file} -np {slots}"
        return Server("--store", store.path, "--model", model, "--llama-args", own, *flags, **options)

    return started
