"""The chat page in Chromium, which must be on the PATH, as must llama-server. Chats run on both back ends."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny_gguf
from tests.support.models import tiny_copy
from tests.support.server import Server

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=QUIET)


@pytest.fixture(scope="session", params=["engine", "llama.cpp"])
def endless(request, tmp_path_factory, cached_kernels):
    """A tiny model that never ends its reply."""
    folder = tmp_path_factory.mktemp("model")
    if request.param == "engine":
        return tiny_copy(
            "qwen3", folder / "endless", max_position_embeddings=2**17, rope_scaling=None, ends=False
        )
    # The page samples without a seed, and could draw the end token.
    return tiny_gguf.llama(folder / "endless.gguf", context_length=2**17, **{"general.sampling.temp": 0.0})


@pytest.fixture
def flags():
    return ["--context", 2**17]


@pytest.fixture
def server(store, endless, flags):
    with Server("--store", store.path, "--model", endless, "--threads", 1, *flags) as running:
        yield running


@pytest.fixture
def page(browser, server):
    strays = []
    with contextlib.closing(browser.new_context(permissions=["clipboard-read"])) as context:
        context.on(
            "request", lambda request: request.url.startswith(server.url) or strays.append(request.url)
        )
        context.on("weberror", lambda error: strays.append(error.error))
        yield context.new_page()
    assert not strays
