"""Calls and stop strings, wherever a model puts them; and what a tokenizer and a template bring along."""

import json

import pytest
import tokenizers

from sessionstore.conversation.calls import HERMES
from sessionstore.conversation.events import TextDelta, ThinkingDelta
from sessionstore.conversation.messages import Message, Thinking, ToolCall
from sessionstore.conversation.reply_parser import ReplyParser
from sessionstore.conversation.tools import Toolset
from sessionstore.engine import Chat, Engine
from sessionstore.runtime import turn
from sessionstore.runtime.requests import Request, Sampling
from tests.support.commands import report
from tests.support.models import TEMPLATE, prompt_ids, script_reply
from tests.support.tools import TOOLS

FRONT, BACK = (("door", {"side": side}) for side in ("front", "back"))
CALL, BARE = HERMES.spell([FRONT]), '{"name": "door", "arguments": {"side": "front"}}'
TOOLSET = Toolset.from_json(TOOLS)


def parts_of(message):
    calls = [(call.name, json.loads(call.arguments)) for call in message.find(ToolCall)]
    return "".join(thought.text for thought in message.find(Thinking)), message.text, calls


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("thought", "answer", "read"),
    [
        (f"So: {CALL}", "", ("So: ", "", [FRONT])),
        (f"So: {HERMES.spell([FRONT, BACK])}\n", "\n", ("So: ", "\n", [FRONT, BACK])),
        (f"Not {CALL} but {HERMES.spell([BACK])}", "", (f"Not {CALL} but ", "", [BACK])),
        (f"Say {CALL}? No.", "", None),
        (f"So: {CALL}", "Done.", None),
        (f"So: {CALL[:-20]}", "", None),
        (CALL.replace("door", "window"), "", None),
        (CALL, HERMES.spell([BACK]), (CALL, "", [BACK])),
        ("", f"Sure.\n\n{CALL}", ("", "Sure.\n", [FRONT])),
        ("", BARE, ("", "", [FRONT])),
        ("", f"```json\n[{BARE}, {BARE.replace('front', 'back')}]\n```", ("", "", [FRONT, BACK])),
        ("", BARE.replace("arguments", "parameters") + "\n" + BARE, ("", "", [FRONT, FRONT])),
        ("", BARE.replace('"', "'"), ("", "", [FRONT])),
        ("", "[door(side='front')]", ("", "", [FRONT])),
        ("", f"{BARE} is how.", None),
        ("", f"Write {BARE}", None),
        ("", BARE.replace("door", "window"), None),
        ("", "door(s) and windows", None),
    ],
)
def test_a_call_counts_where_it_is_all_that_the_model_has_to_say(thought, answer, read, size):
    for is_whole in (True, False):
        parser = ReplyParser((), TOOLSET, HERMES)
        pieces = [
            kind(text[at : at + size])
            for kind, text in ((ThinkingDelta, thought), (TextDelta, answer))
            for at in range(0, len(text), size)
        ]
        deltas = [delta for piece in pieces for delta in parser.push([piece])] + parser.finish(
            is_whole=is_whole
        )
        expected = read if read and (is_whole or "<tool_call>" in answer) else (thought, answer, [])
        assert parts_of(Message.from_deltas(deltas)) == expected and parser.has_calls == bool(expected[2])


def test_a_reply_ends_where_it_would_make_up_a_result():
    parser = ReplyParser((), TOOLSET, HERMES)
    parser.push([TextDelta(f"{CALL}\n{CALL}\n")])
    assert not parser.has_ended
    parser.push([TextDelta("It is locked.")])
    assert parser.has_ended


def test_a_thought_neither_swallows_its_call_nor_meets_a_stop_string(tiny, store):
    def saying(written):
        engine = Engine.load(tiny, store=store)
        script_reply(engine, engine.tokenizer.encode(written + "<|im_end|>"))
        return engine

    def reply(written, **request):
        sampling = Sampling(max_tokens=300, stop=["END", "\n\n", "<t" if not request else "~"])
        return turn.run(
            saying(written).backend,
            Request(sampling=sampling, messages=[Message.of("user", "Hi")], **request),
        )

    called = reply(f"<think>END it.{CALL}", toolset=TOOLSET)
    assert (
        parts_of(called.message) == ("END it.", "", [FRONT]) and called.result.finish_reason == "tool_calls"
    )
    written = "<think>The END\n\nis near.</think>\n\nYes"
    stopped = reply(written + "END no")
    assert parts_of(stopped.message) == ("The END\n\nis near.", "Yes", []) and stopped.stop_text == "END"
    chat = Chat(saying(written + "END"), "s")
    assert chat.say("Hi", stop=["END", "\n\n"]).text == chat.messages[-1]["content"] == written


def test_tags_that_are_words_of_the_vocabulary_stay_whole_in_prompts_and_in_json(tiny):
    described = json.loads((tiny / "tokenizer.json").read_text())
    words = described["model"]["vocab"]
    table = words["<table>"] = words.pop("w0")
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
    tokenizer.add_tokens([tokenizers.AddedToken("<table>", normalized=False)])
    tokenizer.save(str(tiny / "tokenizer.json"))
    engine = Engine.load(tiny)
    ids = prompt_ids(engine, [{"role": "user", "content": "<table><think>"}])
    assert table in ids and engine.tokenizer.id_of("<think>") not in ids
    script_reply(engine, written := engine.tokenizer.encode('"<table>"<|im_end|>'))
    request = Request(
        sampling=Sampling(max_tokens=9), messages=[Message.of("user", "Hi")], schema={"type": "string"}
    )
    assert turn.run(engine.backend, request).result.tokens == written


def test_a_template_for_tools_is_used_for_them_and_a_thought_is_given_under_its_key(tiny):
    for_tools = (
        "{{ tools | tojson }}{% for message in messages %}[{{ message.thinking }}]{{ message.content }}"
        "{% for call in message.tool_calls %}<call>{{ call.function.name }}:{{ call.function.arguments | tojson }}"
        "</call>{% endfor %}{% endfor %}"
    )
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": for_tools}]
    (tiny / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    engine, asked = Engine.load(tiny), Message.of("user", "Hi")
    called = Message("assistant", (Thinking("Hm"), ToolCall("1", "door", "{}")))
    assert engine.backend.decode(engine.model.template.prompt([asked, called], tools=TOOLS)[0]).endswith(
        "[Hm]<call>door:{}</call>"
    )
    assert engine.backend.decode(engine.model.template.prompt([asked])[0]).startswith("<|im_start|>user")
    facts = report("inspect", tiny)
    assert (facts["template_prints_calls"], facts["template_prints_the_date"]) == ("yes", "no")
