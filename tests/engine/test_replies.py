from collections import Counter

import numpy as np
import pytest

from sessionstore.engine import Engine, Sampling, Watcher
from sessionstore.engine.sampling import Sampler
from tests.support.models import PROMPT, script_reply

LOGITS = np.log(np.array([0.1, 0.5, 0.05, 0.35], np.float32))


def shares(**options):
    sampler = Sampler(Sampling(seed=0, **options))
    counts = Counter(sampler.choose(LOGITS) for _ in range(4000))
    return [counts[token] / 4000 for token in range(4)]


def test_sampling_follows_temperature_and_top_p():
    assert shares(temperature=0) == [0, 1, 0, 0]
    assert shares(temperature=1) == pytest.approx([0.1, 0.5, 0.05, 0.35], abs=0.03)
    assert shares(temperature=0.5) == pytest.approx([0.026, 0.649, 0.006, 0.318], abs=0.03)
    nucleus = shares(temperature=1, top_p=0.8)
    assert nucleus == pytest.approx([0, 0.588, 0, 0.412], abs=0.03) and nucleus[0] == nucleus[2] == 0
    assert shares(temperature=1, top_p=0) == [0, 1, 0, 0]


def test_top_k_min_p_and_the_penalty_for_repeating():
    for options in ({"top_k": 2}, {"min_p": 0.5}):
        assert shares(temperature=1, **options) == pytest.approx([0, 0.588, 0, 0.412], abs=0.03)
    assert shares(temperature=1, top_k=2, top_p=0.55) == [0, 1, 0, 0]
    sampler = Sampler(Sampling(repetition_penalty=2), prompt=[1])
    assert [sampler.choose(LOGITS) for _ in range(2)] == [3, 1]


def test_penalties_count_the_tokens_of_the_reply():
    present, frequent = Sampler(Sampling(presence_penalty=1)), Sampler(Sampling(frequency_penalty=1))
    assert [present.choose(LOGITS) for _ in range(5)] == [1, 3, 1, 1, 1]
    assert [frequent.choose(LOGITS) for _ in range(5)] == [1, 3, 1, 3, 0]


def test_a_seed_repeats_a_reply(tiny):
    engine = Engine.load(tiny)
    first, again, other = (
        engine.generate(PROMPT, max_tokens=12, temperature=1, seed=seed) for seed in (1, 1, 2)
    )
    assert first.tokens == again.tokens != other.tokens


def streamed(tiny, text, **options):
    engine, pieces = Engine.load(tiny), []
    script_reply(engine, engine.tokenizer.encode(text))
    result = engine.generate(PROMPT, watcher=Watcher(on_text=pieces.append), **options)
    assert "".join(pieces) == result.text
    return pieces, result.finish_reason


def test_streaming_never_splits_a_character(tiny):
    assert streamed(tiny, "é日🙂!<|im_end|>") == (["é", "日", "🙂", "!"], "stop")
    assert streamed(tiny, "a🙂", max_tokens=3) == (["a"], "length")


def test_a_stop_string_is_never_shown_and_its_false_start_is(tiny):
    assert streamed(tiny, "aENbEND.", stop=["END", "zz"]) == (["a", "ENb"], "stop")
    assert streamed(tiny, "aEN", stop="END", max_tokens=3) == (["a", "EN"], "length")
    assert streamed(tiny, "hello", stop="ll") == (["he"], "stop")
