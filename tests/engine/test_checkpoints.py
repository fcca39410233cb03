"""Hybrid models on the bundled engine. Every reply is compared with a cold one, and fed tokens are counted."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from sessionstore.conversation.messages import Message
from sessionstore.conversation.tools import Toolset
from sessionstore.engine import Engine, Watcher
from sessionstore.engine.backend import EngineBackend
from sessionstore.runtime import turn, warming
from sessionstore.runtime.requests import Policy, Request, Sampling, SessionOptions
from sessionstore.store.geometry import numpy_dtype
from tests.support.commands import report
from tests.support.models import count_fed, prompt_ids, tiny_copy
from tests.support.state import checkpoints_of, flip, positions

SYSTEM = {"role": "system", "content": "You answer questions about the rivers of Europe, and only those."}
LONG = random.Random(3).choices(range(3, 290), k=1900)


@pytest.fixture(params=["qwen3.5", "lfm2", "no attention"])
def any_hybrid(request, tmp_path, cached_kernels):
    if request.param != "no attention":
        return tiny_copy(request.param, tmp_path / "model", ends=False)
    numpy_dtype("bfloat16")  # This teaches NumPy the name.
    folder = tiny_copy("lfm2", tmp_path / "model", ends=False, num_hidden_layers=1, full_attn_idxs=[])
    tensors = load_file(folder / "model.safetensors")
    kept = {name: t.copy() for name, t in tensors.items() if ".layers." not in name or ".layers.0." in name}
    save_file(kept, folder / "model.safetensors")
    return folder


@pytest.fixture
def hybrid(tmp_path, cached_kernels):
    return tiny_copy("qwen3.5", tmp_path / "model", ends=False)


def user(text):
    return {"role": "user", "content": text}


def ask(engine, messages, **options):
    request = Request(
        sampling=Sampling(max_tokens=6), messages=list(map(Message.from_json, messages)), **options
    )
    return turn.run(engine.backend, request)


def checked(engine, messages, **options):
    """The result of a request without a session, which equals a cold engine's."""
    fed = count_fed(engine)
    result, cold = (ask(one, messages, **options).result for one in (engine, Engine.load(engine.model.name)))
    assert np.array_equal(result.prompt_logits, cold.prompt_logits) and result.tokens == cold.tokens
    assert sum(fed) == result.prompt_tokens - result.cached_tokens + 5
    return result


def test_a_session_resumes_at_its_replys_end_and_a_turn_writes_two_checkpoints(store, any_hybrid):
    options, stored = {"session": SessionOptions("a")}, 0
    for number, text in enumerate(["Which is the longest?", "And the deepest?", "And the coldest?"]):
        before = store.stats().checkpoints
        result = ask(Engine.load(any_hybrid, store=store), [user(text)], **options).result
        session = store.session("a")
        cold = Engine.load(any_hybrid).generate(session.tokens[: result.prompt_tokens], max_tokens=6)
        assert np.array_equal(result.prompt_logits, cold.prompt_logits) and result.tokens == cold.tokens
        assert store.stats().checkpoints - before == 2 and session.cached_tokens == session.length - 1
        # A random model's reply may be no text, and then the template spells it with other ids.
        assert result.cached_tokens in ({stored, stored - 6} if number else {0})
        stored = session.cached_tokens


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("thinking", [None, False])
def test_what_clients_do_next_finds_a_checkpoint(store, any_hybrid, restarts, thinking):
    load = functools.partial(Engine.load, any_hybrid, store=store, draft="off")
    engine = load()

    def then(*messages):
        return checked(load() if restarts else engine, messages, thinking=thinking)

    opening, question = len(prompt_ids(engine, [SYSTEM, user("")])) - 13, user("Which is the longest?")
    first = then(SYSTEM, question)
    before_reply = first.prompt_tokens - (1 if thinking is None else 2)  # History lacks the empty thought.
    assert positions(store) == [opening, before_reply, first.prompt_tokens + 5]
    again = then(SYSTEM, question)
    assert (again.cached_tokens, again.reuse.source) == (before_reply, "disk" if restarts else "memory")

    history = SYSTEM, question, {"role": "assistant", "content": "A client has spelt it otherwise."}
    second = then(*history, user("And the deepest?"))
    assert second.cached_tokens == before_reply
    edited = then(*history, user("And the coldest?"))
    assert (edited.cached_tokens, edited.reuse.reason) == (before_reply, "no_checkpoint")
    assert f"checkpoint among them is at {before_reply}" in edited.reuse.detail
    # That was a fork far enough from any checkpoint to get one.
    assert then(*history, user("And the widest?")).cached_tokens == edited.reuse.matched > before_reply + 32
    assert then(SYSTEM, user("Another chat")).cached_tokens == opening


def test_a_warmed_system_prompt_serves_everyone_and_is_computed_once(store, hybrid):
    engine = Engine.load(hybrid, store=store)

    def warm():
        (session,) = warming.warm(
            engine.backend, store, SYSTEM["content"], Toolset(), Policy(), None, "operator", lambda *_: None
        )
        return session

    session = warm()
    assert positions(store) == [session.length]
    fed = count_fed(engine)
    assert warm().pinned and not fed
    assert checked(engine, [SYSTEM, user("Hello")], user="ada").cached_tokens == session.length


def test_a_long_prefill_leaves_checkpoints_for_an_edit_and_a_cancelled_one_resumes(store, hybrid):
    cancel = threading.Event()
    watcher = Watcher(cancel=cancel, on_prefill=lambda done, _: done > 1000 and cancel.set())
    stopped = Engine.load(hybrid, store=store).generate(LONG, max_tokens=1, watcher=watcher)
    resumed = Engine.load(hybrid, store=store).generate(LONG, max_tokens=1)
    assert resumed.cached_tokens == positions(store)[1] >= stopped.computed_tokens > 1000
    assert np.array_equal(
        resumed.prompt_logits, Engine.load(hybrid).generate(LONG, max_tokens=1).prompt_logits
    )
    assert {1899 - 1024, 1899 - 512, 1899} <= set(positions(store))


@pytest.mark.parametrize("harm", ["flipped", "not finite", "other shapes"])
def test_a_bad_checkpoint_costs_time_and_never_the_reply(store, hybrid, harm):
    engine = Engine.load(hybrid, store=store)
    engine.generate(LONG[:50], max_tokens=0)
    if harm == "flipped":
        flip(store.path / checkpoints_of(store)[-1].path)
    else:
        hit = store.load(engine.geometry, LONG[:50])
        hit.checkpoint["delta.0"] = (
            hit.checkpoint["delta.0"] * np.nan if harm == "not finite" else np.zeros(1, "f")
        )
        store.discard(engine.geometry, LONG[:50])
        store.save(engine.geometry, LONG[:50], hit.state, checkpoints={50: hit.checkpoint})
    result = Engine.load(hybrid, store=store).generate(LONG[:60], max_tokens=0)
    assert (result.cached_tokens, result.reuse.reason) == (49 if harm == "flipped" else 0, "damaged")
    assert np.array_equal(
        result.prompt_logits, Engine.load(hybrid).generate(LONG[:60], max_tokens=0).prompt_logits
    )
    assert Engine.load(hybrid, store=store).generate(LONG[:70], max_tokens=0).cached_tokens == 60


def test_replies_made_together_in_little_memory_equal_those_made_alone(store, hybrid):
    engine, alone = Engine.load(hybrid, store=store), Engine.load(hybrid)
    limit = (900 + 2 * engine.backend.checkpoint_rows) * engine.geometry.bytes_per_token
    engine.backend = EngineBackend(engine.model, engine.store, None, serves=True, limit=limit)

    def reply(number, on=engine):
        return on.generate(LONG[number : 30 + 20 * number], user=str(number), max_tokens=300).tokens

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(reply, range(5))) == [reply(number, alone) for number in range(5)]
    assert engine.backend.slots.rows <= engine.backend.slots.max_rows


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_with_the_write_budget_spent_replies_stay_warm_from_memory(store, tmp_path, cached_kernels, family):
    store.limits(max_daily_write_bytes=0)
    engine = Engine.load(tiny_copy(family, tmp_path / "model", ends=False), store=store)
    first, second = (ask(engine, [user(text)], session=SessionOptions("a")).result for text in ("One", "Two"))
    assert "write budget" in first.warning and store.session("a").message_count == 4
    assert second.reuse.source == "memory" and second.cached_tokens >= first.prompt_tokens - 1
    assert store.stats().bytes == 0


def test_inspect_gives_the_size_of_a_models_checkpoint(store, hybrid):
    Engine.load(hybrid, store=store).generate(LONG[:5], max_tokens=0)
    checkpoint = store.load(store.geometries()[0], LONG[:5]).checkpoint
    assert report("inspect", hybrid)["checkpoint_size"] == sum(array.nbytes for array in checkpoint.values())


def test_the_bench_command_resumes_a_hybrid_model(store, hybrid):
    assert report("bench", "--store", store.path, "-m", hybrid)["history_tokens"] > 2000
