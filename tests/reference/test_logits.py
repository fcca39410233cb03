"""The engine against transformers. These need torch."""

import numpy as np
import pytest
import transformers

from sessionstore.engine import Engine
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.sources import hub
from tests.reference import tiny
from tests.support.models import FAMILIES, PROMPT, REAL, RECORDED_POSITIONS, TINY, prompt_ids

MESSAGES = [
    {"role": "user", "content": "Name three rivers in Italy.\n  Números: 1234, 日本語 🙂"},
    {"role": "assistant", "content": "The Po, the Tiber and the Arno. " * 25},
    {"role": "user", "content": "Which is longest?"},
]


def test_the_real_models_prompt_and_logits(store):
    engine, folder = Engine.load(REAL, store=store), hub.locate(REAL)
    prompt = prompt_ids(engine, MESSAGES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert prompt == tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    result = engine.generate(prompt, max_tokens=12)
    expected = tiny.logits(folder, prompt + result.tokens)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(result.prompt_logits, expected[0], atol=5e-4, rtol=0)
    assert result.tokens == expected.argmax(axis=-1).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_recorded_logits_are_those_of_transformers(family):
    computed = tiny.logits(TINY / family, PROMPT)[RECORDED_POSITIONS]
    np.testing.assert_allclose(np.load(TINY / family / "logits.npy"), computed, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "is_published_form"),
    [(name, True) for name in [*FAMILIES, *tiny.FURTHER_CONFIGS]]
    + [("qwen3.5-moe", False), ("gemma3-vision", False), ("lfm2-moe", False), ("lfm3", False)],
)
def test_a_newly_saved_checkpoint_agrees_over_a_long_context(family, is_published_form, tmp_path):
    tiny.make(family, tmp_path / family, save_original_format=is_published_form)
    tokens, model = (PROMPT + PROMPT[::-1]) * 2, Engine.load(tmp_path / family).model
    (logits,) = model.forward([Chunk(tokens, 0, model.geometry.allocate(len(tokens)))])
    np.testing.assert_allclose(logits, tiny.logits(tmp_path / family, tokens)[-1], atol=1e-4, rtol=0)
