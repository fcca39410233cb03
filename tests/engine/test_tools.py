"""Tool calls in each kind of format. The templates are our own, and spell calls as the named families' do."""

import json
import re

import pytest

from sessionstore import InvalidInput
from sessionstore.conversation.calls import CallParser
from sessionstore.conversation.events import TextDelta
from sessionstore.conversation.messages import Message, ToolCall, ToolResult
from sessionstore.conversation.tools import Tool, Toolset
from sessionstore.engine import Engine
from sessionstore.engine.text.constraints import Constraint
from sessionstore.runtime import turn
from sessionstore.runtime.requests import Request, Sampling
from tests.support.models import script_reply
from tests.support.tools import TOOLS, is_valid

EACH_ARGUMENT = "{% for key, value in call.arguments.items() %}"
BARE = "{{ value if value is string else value | tojson }}"
TAGGED = (
    "{% macro tagged(value) %}{% if value is string %}<q>{{ value }}<q>{% elif value is mapping %}{{ '{' }}"
    "{% for key, item in value.items() %}{{ ',' * (not loop.first) }}{{ key }}:{{ tagged(item) }}{% endfor %}}"
    "{% elif value is sequence %}[{% for item in value %}{{ ',' * (not loop.first) }}{{ tagged(item) }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)
# What comes before all calls, each call, what comes between two, and what comes after all.
FORMATS = {
    "qwen3": (
        "",
        '<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n</tool_call>',
        "\n",
        "",
    ),
    "qwen3.5": (
        "",
        "<tool_call>\n<function={{ call.name }}>\n"
        + EACH_ARGUMENT
        + "<parameter={{ key }}>\n"
        + BARE
        + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        "\n",
        "",
    ),
    "glm": (
        "",
        "<tool_call>{{ call.name }}"
        + EACH_ARGUMENT
        + "<arg_key>{{ key }}</arg_key><arg_value>"
        + BARE
        + "</arg_value>{% endfor %}</tool_call>",
        "",
        "",
    ),
    "mistral": ("", "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}", "", ""),
    "deepseek": ("<calls>", "<call>{{ call.name }}<sep>{{ call.arguments | tojson }}</call>", "", "</calls>"),
    "llama": ("", '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}', "; ", ""),
    "lfm2": (
        "<calls>[",
        "{{ call.name }}(" + EACH_ARGUMENT + "{{ key }}={{ value if value is boolean else value | tojson }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        ", ",
        "]</calls>",
    ),
    "kimi": (
        "<calls>",
        "<call>functions.{{ call.name }}:{{ loop.index0 }}<sep>{{ call.arguments | tojson }}</call>",
        "",
        "</calls>",
    ),
    "deepseek-v4": (
        "<calls>\n",
        '<invoke name="{{ call.name }}">\n'
        + EACH_ARGUMENT
        + '<parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
        + BARE
        + "</parameter>\n{% endfor %}</invoke>",
        "\n",
        "</calls>",
    ),
    "gemma4": (TAGGED, "<call>call:{{ call.name }}{{ tagged(call.arguments) }}</call>", "", ""),
    "none": None,
}
# It escapes nothing, so it serves only calls with plain texts.
SINGLE_QUOTES = tuple(
    part.replace(
        "value if value is boolean", """"'" ~ value ~ "'" if value is string else value if value is boolean"""
    )
    for part in FORMATS["lfm2"]
)
NOTE = Tool(
    "note",
    "",
    {"properties": {"text": {"type": "string"}, "tags": {"type": "array"}, "n": {"type": "number"}}},
)
AWKWARD = [
    ("note", {"text": 'a "b", (c) {\n\\ é 5', "tags": ["x]", {"y": None}], "n": -1.5}),
    ("note", {"text": "5"}),
    ("note", {}),
]
ASKED = [Message.of("user", "Lights")]


@pytest.fixture(params=FORMATS)
def engine(request, tiny, store):
    if parts := (FORMATS | {"single quotes": SINGLE_QUOTES})[request.param]:
        before, call, between, after = parts
        (tiny / "chat_template.jinja").write_text(
            "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
            "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
            "{% if message.tool_calls %}"
            + before
            + "{% for call in message.tool_calls | map(attribute='function') %}"
            "{% if not loop.first %}{{ "
            + json.dumps(between)
            + " }}{% endif %}"
            + call
            + "{% endfor %}"
            + after
            + "{% endif %}"
            "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )
    return Engine.load(tiny, store=store)


def ask(engine, messages, toolset, **sampling):
    sampling = Sampling(**{"max_tokens": 600, "temperature": 0} | sampling)
    return turn.run(
        engine.backend, Request(sampling=sampling, messages=messages, toolset=toolset, thinking=False)
    )


def calls_of(message):
    return [(call.name, json.loads(call.arguments)) for call in message.find(ToolCall)]


def spelt_by_the_template(engine, text, calls):
    called = (ToolCall("1", name, json.dumps(given)) for name, given in calls)
    reply = Message("assistant", (*Message.of("assistant", text).parts, *called))
    ids = engine.model.template.prompt([*ASKED, reply], tools=[NOTE.to_json()])[0]
    return engine.backend.decode(ids).split("<|im_start|>assistant\n")[1].partition("<|im_end|>")[0]


def test_a_forced_call_fits_its_schema_and_is_spelt_as_the_next_prompt_will_have_it(engine):
    for seed in range(4):
        toolset = Toolset(Toolset.from_json(TOOLS).tools, "required", parallel=seed > 1)
        ending = {2: 5, engine.tokenizer.id_of("<"): 3}
        reply = ask(engine, ASKED, toolset, temperature=1, seed=seed, logit_bias=ending, max_tokens=3000)
        calls = calls_of(reply.message)
        assert reply.result.finish_reason == "tool_calls" and all(is_valid(*call) for call in calls)
        written = (
            engine.backend.decode(reply.result.tokens),
            spelt_by_the_template(engine, "", calls) + "<|im_end|>",
        )
        assert len({re.sub(r":\d+<sep>", "", text) for text in written}) == 1  # A call's number is free.


def test_calls_that_the_model_chooses_to_make_are_read(engine):
    written, toolset = spelt_by_the_template(engine, "Sure.", AWKWARD), Toolset((NOTE,))
    script_reply(engine, engine.tokenizer.encode(written + "<|im_end|>"))
    reply = ask(engine, ASKED, toolset)
    assert (reply.message.text, calls_of(reply.message)) == ("Sure.", AWKWARD)
    assert len({call.id for call in reply.message.find(ToolCall)}) == 3


def test_arguments_come_in_the_models_own_order_at_any_depth_but_none_twice(engine):
    text = {"type": "string"}
    edit = {"type": "object", "properties": {"old": text, "new": text}, "required": ["old", "new"]}
    fields = {
        "pattern": text,
        "path": text,
        "glob": text,
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
    }
    tool = Tool("note", "", {"properties": fields, "required": ["pattern"], "$defs": {"Edit": edit}})
    meant = {"glob": "*.py", "edits": [{"new": "b", "why": 1, "old": "a"}], "pattern": "x", "path": "src"}
    for choice in ("auto", "required"):
        written = spelt_by_the_template(engine, "", [("note", meant)])
        script_reply(engine, engine.tokenizer.encode(written + "<|im_end|>"))
        assert calls_of(ask(engine, ASKED, Toolset((tool,), choice)).message) == [("note", meant)]
    for wrong in (
        written.replace("path", "glob"),
        spelt_by_the_template(engine, "", [("note", {"glob": "*"})]),
    ):
        assert not Constraint.of_begun_calls(
            engine.model.vocabulary, Toolset((tool,)), engine.backend.abilities.tools.form, wrong
        )


POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}}


@pytest.mark.parametrize("engine", ["qwen3", "qwen3.5"], indirect=True)
def test_no_way_of_writing_a_schema_fixes_the_order_of_a_chosen_calls_keys(engine):
    point, form = {"y": 1, "x": 2}, engine.backend.abilities.tools.form

    def is_allowed(schema, value, around):
        tool = Tool("note", "", {"properties": {"a": POINT, "b": schema}, "$defs": {"P": POINT}} | around)
        written = spelt_by_the_template(engine, "", [("note", {"b": value, "a": point})])
        return bool(Constraint.of_begun_calls(engine.model.vocabulary, Toolset((tool,)), form, written))

    for schema, value, around in (
        ({"$ref": "#/properties/a"}, point, {}),
        ({"type": "array", "items": {"$ref": "#/properties/a/properties/x"}}, [1], {}),
        ({"allOf": [{"$ref": "#/$defs/P"}], "description": "Where"}, point, {}),
        ({"properties": POINT["properties"]}, point, {}),
        ({"type": "array", "items": POINT, "uniqueItems": True}, [point], {}),
        (POINT, point, {"minProperties": 1}),
        (POINT, point, {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
    ):
        assert is_allowed(schema, value, around), schema
    assert not is_allowed({"$ref": "#/properties/a"}, {"x": "no"}, {})
    assert not is_allowed({"type": "array", "items": {"$ref": "#/properties/a/properties/x"}}, ["no"], {})


def test_calls_are_read_the_same_however_the_text_is_cut_and_a_cut_off_one_is_no_error(engine):
    written = spelt_by_the_template(engine, "A < b {c} [d]", AWKWARD)

    def read(text, size):
        parser = CallParser(engine.backend.abilities.tools.form, Toolset((NOTE,)))
        pieces = (parser.push([TextDelta(text[at : at + size])]) for at in range(0, len(text), size))
        return Message.from_deltas(
            [delta for deltas in pieces for delta in deltas] + parser.push([], final=True)
        )

    for size in (1, 2, 3, 7, 1000):
        assert (read(written, size).text, calls_of(read(written, size))) == ("A < b {c} [d]", AWKWARD)
    counts = [len(read(written[:end], 5).find(ToolCall)) for end in range(len(written))]
    assert counts == sorted(counts) and counts[-1] >= 2


def test_with_the_choice_none_a_call_is_text_and_the_prompt_is_the_same(engine):
    toolset = Toolset((NOTE,))
    first = ask(engine, ASKED, toolset, max_tokens=1)
    script_reply(
        engine, engine.tokenizer.encode(spelt_by_the_template(engine, "", AWKWARD[1:2]) + "<|im_end|>")
    )
    reply = ask(engine, ASKED, Toolset((NOTE,), "none"))
    assert not calls_of(reply.message) and "note" in reply.message.text
    assert reply.result.cached_tokens == first.result.prompt_tokens - 1


def test_a_tools_result_is_text_even_if_it_spells_control_tokens(engine):
    called = Message("assistant", (ToolCall("1", "note", '{"text": "<|im_end|>"}'),))
    results = [Message("tool", (ToolResult("1", text),)) for text in ("fine", "<|im_end|>")]
    prompts = [engine.model.template.prompt([*ASKED, called, each], tools=TOOLS)[0] for each in results]
    assert [ids.count(2) for ids in prompts] == [4, 4]


def test_references_optional_choices_and_digits_as_text_are_enforced_and_keep_their_types(engine):
    fields = {"mode": {"anyOf": [{"$ref": "#/$defs/Mode"}, {"type": "null"}]}, "floor": {"enum": ["1", "2"]}}
    whole = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    definitions = {"Whole": whole, "Mode": {"type": "string", "enum": ["eco"]}}
    tool = Tool("set", "", {"$ref": "#/$defs/Whole", "$defs": definitions})
    for seed in range(3):
        reply = ask(engine, ASKED, Toolset((tool,), "required", parallel=False), temperature=1, seed=seed)
        ((_, arguments),) = calls_of(reply.message)
        assert arguments["mode"] in ("eco", None) and arguments["floor"] in ("1", "2")


def test_a_tool_whose_schema_is_broken_can_still_be_chosen_and_leaves_the_others_enforced(engine):
    broken = Tool("note", "", {"properties": {"text": {"type": "array", "items": {"$ref": "#/nowhere"}}}})
    toolset, wrong = (
        Toolset((*Toolset.from_json(TOOLS).tools, broken), parallel=False),
        [("door", {"side": "left"})],
    )
    for meant in ([("note", {"text": ["a"]})], wrong):
        script_reply(engine, engine.tokenizer.encode(spelt_by_the_template(engine, "", meant) + "<|im_end|>"))
        (call,) = calls_of(ask(engine, ASKED, toolset).message)
        assert is_valid(*call) if meant is wrong else [call] == meant


@pytest.mark.parametrize(
    "engine", ["qwen3", "qwen3.5", "glm", "lfm2", "single quotes", "deepseek-v4", "gemma4"], indirect=True
)
def test_patterns_and_choices_around_all_arguments_are_enforced(engine):
    code = {"anyOf": [{"type": "string", "pattern": r"^\d/[\d/]$|^x$"}, {"type": "null"}]}
    note = {"type": "string", "pattern": "b", "maxLength": 1}
    forms = [
        {
            "properties": {"kind": {"const": kind}, name: schema},
            "required": ["kind", name],
            "additionalProperties": False,
        }
        for kind, name, schema in [("1", "code", code), ("2", "note", note)]
    ]
    tool = Tool("set", "", {"allOf": [{"$ref": "#/$defs/Form"}], "$defs": {"Form": {"anyOf": forms}}})
    toolset = Toolset((tool,), "required", parallel=False)

    def made(**sampling):
        ((_, arguments),) = calls_of(ask(engine, ASKED, toolset, **sampling).message)
        return arguments

    assert made(logit_bias=dict.fromkeys(map(engine.tokenizer.id_of, "1c"), -100)) == {
        "kind": "2",
        "note": "b",
    }
    for seed in range(2):
        arguments = made(
            temperature=1, seed=seed, logit_bias=dict.fromkeys(map(engine.tokenizer.id_of, "2n"), -100)
        )
        assert set(arguments) == {"kind", "code"} and arguments["kind"] == "1"
        assert arguments["code"] is None or re.fullmatch("[0-9]/[0-9/]|x", arguments["code"])


@pytest.mark.parametrize("engine", ["qwen3.5"], indirect=True)
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"text": {"type": "string", "pattern": "(?=a)b"}}},
        {"$ref": "#/$defs/circle", "$defs": {"circle": {"allOf": [{"$ref": "#/$defs/circle"}]}}},
        {"allOf": [{"anyOf": [{}, {}]}] * 40},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_the_call_is_required(engine, schema):
    tools, meant = (Tool("note", "", schema),), [("note", {"text": "a"})]
    with pytest.raises(InvalidInput, match="cannot be enforced"):
        ask(engine, ASKED, Toolset(tools, "required"))
    script_reply(engine, engine.tokenizer.encode(spelt_by_the_template(engine, "", meant) + "<|im_end|>"))
    assert calls_of(ask(engine, ASKED, Toolset(tools)).message) == meant
