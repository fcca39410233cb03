"""These tests need llama-server on the PATH."""

import pytest

from tests.support.gguf_file import convert
from tests.support.models import REAL


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    return convert(REAL, tmp_path_factory.mktemp("gguf") / "smol.gguf")
