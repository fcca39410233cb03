import errno
import random
import shutil
import threading

import numpy as np
import pytest

from sessionstore import InvalidInput
from sessionstore.engine import ContextFull, Engine, ModelError, Watcher
from sessionstore.store.files import disk
from tests.support.models import PROMPT, count_fed, tiny_copy
from tests.support.state import file_at, flip, payloads, spoil

LONG = random.Random(3).choices(range(3, 290), k=1500)


def cold(tiny, prompt, **options):
    return Engine.load(tiny).generate(prompt, **{"max_tokens": 3} | options)


def assert_same(result, expected):
    assert result.tokens == expected.tokens
    assert np.array_equal(result.prompt_logits, expected.prompt_logits)


@pytest.mark.parametrize("length", [1, 2, 255, 256, 257, 258, 511, 512, 513, 599, 600, 601, 602])
def test_any_length_around_what_is_stored_equals_a_cold_run(tiny, store, length):
    Engine.load(tiny, store=store).generate(LONG[:600], max_tokens=0)
    engine = Engine.load(tiny, store=store)
    fed = count_fed(engine)
    result = engine.generate(LONG[:length], max_tokens=3)
    assert fed[0] == max(1, length - 600)
    assert_same(result, cold(tiny, LONG[:length]))


def test_memory_serves_before_the_store_and_only_its_own_user(tiny, store):
    engine = Engine.load(tiny, store=store)
    engine.generate(PROMPT[:50], max_tokens=0, user="ada")
    sources = [engine.generate(PROMPT, max_tokens=0, user=user).reuse for user in ("ada", "bob", "ada")]
    assert [(reuse.source, reuse.tokens) for reuse in sources] == [("memory", 50), ("none", 0), ("disk", 74)]


def test_each_thing_that_changes_the_state_is_a_miss_and_a_moved_checkpoint_is_a_hit(tmp_path, store):
    def cached(folder, **options):
        return Engine.load(folder, store=store, **options).generate(PROMPT, max_tokens=0).cached_tokens

    original = tiny_copy("qwen3", tmp_path / "original")
    assert cached(original) == 0
    flip(tiny_copy("qwen3", tmp_path / "tuned") / "model.safetensors", -2)
    assert cached(tmp_path / "tuned") == 0
    assert cached(tiny_copy("qwen3", tmp_path / "theta", rope_theta=12345)) == 0
    assert cached(tiny_copy("qwen3", tmp_path / "eps", rms_norm_eps=0.5)) == 0
    assert cached(original, kv_type="float16") == 0
    assert cached(shutil.move(original, tmp_path / "moved")) == 74


def test_a_weight_changed_in_place_is_noticed_despite_the_remembered_digest(tiny, store, monkeypatch):
    monkeypatch.setattr("sessionstore.runtime.caches._SETTLED_NANOSECONDS", 0)
    before = Engine.load(tiny, store=store).geometry
    with monkeypatch.context() as patch:
        patch.setattr(
            "sessionstore.runtime.caches.digest_of_file",
            lambda path: "0" * 32 if "weights" in path.parts else 1 / 0,
        )
        assert Engine.load(tiny, store=store).geometry == before
    flip(tiny / "model.safetensors", -2)
    assert Engine.load(tiny, store=store).geometry != before


def swap(path, other):
    first, second = path.read_bytes(), other.read_bytes()
    path.write_bytes(second), other.write_bytes(first)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, _: flip(path),
        lambda path, _: path.write_bytes(path.read_bytes()[:-100]),
        lambda path, _: path.write_bytes(b""),
        lambda path, _: path.unlink(),
        swap,
    ],
    ids=["flipped", "cut", "emptied", "removed", "swapped"],
)
def test_after_damage_this_reply_and_the_next_equal_a_cold_run(tiny, store, damage):
    Engine.load(tiny, store=store).generate(LONG[:500], max_tokens=0, session="s")
    Engine.load(tiny, store=store).generate(LONG[:800], max_tokens=0, session="s")
    damage(file_at(store, "s", 1), file_at(store, "s", 2))
    first, second = (Engine.load(tiny, store=store).generate(LONG[:810], max_tokens=3) for _ in range(2))
    assert (first.cached_tokens, first.reuse.reason, second.cached_tokens) == (256, "damaged", 809)
    assert_same(first, cold(tiny, LONG[:810]))
    assert_same(second, first)


def test_a_cancelled_prefill_resumes_and_leaves_the_session_as_it_was(tiny, store):
    Engine.load(tiny, store=store).generate(LONG[:10], max_tokens=0, session="s")
    cancel = threading.Event()
    watcher = Watcher(cancel=cancel, on_prefill=lambda done, total: done > 600 and cancel.set())
    stopped = Engine.load(tiny, store=store).generate(LONG, session="s", watcher=watcher)
    assert (stopped.finish_reason, stopped.tokens, store.session("s").tokens) == ("cancelled", [], LONG[:10])
    retry = Engine.load(tiny, store=store).generate(LONG, max_tokens=3)
    assert retry.cached_tokens == 10 + 3 * 256
    assert_same(retry, cold(tiny, LONG))


def test_a_long_prefill_is_saved_as_it_goes(tiny, store):
    def die(done, total):
        if done > 600:
            raise KeyboardInterrupt

    engine = Engine.load(tiny, store=store)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(LONG, watcher=Watcher(on_prefill=die))
    assert store.match(engine.geometry, LONG) == 512


def test_nothing_is_synced_before_the_first_token(tiny, store, monkeypatch):
    engine, events, sync = Engine.load(tiny, store=store), [], disk.sync
    monkeypatch.setattr(disk, "sync", lambda descriptor: (events.append("sync"), sync(descriptor)))
    engine.generate(PROMPT, max_tokens=20, watcher=Watcher(on_text=lambda _: events.append("text")))
    assert events[0] == "text" and events[-1] == "sync"


def test_when_state_cannot_be_saved_the_reply_and_the_transcript_stand(tiny, store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = Engine.load(tiny, store=store)
    monkeypatch.setattr(disk, "write", full)
    result = engine.generate(PROMPT, max_tokens=3, session="s")
    assert result.warning and not payloads(store.path)
    assert store.session("s").tokens == PROMPT + cold(tiny, PROMPT).tokens


@pytest.mark.thorough
def test_without_a_store_no_file_is_written(tiny, tmp_path, monkeypatch):
    for name in ("HOME", "SESSIONSTORE_CACHE", "SESSIONSTORE_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "untouched"))
    before = sorted(tmp_path.rglob("*"))
    assert len(Engine.load(tiny).generate(LONG, max_tokens=2, session="s").tokens) == 2
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "empty"),
        ([1, -1], {}, "position 1"),
        ([1.5], {}, "whole number"),
        ([300], {}, "outside the vocabulary"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 2}, "top_p"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"stop": [""]}, "stop"),
        ([1], {"session": ""}, "session's name"),
    ],
)
def test_bad_requests_change_nothing(tiny, store, prompt, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        Engine.load(tiny, store=store).generate(prompt, **options)
    assert not payloads(store.path)


def test_the_context_bounds_the_prompt_and_the_reply_and_follows_memory(tiny, monkeypatch):
    engine = Engine.load(tiny, context=80)
    assert len(engine.generate(PROMPT).tokens) == 5
    with pytest.raises(ContextFull):
        engine.generate(LONG[:80])
    assert Engine.load(tiny).backend.context == 4096
    room = 400 * 2**20 + engine.model.resident_bytes + 1000 * engine.geometry.bytes_per_token
    monkeypatch.setattr("sessionstore.engine.memory.available", lambda: room)
    assert Engine.load(tiny).backend.context == 1000


@pytest.mark.parametrize("plane", [0, 1, -2, -1])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_number_that_is_not_finite_in_any_plane_is_computed_again(tiny, store, plane, value):
    Engine.load(tiny, store=store).generate(LONG[:300], max_tokens=0)
    spoil(store, Engine.load(tiny).geometry, LONG[:300], 270, value, plane)
    first, second = (Engine.load(tiny, store=store).generate(LONG[:1000], max_tokens=3) for _ in range(2))
    assert (first.cached_tokens, first.reuse.reason, second.cached_tokens) == (270, "damaged", 999)
    assert_same(first, cold(tiny, LONG[:1000]))
    assert_same(second, first)


@pytest.mark.parametrize("packed", [False, True], ids=["checkpoint", "packed"])
def test_nothing_computed_from_overwritten_weights_is_stored(tiny, store, packed):
    engine = Engine.load(tiny, store=store)
    path = engine.model.checkpoint.packed.path if packed else tiny / "model.safetensors"
    original, expected = path.read_bytes(), cold(tiny, LONG)

    def write(data):
        with open(path, "r+b") as file:
            file.write(data)

    def overwrite(done, total):
        if done == 768:
            write(original[:-4000] + bytes(4000))

    with pytest.raises(ModelError, match="overwritten"):
        engine.generate(LONG, max_tokens=3, watcher=Watcher(on_prefill=overwrite))
    with pytest.raises(ModelError, match="overwritten"):
        engine.backend.health()
    assert store.match(engine.geometry, LONG) == 512
    write(original)
    assert_same(engine.generate(LONG, max_tokens=3), expected)
    path.unlink()  # The engine keeps what it has mapped.
    assert_same(engine.generate(LONG, max_tokens=3), expected)


def test_a_delete_reaches_the_librarys_memory_too(tiny, store):
    engine = Engine.load(tiny, store=store)
    engine.generate(PROMPT, max_tokens=1, session="s")
    store.delete("s")
    assert engine.generate(PROMPT, max_tokens=1).cached_tokens == 0


def test_finite_rows_are_discarded_only_if_a_cold_run_shows_that_they_were_at_fault(tiny, store):
    Engine.load(tiny, store=store).generate(LONG[:300], max_tokens=0)
    engine = Engine.load(tiny, store=store)
    forward = engine.model.forward
    engine.model.forward = lambda chunks: forward(chunks) * np.nan
    with pytest.raises(ModelError, match="not finite"):
        engine.generate(LONG[:400])
    hit = store.load(engine.geometry, LONG[:300])
    assert hit.length == 300
    hit.state["k.0"][100:] = 3e38
    store.discard(engine.geometry, LONG)
    store.save(engine.geometry, LONG[:300], hit.state)
    for cached in (0, 399):
        result = Engine.load(tiny, store=store).generate(LONG[:400], max_tokens=3)
        assert result.cached_tokens == cached
        assert_same(result, cold(tiny, LONG[:400]))
