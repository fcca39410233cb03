import pytest

from benchmarks import overload
from benchmarks.soak import MODELS, Soak
from tests.support import commands
from tests.support.models import tiny_copy


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_short_soak(store, tmp_path, cached_kernels, monkeypatch, family):
    monkeypatch.setattr(commands, "parent", None)  # It watches the memory of a server as users start it.
    model = tiny_copy(family, tmp_path / "model", max_position_embeddings=4096, rope_scaling=None)
    # Without its markers of thinking, a reply's whole text is its content.
    tokenizer = model / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("think>", "other>"))
    seen = Soak(store, model, seed=1).run(60, 4)
    print(seen)
    assert all(seen[event] for event in ("kills", "evictions", "from disk", "from memory", "reason damaged"))
    assert all(seen[f"by {model}"] for model in MODELS)


def test_the_costliest_input_is_answered_under_a_memory_cap(tmp_path, cached_kernels):
    """Past the cap, an allocation fails and a request gets the wrong status, which `on_the_engine` asserts."""
    assert len(overload.on_the_engine(tmp_path)) == len(list(overload.bodies())) + 1
