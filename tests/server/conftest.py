import pytest

from sessionstore.engine.sources.folder import tokenizer_in
from sessionstore.store.keyring import Keyring
from tests.support.models import tiny_copy
from tests.support.server import Server


@pytest.fixture(scope="module")
def endless(tmp_path_factory, cached_kernels):
    """A tiny model that never ends its reply, and whose long prefills take a while."""
    folder = tmp_path_factory.mktemp("model") / "endless"
    return tiny_copy("qwen3", folder, max_position_embeddings=2**17, rope_scaling=None, ends=False)


@pytest.fixture(scope="module")
def flags():
    return ["--threads", 1]


@pytest.fixture
def server(endless, store, flags):
    with Server("--store", store.path, "--model", endless, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def shared_server(endless, tmp_path_factory, flags):
    """For the tests that do not mind what it has stored."""
    with Server("--store", tmp_path_factory.mktemp("shared"), "--model", endless, *flags) as running:
        yield running


@pytest.fixture
def keys(store):
    return {user: Keyring(store).add(user) for user in ("ada", "bob", "cy")}


@pytest.fixture
def tokenizer(endless):
    return tokenizer_in(endless)
