"""The server's tests of prompts, unchanged, with llama.cpp as the back end."""

import pytest

from sessionstore.engine.sources import hub
from sessionstore.engine.text.tokenizer import Tokenizer
from tests.server.conftest import keys  # noqa: F401
from tests.server.test_prompts import *  # noqa: F403
from tests.support import tiny_gguf
from tests.support.models import REAL
from tests.support.server import Server


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return tiny_gguf.llama(tmp_path_factory.mktemp("gguf") / "endless.gguf")


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(hub.locate(REAL))


@pytest.fixture
def serve(endless, store, tmp_path):
    def started(template, *flags, slots=1, **options):
        if not (file := tmp_path / "template.jinja").exists():
            file.write_text(template)
        own = f"--chat-template-file {file} -np {slots}"
        return Server("--store", store.path, "--model", endless, "--llama-args", own, *flags, **options)

    return started
