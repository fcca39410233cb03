"""Window, hybrid and recurrent models, and draft models, against a real llama-server."""

import contextlib
import random
import shutil

import numpy as np
import pytest

from sessionstore.adapters.llamacpp.endpoint import Unreachable
from sessionstore.conversation.tools import Toolset
from sessionstore.runtime import warming
from sessionstore.runtime.requests import Policy, SessionOptions
from tests.llamacpp.comparing import pair, user
from tests.support import tiny_gguf as tiny
from tests.support.remotes import second_board
from tests.support.server import Server, first_progress
from tests.support.state import checkpoints_of, flip, positions

SYSTEM = {"role": "system", "content": "The river Po flows east through Turin. " * 12}
QUESTION = user("Which river flows through the city that I have named, and where does it end?")
KINDS = {
    "window": tiny.sliding_window,
    "delta": tiny.qwen35,
    "convolution": tiny.lfm2,
    "recurrent": tiny.mamba2,
}


@pytest.fixture(params=KINDS)
def model(request, made):
    return made(KINDS[request.param])


def said(reply):
    return reply.message.plain()


def end_of(reply):
    """The last token of a reply has no state."""
    return reply.result.prompt_tokens + 4


def resumes(both, store, source_in_slot=("memory",)):
    first = both.ask([SYSTEM, QUESTION])
    opening, before_reply, end = positions(store)
    files = both.backend.probed.files
    assert files.lends_checkpoints == (files.layout.version >= 4)
    assert (first.result.cached_tokens, end) == (0, end_of(first))
    assert before_reply == first.result.prompt_tokens - (4 if files.lends_checkpoints else 1)
    history = [SYSTEM, QUESTION, said(first)]

    both.kill()
    second = both.ask([*history, user("And then?")])
    assert (second.result.cached_tokens, second.result.reuse.source) == (end, "disk")
    assert len(positions(store)) == 5

    assert both.ask([SYSTEM, QUESTION], user="bob").result.cached_tokens == 0
    longer = [*history, user("And then?"), said(second)]
    third = both.ask([*longer, user("Thanks")])
    assert (third.result.cached_tokens, third.result.reuse.source) == (end_of(second), "disk")
    fourth = both.ask([*longer, user("Thanks"), said(third), user("Bye")])
    assert fourth.result.cached_tokens == end_of(third) and fourth.result.reuse.source in source_in_slot

    both.kill()
    edited = both.ask([*history, user("Where is its source?")]).result
    assert (edited.cached_tokens, edited.reuse.reason) == (end, "no_checkpoint")
    assert both.ask([SYSTEM, QUESTION]).result.cached_tokens == before_reply
    assert both.ask([SYSTEM, user("Another chat")]).result.cached_tokens == opening > 100


def test_it_resumes_after_a_kill_another_user_an_edit_and_in_another_chat(store, model):
    with pair(store, model) as both:
        assert both.backend.geometry.checkpointed, both.backend.health()
        resumes(both, store)


@pytest.mark.parametrize("flags", ["-np 3 --no-kv-unified", "-np 3 --kv-unified --swa-full"])
def test_a_window_moves_between_slots(store, made, flags):
    with pair(store, made(tiny.sliding_window), *flags.split()) as both:
        for name in ("ada", "bob"):
            first = both.ask([SYSTEM, QUESTION], user=name)
        both.kill()
        assert both.ask(
            [SYSTEM, QUESTION, said(first), user("Go on")], user="bob"
        ).result.cached_tokens == end_of(first)


@pytest.mark.parametrize("make", [tiny.llama, tiny.sliding_window, tiny.qwen35])
def test_another_board_resumes_through_a_remote(store, made, tmp_path, make):
    copy = shutil.copyfile(made(make), tmp_path / "copy.gguf")
    with pair(store, made(make)) as both:
        first = both.ask([SYSTEM, QUESTION])
    with second_board(store) as second, pair(second, copy) as both:
        result = both.ask([SYSTEM, QUESTION, said(first), user("And then?")]).result
    assert (result.cached_tokens, result.reuse.source) == (end_of(first), "remote")


def test_a_window_that_is_not_yet_full_resumes(store, tmp_path):
    with pair(store, tiny.sliding_window(tmp_path / "m.gguf", window=512)) as both:
        resumes(both, store, source_in_slot={"memory", "disk"})


def test_a_warmed_system_prompt_serves_a_session(store, model):
    with pair(store, model) as both:
        (house,) = warming.warm(
            both.backend, store, SYSTEM["content"], Toolset(), Policy(), None, "operator", lambda *_: None
        )
        options = {"user": "ada", "session": SessionOptions("s", system=SYSTEM["content"])}
        first = both.ask([QUESTION], **options)
        assert first.result.cached_tokens == house.length
        both.kill()
        assert both.ask([user("And then?")], **options).result.cached_tokens == end_of(first)


@pytest.mark.parametrize("budget", [None, 0])
def test_one_user_never_gets_less_than_from_a_bare_server(store, model, budget):
    store.limits(max_daily_write_bytes=budget)
    rewritten = {"role": "assistant", "content": "A client has dropped the thinking from this reply. " * 4}
    with pair(store, model) as both:

        def ask(*messages):
            reply = both.ask(messages)
            assert reply.result.cached_tokens >= both.ask_bare(messages)["timings"]["cache_n"], len(messages)
            return said(reply)

        history = SYSTEM, QUESTION, ask(SYSTEM, QUESTION)
        ask(*history, user("And then?"))
        ask(*history, user("And then?"))
        history = *history, user("And then?"), rewritten
        ask(*history, user("Where is its source, and how high is that?"))
        ask(*history, user("Where is its source, and how cold is it there?"))
        history = *history, QUESTION, ask(*history, QUESTION)
        ask(*history, user("Where is its source, and how high is that?"))
        ask(*history, user("Something else entirely"))


@pytest.mark.parametrize("harm", ["flipped", "refused", "fatal", "not finite"])
def test_a_bad_checkpoint_spoils_no_reply(store, model, harm):
    with pair(store, model) as both:
        first, geometry = both.ask([SYSTEM, QUESTION], session=SessionOptions("s")), both.backend.geometry
        if harm == "flipped":
            flip(store.path / checkpoints_of(store)[-1].path)
        else:
            hit = store.load(geometry, ids := store.session("s").tokens)
            store.discard(geometry, ids, start=hit.length - 1)
            rest = hit.checkpoint["rest"]
            # llama-server refuses a state that has no layers. One that is cut short makes it abort.
            bad = {"rest": np.concatenate([rest[:12], 0 * rest[12:]]) if harm == "refused" else rest[:-100]}
            if harm == "not finite":
                bad = {"rest": np.concatenate([rest[:-4], np.full(4, 0xFF, np.uint8)])}
            store.save(geometry, ids[: hit.length], hit.state, checkpoints={hit.length: bad})
        both.kill()
        if harm == "fatal":
            with contextlib.suppress(Unreachable):
                both.ask([SYSTEM, QUESTION, said(first), user("This may be lost")])
        second = both.ask([user("And then?")], session=SessionOptions("s"))
        if harm != "fatal":
            assert second.result.reuse.reason == "damaged" and second.result.cached_tokens < end_of(first)
        assert both.ask([SYSTEM, QUESTION], user="bob").result.cached_tokens == 0
        assert both.ask([user("Thanks")], session=SessionOptions("s")).result.cached_tokens == end_of(second)


@pytest.mark.parametrize("make", [tiny.llama, tiny.qwen35])
def test_a_set_up_with_a_draft_model_resumes(store, made, make):
    draft = made(tiny.llama, seed=1, layers=1)
    with pair(store, made(make), "-md", draft, "--spec-type", "draft-simple") as both:
        first = both.ask([SYSTEM, QUESTION])
        both.kill()
        second = both.ask([SYSTEM, QUESTION, said(first), user("And then?")])
        assert second.result.cached_tokens >= end_of(first) and not second.result.warning
        assert both.backend.geometry.checkpointed == (make is tiny.qwen35)


def test_a_long_prefill_that_is_left_or_killed_resumes(store, made):
    ids = random.Random(0).choices(range(100, 40_000), k=30_000)
    with Server("--store", store.path, "--model", made(tiny.qwen35), "--context", 32_000) as server:
        with server.stream("/v1/completions", prompt=ids) as chunks:
            assert first_progress(chunks)["total"] == len(ids)
        server.wait_until_idle()
        left = max(positions(store))
        with server.stream("/v1/completions", prompt=ids) as chunks:
            assert first_progress(chunks)["cache"] == left
            while first_progress(chunks)["processed"] <= left + 2400:
                pass
            server.restart()
        reached = max(positions(store))
        with server.stream("/v1/completions", prompt=ids) as chunks:
            assert left < first_progress(chunks)["cache"] == reached < len(ids) - 1
