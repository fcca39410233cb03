"""Chats that outgrow the context, and preambles that outlive their day."""

import datetime
import threading

import pytest

from sessionstore.conversation.messages import Message, ToolCall, ToolResult
from sessionstore.conversation.tools import Toolset
from sessionstore.engine import Engine
from sessionstore.runtime import turn, warming
from sessionstore.runtime.requests import Policy, Request, Sampling, SessionOptions
from tests.support.models import TEMPLATE, prose

HI, WORDS = Message.of("user", "Hi"), prose()[:200]
CALL = Message("assistant", (ToolCall("a", "door", "{}"),))
RESULT = Message("tool", (ToolResult("a", WORDS),))
TOMORROW = datetime.date.today() + datetime.timedelta(days=1)


@pytest.fixture
def engine(tiny, store):
    (tiny / "chat_template.jinja").write_text("{{ date_string }}" + TEMPLATE)
    return Engine.load(tiny, store=store, context=512)


def ask(engine, *messages, **request):
    return turn.run(engine.backend, Request(sampling=Sampling(max_tokens=1), messages=messages, **request))


def warm(engine, store, name, system):
    (session,) = warming.warm(
        engine.backend, store, system, Toolset(), Policy(thinking=False), name, "default", lambda *_: None
    )
    return session


@pytest.mark.parametrize(
    "history",
    [
        [Message.of("user", WORDS * 20), HI],
        [Message.of("system", WORDS), Message.of("user", WORDS * 2), HI],
        [Message.of("user", WORDS * 2), CALL, RESULT, Message.of("user", WORDS * 2)],
        [HI, *[CALL, RESULT, Message.of("system", "Go on.")] * 20],
        [HI, *[CALL, Message.of("user", WORDS)] * 20],
    ],
    ids=[
        "after a long message",
        "after one too long for the system prompt",
        "no room for the task",
        "reminders between rounds",
        "denied calls",
    ],
)
def test_truncation_finds_a_cut(engine, history):
    assert ask(engine, *history, truncates=True).result.prompt_tokens < 512


def test_a_reminder_beside_a_result_does_not_take_the_place_of_the_task(engine, store):
    task, rounds = (
        Message.of("user", "Paint the fence."),
        [CALL, RESULT, Message.of("user", "Mind the time.")],
    )
    ask(engine, task, *rounds * 20, session=SessionOptions("s"), truncates=True)
    assert task.text in engine.backend.decode(store.session("s").tokens)


def test_renewal_shares_only_the_words_that_were_warmed(engine, store):
    warm(engine, store, "rules", WORDS)
    store.fork("rules", "mine")
    ask(engine, HI, session=SessionOptions("mine", system="A secret. " * 9))
    store.truncate("mine", store.session("mine").messages[0]["end"])
    store.pin("mine")
    warming.renew(engine.backend, store, today=TOMORROW, cancel=threading.Event())
    assert store.session("rules").metadata["started"] == TOMORROW.isoformat()
    mine = store.session("mine")
    assert store.match(engine.geometry, mine.tokens, user="bob") < mine.length // 2


def test_a_preamble_that_cannot_be_renewed_holds_up_no_other(engine, store, tiny):
    for name, system in (("a", WORDS * 2), ("b", "Be brief."), ("c", WORDS[::-1])):
        warm(engine, store, name, system)
    warming.renew(
        Engine.load(tiny, store=store, context=64).backend, store, today=TOMORROW, cancel=threading.Event()
    )
    assert store.session("b").metadata["started"] == TOMORROW.isoformat()


def test_a_delete_erases_what_truncation_has_left_behind(engine, store):
    for number in range(10):
        ask(engine, Message.of("user", f"{number} {WORDS}"), session=SessionOptions("s"), truncates=True)
        if not number:
            first = store.session("s")
    assert engine.backend.decode(first.tokens[:40]) not in engine.backend.decode(store.session("s").tokens)
    store.delete("s")
    assert store.match(engine.geometry, first.tokens) <= first.messages[0]["start"]
