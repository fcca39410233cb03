import pytest

from benchmarks.soak import Soak
from tests.support.models import tiny_copy


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_short_soak(store, tmp_path, cached_kernels, family):
    model = tiny_copy(family, tmp_path / "model", max_position_embeddings=4096, rope_scaling=None)
    # Without its markers of thinking, a reply's whole text is its content.
    tokenizer = model / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("think>", "other>"))
    seen = Soak(store, model, seed=1).run(60, 4)
    print(seen)
    assert all(seen[event] for event in ("kills", "evictions", "from disk", "from memory", "reason damaged"))
