"""Drafts change no token, log-probability or stored byte, and come only from the user's own text."""

import math
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sessionstore import InvalidInput, Store
from sessionstore.conversation.events import Logprob
from sessionstore.conversation.messages import Message
from sessionstore.conversation.tools import Tool, Toolset
from sessionstore.engine import Chat, Engine, ModelError, Watcher
from sessionstore.engine.backend import EngineBackend
from sessionstore.engine.speculation.drafter import MOST_DRAFTS, Drafter
from sessionstore.engine.speculation.gate import Gate
from sessionstore.engine.speculation.lookup import Lookup
from sessionstore.runtime import turn
from sessionstore.runtime.requests import Request, Sampling
from tests.support.models import FAMILIES, PROMPT, REAL, TINY, script_reply, tiny_copy
from tests.support.state import flip
from tests.support.tools import object_of

SECRET = list(range(200, 240))
SAMPLINGS = [
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 20, "presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"repetition_penalty": 1.3, "logit_bias": {5: 2.0}},
]


def draft_with(engine, choose_drafts):
    """Each pass takes what `choose_drafts(ids, room)` gives, whether or not that pays."""
    engine.backend.speculator.drafts = lambda drafters, rows: [
        choose_drafts(each.ids, each.room)[: each.room] for each in drafters
    ]


def take_every_guess(engine):
    gate = engine.backend.speculator.gate
    gate.choose = lambda rows, chances: list(map(len, chances))
    gate.seconds = lambda rows: 1e3
    return engine


def spoilt(truth, choose):
    """Right drafts of every length, of which half have one wrong token somewhere."""

    def drafts(ids, room):
        right = [*truth[len(ids) :], 7, 7][: choose.randint(0, 9)]
        if right and choose.random() < 0.5:
            at = choose.randrange(len(right))
            right[at] = (right[at] + 1) % 290
        return right

    return drafts


def outcome(engine, **fields):
    """A turn's result, and all that must not depend on drafts."""
    events = []
    result = turn.run(engine.backend, Request(logprobs=3, **fields), events.append).result
    logprobs = [event for event in events if isinstance(event, Logprob)]
    return result, (result.tokens, result.text, result.finish_reason, logprobs)


def stored(engine, ids, user="default"):
    hit = engine.store.load(engine.geometry, [*ids, 1], user=user)
    return hit.length, [array.tobytes() for array in (*hit.state.values(), *(hit.checkpoint or {}).values())]


@pytest.fixture
def other_store(tmp_path):
    with Store(tmp_path / "other") as opened:
        yield opened


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_that_are_right_wrong_or_cut_change_no_bit(family, store, other_store, tmp_path):
    folder, choose = tiny_copy(family, tmp_path / "model", ends=False), random.Random(family)
    options = choose.choice([{}, {"weights": "int4", "kv_type": "int8"}, {"kv_type": "float16"}])
    plain = Engine.load(folder, store=store, draft="off", **options)
    drafting = Engine.load(folder, store=other_store, **options)
    for seed, settings in enumerate(SAMPLINGS):
        prompt = PROMPT[seed:]
        fields = {
            "prompt": prompt,
            "sampling": Sampling(max_tokens=choose.randint(30, 50), seed=seed, **settings),
        }
        undrafted, expected = outcome(plain, **fields)
        draft_with(drafting, spoilt(prompt + undrafted.tokens, choose))
        result, found = outcome(drafting, **fields)
        assert found == expected and undrafted.drafted_tokens == 0 < result.accepted_tokens
        assert stored(drafting, prompt + result.tokens) == stored(plain, prompt + result.tokens)
    assert other_store.stats().tokens_written == store.stats().tokens_written


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_a_pass_may_go_wrong_or_end_at_each_of_its_rows(family, store, other_store):
    plain, drafting = (
        Engine.load(TINY / family, store=store, draft="off"),
        Engine.load(TINY / family, store=other_store),
    )
    sampling = {"temperature": 1.0, "seed": 1, "logit_bias": dict.fromkeys(plain.model.end_tokens, -100)}
    truth = PROMPT + plain.generate(PROMPT, max_tokens=30, **sampling).tokens
    for count in range(16):
        user, most = f"user {count}", {"max_tokens": count + 3}
        right = truth[len(PROMPT) + 1 :][:count]
        draft_with(
            drafting, lambda ids, room, right=right: [*right, 0, 0] if len(ids) == len(PROMPT) + 1 else []
        )
        results = [each.generate(PROMPT, user=user, **most, **sampling) for each in (plain, drafting)]
        assert results[0].tokens == results[1].tokens and results[1].accepted_tokens == count
        assert stored(drafting, truth, user) == stored(plain, truth, user)


def test_a_stop_string_or_a_cancel_within_a_pass_keeps_no_later_row(tmp_path, store, other_store):
    folder, sampling = tiny_copy("lfm2", tmp_path / "model", ends=False), {"temperature": 1.0, "seed": 3}
    plain, drafting = Engine.load(folder, store=store, draft="off"), Engine.load(folder, store=other_store)
    letters = {plain.tokenizer.id_of(letter): 50.0 for letter in "abcdefghijklmnopqrstuvwxyz"}
    sampling |= {"logit_bias": letters, "max_tokens": 40}
    whole = plain.generate(PROMPT, user="whole", **sampling)
    truth = PROMPT + whole.tokens
    draft_with(drafting, lambda ids, room: truth[len(ids) :])
    for at in range(2, 20):
        stop, user = whole.text[at : at + 3], f"user {at}"
        expected, found = (
            each.generate(PROMPT, user=user, stop=stop, **sampling) for each in (plain, drafting)
        )
        assert (found.tokens, found.text, found.finish_reason) == (expected.tokens, expected.text, "stop")
        assert stored(drafting, truth, user) == stored(plain, truth, user)

    cancel, forward = threading.Event(), drafting.model.forward
    drafting.model.forward = lambda chunks: (chunks[0].drafts and cancel.set(), forward(chunks))[1]
    cut = drafting.generate(PROMPT, watcher=Watcher(cancel=cancel), **sampling)
    plain.generate(PROMPT, **sampling | {"max_tokens": len(cut.tokens)})
    assert cut.finish_reason == "cancelled" and cut.tokens == whole.tokens[:17]
    assert stored(drafting, truth) == stored(plain, truth)


KILLED = """
import os, sys
from sessionstore import Store
from sessionstore.engine import Engine
from tests.support.models import PROMPT
engine = Engine.load(sys.argv[1], store=Store(sys.argv[2]))
engine.generate(PROMPT, max_tokens=9, session="s")
engine.backend.speculator.drafts = lambda drafters, rows: [[7, 8, 9]]
engine.model.cut = lambda chunk, count: os.kill(os.getpid(), 9)
engine.generate(engine.store.session("s").tokens + PROMPT, max_tokens=9, session="s")
"""


def test_a_kill_before_the_rejected_rows_are_dropped_stores_none(store, other_store):
    folder = TINY / "qwen3.5"
    killed = subprocess.run([sys.executable, "-c", KILLED, folder, other_store.path], check=False)
    assert killed.returncode == -signal.SIGKILL
    plain, drafting = Engine.load(folder, store=store, draft="off"), Engine.load(folder, store=other_store)
    prompt = PROMPT + plain.generate(PROMPT, max_tokens=9).tokens + PROMPT
    expected, found = (each.generate(prompt, max_tokens=9).tokens for each in (plain, drafting))
    assert found == expected and stored(drafting, prompt + found) == stored(plain, prompt + found)


def test_replies_in_one_pass_each_keep_their_own_drafts_as_their_slots_grow(tmp_path, store):
    folder = tiny_copy("qwen3.5", tmp_path / "model", ends=False, max_position_embeddings=1024)
    plain, drafting = Engine.load(folder, draft="off"), Engine.load(folder, store=store)
    drafting.backend = EngineBackend(drafting.model, store, None, serves=True)

    def reply(engine, seed):
        return engine.generate(
            [seed, *PROMPT], user=str(seed), temperature=1.0, seed=seed, max_tokens=300
        ).tokens

    expected, choose = [reply(plain, seed) for seed in range(4)], random.Random(0)
    draft_with(drafting, lambda ids, room: spoilt([ids[0], *PROMPT, *expected[ids[0]]], choose)(ids, room))
    together, forward = [], drafting.model.forward
    drafting.model.forward = lambda chunks: (
        together.append(sum(c.drafts > 0 for c in chunks)) or forward(chunks)
    )
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda seed: reply(drafting, seed), range(4))) == expected
    assert max(together) > 1


def test_a_draft_that_overflows_spoils_nothing(tiny):
    plain, drafting = Engine.load(tiny, draft="off"), Engine.load(tiny)
    decoder = drafting.model._decoder
    decoder._embeddings = decoder._embeddings.copy()
    decoder._embeddings[289] = 0x7FC0 if decoder._embeddings.dtype == np.uint16 else np.nan
    draft_with(drafting, lambda ids, room: [289])
    expected, found = (
        each.generate(PROMPT[:9], max_tokens=8, logit_bias={289: -100}) for each in (plain, drafting)
    )
    assert found.tokens == expected.tokens and found.drafted_tokens == 1


def test_what_a_schema_or_a_tool_forces_is_drafted(tiny):
    schema = object_of(temperature_in_celsius={"enum": [1, 2]}, wind_direction={"enum": ["north", "south"]})
    plain, drafting = Engine.load(tiny, draft="off"), take_every_guess(Engine.load(tiny))
    tools = Toolset((Tool("weather", "", schema),), choice="required")
    for seed, fields in enumerate([{"schema": schema}, {"toolset": tools}] * 2):
        fields = fields | {"messages": [Message.of("user", "?")], "thinking": False}
        sampling = Sampling(temperature=1.0, seed=seed, max_tokens=200)
        (_, expected), (result, found) = (
            outcome(each, sampling=sampling, **fields) for each in (plain, drafting)
        )
        assert found == expected and result.accepted_tokens >= len("temperature_in_celsius")


def accepted_of_the_secret(tiny, store, user="ada"):
    """A new engine's model says the secret, which is not in its prompt."""
    engine = take_every_guess(Engine.load(tiny, store=store))
    script_reply(engine, SECRET)
    request = Request(sampling=Sampling(max_tokens=len(SECRET)), prompt=[9, 8], user=user, save=False)
    return turn.run(engine.backend, request).result.accepted_tokens


@pytest.mark.parametrize("session", ["diary", None])
def test_drafts_come_from_the_users_own_stored_words_until_they_are_erased(tiny, store, session):
    Engine.load(tiny, store=store).generate([*PROMPT[:5], *SECRET], user="ada", session=session, max_tokens=0)
    assert accepted_of_the_secret(tiny, store) > 30
    assert accepted_of_the_secret(tiny, store, "bob") == 0
    if session:
        store.prune(max_bytes=0)
        assert accepted_of_the_secret(tiny, store) > 30
    store.delete(session, user="ada") if session else store.delete_user("ada")
    assert accepted_of_the_secret(tiny, store) == 0


def test_a_delete_during_a_reply_ends_its_drafts_from_the_store(tiny, store):
    Engine.load(tiny, store=store).generate([*PROMPT[:5], *SECRET], user="ada", session="diary", max_tokens=0)
    engine = take_every_guess(Engine.load(tiny, store=store))
    script_reply(engine, SECRET)
    forward = engine.model.forward

    def deleting(chunks):
        if store.sessions() and chunks[0].drafts:
            store.delete("diary", user="ada")
        return forward(chunks)

    engine.model.forward = deleting
    assert 0 < engine.generate([9, 8], user="ada", max_tokens=len(SECRET)).drafted_tokens <= MOST_DRAFTS


def test_the_stored_ids_that_are_read_are_the_latest_and_bounded(tiny, store):
    engine = Engine.load(tiny, store=store)
    for number in range(10, 20):
        engine.generate([number] * 20, session=str(number), max_tokens=0)
    store.save(engine.geometry, [7] * 20, engine.geometry.allocate(20), shared=True)
    Engine.load(TINY / "llama", store=store).generate([8] * 20, session="of another model", max_tokens=0)
    runs = [run.tolist() for run in store.recent_tokens(engine.geometry, limit=100)]
    assert runs == [[19] * 20, [18] * 20, [17] * 10] * 2


def test_lookup_takes_the_longest_match_then_the_most_votes_and_never_crosses_texts():
    def guessed(ids, *texts):
        return [guess.token for guess in Lookup([np.int32(text) for text in texts]).guesses(ids, [], 5)]

    assert guessed([1, 2, 3], [9, 2, 3, 4], [1, 2, 3, 5, 6], [7]) == [5, 6]
    assert guessed([2, 3], [2, 3, 4], [2, 3, 5], [2, 3, 5]) == [5]
    assert guessed([1, 2, 1, 2]) == [1, 2, 1, 2, 1]
    assert guessed([1, 2, 3]) == guessed([2, 3], [2, 3]) == guessed([2, 3], [3, 4]) == []


def test_a_reply_learns_that_its_guesses_are_wrong(tiny):
    ids, choose = [], random.Random(0)
    drafter, chances = Drafter(Engine.load(tiny).model, ids, list), []
    for token in choose.sample(range(100, 290), 12):
        ids += [token, 3, 4, 5]
        drafter.look_up(1)
        chances += drafter.chances
    assert chances[-1] < chances[0] / 4


@pytest.mark.parametrize(("knee", "taken"), [(0.3, 0), (3, 1), (40, 4)])
def test_the_gate_learns_what_rows_cost_on_a_noisy_machine(knee, taken):
    gate, choose = Gate(), random.Random(0)
    for number in range(200):
        rows, level = (
            choose.choice([1, 1, 2, 4, 9]),
            (1 + number // 50) * choose.choice([1, 1.02, 0.98] * 5 + [3]),
        )
        gate.note_pass(1, rows, level * math.hypot(knee, rows))
    assert gate.choose(1, [[0.4, 0.16, 0.06, 0.03]]) == [taken]
    assert gate.choose(2, [[1.0] * 3, []]) == [3 if taken else 0, 0]


@pytest.mark.parametrize(("family", "draft"), [("qwen3", "qwen3"), ("qwen3.5", "qwen3.5"), ("llama", "lfm2")])
def test_a_draft_model_changes_no_bit_and_resumes_from_the_store(family, draft, tmp_path, store, other_store):
    folder, small = (
        tiny_copy(name, tmp_path / role, ends=False, max_position_embeddings=1024)
        for name, role in ((family, "main"), (draft, "small"))
    )
    plain = Chat(Engine.load(folder, store=other_store, draft="off"), "s")
    for text, most in (("Hello there. " * 9, 300), ("More", 20)):
        engine = take_every_guess(Engine.load(folder, store=store, draft=small))
        model, starts = engine.backend.speculator.model, []
        model.guess = lambda chunks, guess=model.guess, starts=starts: (
            starts.extend(chunk.start for chunk in chunks.values()) or guess(chunks)
        )
        result, expected = (
            chat.say(text, max_tokens=most, temperature=2.0, seed=1) for chat in (Chat(engine, "s"), plain)
        )
        assert result.tokens == expected.tokens and result.drafted_tokens > 0
        ids = store.session("s").tokens
        assert stored(engine, ids) == stored(plain.engine, ids)
        cold = Engine(model.model, other_store, None, "off")
        length, rows = stored(Engine(model.model, store, None), ids)
        cold.generate(ids[:length], max_tokens=0, user=text)
        assert length > len(ids) - most and (length, rows) == stored(cold, ids[:length], text)
    assert starts[0] >= result.cached_tokens - 1 > 50 and len(store.sessions()) == 1
    store.delete("s")
    assert store.stats().bytes == 0


@pytest.fixture
def pair(tmp_path, store, other_store):
    """Engines with and without a draft model, on two stores."""
    folder, small = (
        tiny_copy(name, tmp_path / name, ends=False, max_position_embeddings=1024)
        for name in ("qwen3", "llama")
    )
    return take_every_guess(Engine.load(folder, store=store, draft=small)), Engine.load(
        folder, store=other_store, draft="off"
    )


def say(engine, text="More"):
    return Chat(engine, "s").say(text, max_tokens=20, temperature=2.0, seed=1)


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("share", [0.5, 1.25, 2.2])
@pytest.mark.parametrize("limit", ["max_bytes", "max_user_bytes"])
def test_a_draft_model_takes_no_room_from_its_conversation(pair, limit, share, is_pinned):
    size, kept = 180 * pair[0].geometry.bytes_per_token, []
    for engine in pair:
        say(engine, "hello there " * 20)
        if is_pinned:
            engine.store.pin("s")
        engine.store.limits(**{limit: int(share * size)})
        warnings = [say(engine).warning for _ in range(3)]
        kept.append((warnings, engine.store.session("s").cached_tokens, engine.store.stats().pinned_bytes))
        assert engine.store.verify().ok
    assert kept[0] == kept[1]
    assert pair[0].store.stats().tokens_written <= 2 * pair[1].store.stats().tokens_written


def test_a_draft_model_counts_as_no_session_and_spares_the_write_budget(pair):
    engine, prompts = pair[0], [[10 + number] * 50 for number in range(5)]
    store, small = engine.store, engine.backend.speculator.model.model.geometry
    store.limits(max_sessions=4)
    for prompt in prompts[:4]:
        engine.generate(prompt, max_tokens=20, temperature=2.0, seed=1)
    assert [store.match(each, prompt) for prompt in prompts[:4] for each in (engine.geometry, small)] == [
        50
    ] * 8
    assert store.stats().misses == 4
    store.limits(max_daily_write_bytes=store.stats().bytes_written * 3 // 2)
    assert not engine.generate(prompts[4], max_tokens=20, temperature=2.0, seed=1).warning
    assert store.match(small, prompts[4]) == 0


def test_a_draft_model_that_is_overwritten_costs_no_turn(pair, tmp_path):
    assert say(pair[0]).tokens == say(pair[1]).tokens
    for weights in (tmp_path / "llama").glob("*.safetensors"):
        flip(weights, -1)
    assert say(pair[0]).tokens == say(pair[1]).tokens and len(pair[0].store.session("s").messages) == 4
    assert pair[0].backend.speculator.model._is_lost


def test_a_real_draft_model_is_mostly_right():
    engine = take_every_guess(Engine.load(REAL, draft=REAL))
    result = Chat(engine, "s").say("Name three rivers in Italy.", max_tokens=24)
    assert result.accepted_tokens >= 0.6 * len(result.tokens)


def test_a_draft_that_cannot_serve_is_refused(tiny, monkeypatch):
    with pytest.raises(InvalidInput, match="another vocabulary"):
        Engine.load(tiny, draft=REAL)
    with pytest.raises(ModelError, match="lookup, off, or a model"):
        Engine.load(tiny, draft="no such/folder")
    assert Engine.load(tiny, draft=" Off ").backend.speculator is None
    monkeypatch.setenv("SESSIONSTORE_KERNELS", "numpy")
    assert Engine.load(tiny).generate([5, 6] * 9, max_tokens=30).drafted_tokens == 0
