"""The server's tests of agents, unchanged, with llama.cpp as the back end."""

import pytest

from tests.server.conftest import keys  # noqa: F401
from tests.server.test_agents import *  # noqa: F403
from tests.support import tiny_gguf
from tests.support.server import Server


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return tiny_gguf.llama(tmp_path_factory.mktemp("gguf") / "endless.gguf")


@pytest.fixture(params=["without tools", "with tools"])
def server(request, endless, store, tmp_path):
    """llama-server reads the calls that its template knows, and we read the others."""
    (tmp_path / "tools.jinja").write_text(tiny_gguf.TOOLS_TEMPLATE)
    flags = ["--llama-args", f"--chat-template-file {tmp_path}/tools.jinja"] * (request.param == "with tools")
    with Server("--store", store.path, "--model", endless, *flags) as running:
        yield running
