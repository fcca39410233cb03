import pytest

from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.store.keyring import Keyring
from tests.support.models import tiny_copy
from tests.support.server import Server


@pytest.fixture
def endless(tmp_path, cached_kernels):
    """A tiny model that never ends its reply, and whose long prefills take a while."""
    return tiny_copy(
        "qwen3", tmp_path / "endless", max_position_embeddings=2**17, rope_scaling=None, ends=False
    )


@pytest.fixture
def server(endless, store):
    with Server("--store", store.path, "--model", endless) as running:
        yield running


@pytest.fixture
def keys(store):
    return {user: Keyring(store).add(user) for user in ("ada", "bob", "cy")}


@pytest.fixture
def serve(endless, store):
    """Starts a server with this chat template. The engine has many slots in any case."""

    def started(template, *flags, slots=1, **options):
        (endless / "chat_template.jinja").write_text(template)
        return Server("--store", store.path, "--model", endless, *flags, **options)

    return started


@pytest.fixture
def decode(endless):
    return Tokenizer(endless).decode


@pytest.fixture
def tokenizer(endless):
    return Tokenizer(endless)
