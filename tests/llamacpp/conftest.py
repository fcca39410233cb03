"""These tests need llama-server on the PATH."""

import functools

import pytest

from sessionstore.engine.sources import hub
from sessionstore.engine.sources.folder import tokenizer_in
from tests.server.conftest import keys, server, shared_server  # noqa: F401
from tests.support import tiny_gguf
from tests.support.gguf_file import convert
from tests.support.models import REAL


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    return convert(REAL, tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Gives the file that a function of `tiny_gguf` makes. Tests share it, since making one takes a second."""
    return functools.cache(
        lambda make, **options: make(tmp_path_factory.mktemp("gguf") / "m.gguf", **options)
    )


@pytest.fixture(scope="session")
def model(made):
    return made(tiny_gguf.llama)


@pytest.fixture(scope="session")
def tools_template(tmp_path_factory):
    """The flag that gives llama-server a template whose calls it can read."""
    (file := tmp_path_factory.mktemp("template") / "tools.jinja").write_text(tiny_gguf.TOOLS_TEMPLATE)
    return f"--chat-template-file {file}"


@pytest.fixture(scope="session")
def tokenizer():
    return tokenizer_in(hub.locate(REAL))
