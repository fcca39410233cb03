"""What agents ask for, in each dialect. These tests run on llama.cpp too."""

import json

import anthropic
import openai
import pytest

from tests.support.commands import report, run
from tests.support.models import prose
from tests.support.server import cached, text_of
from tests.support.tools import FUNCTIONS, LAMP, TOOLS, call_of, is_valid, json_format

HI = [{"role": "user", "content": "Switch the lamp on."}]
RULES = prose()[:900]
ANTHROPIC_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS
]
RESPONSE_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}
NAMED = {"type": "function", "function": {"name": "lamp"}}


@pytest.fixture(scope="module")
def endless(endless):
    """A random model that may think before a call would never stop."""
    for name, old, new in [
        ("tokenizer.json", "think>", "unused>"),
        ("tokenizer_config.json", "<think></think>", ""),
    ]:
        (endless / name).write_text((endless / name).read_text().replace(old, new))
    return endless


def test_chat_completions_call_tools_and_keep_to_a_schema(shared_server):
    def ask(**options):
        return shared_server.client().chat.completions.create(
            messages=HI, max_tokens=400, **GREEDY, **options
        )

    whole = ask(tools=TOOLS, tool_choice=NAMED).choices[0]
    (call,) = whole.message.tool_calls
    assert whole.finish_reason == "tool_calls" and is_valid("lamp", json.loads(call.function.arguments))
    chunks = list(ask(tools=TOOLS, tool_choice=NAMED, stream=True))
    pieces = [piece for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or ()]
    assert pieces[0].id and pieces[0].function.name == "lamp" and len(pieces) > 2
    assert "".join(piece.function.arguments for piece in pieces) == call.function.arguments
    required = ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices[0]
    # In a format that it knows, llama-server lets the model talk first.
    if required.finish_reason != "length":
        (any_call,) = required.message.tool_calls
        assert is_valid(any_call.function.name, json.loads(any_call.function.arguments))
    structured = ask(response_format=json_format(LAMP))
    assert is_valid("lamp", json.loads(structured.choices[0].message.content))
    assert text_of(shared_server.chat(HI, response_format={"type": "json_object"})).lstrip().startswith("{")


def test_bad_tools_and_schemas_are_refused_by_name(shared_server):
    def schema(given):
        return {"response_format": json_format(given)}

    for fields, cause in [
        (schema({"type": "no such type"}), "schema"),
        (schema({"$ref": "#/$defs/missing"}), "schema"),
        (schema({"description": "x" * 2**19}), "limit"),
        (schema([]), "JSON object"),
        ({"tools": TOOLS * 2}, "2 tools have the name"),
        ({"tools": [{"name": str(number)} for number in range(513)]}, "at most 512"),
        ({"tools": [{"type": "function", "function": {}}]}, "name"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "fan"}}}, "'fan'"),
        ({"tool_choice": "required"}, "no tools"),
    ]:
        assert cause in shared_server.chat(HI, stream=True, status=400, **fields)["error"]["message"], fields


def test_sampling_can_be_narrowed_biased_and_reported(shared_server):
    first = shared_server.chat(HI, logprobs=True, top_logprobs=3, max_tokens=3, logit_bias={"80": 100})
    listed = first["choices"][0]["logprobs"]["content"]
    assert [entry["id"] for entry in listed] == [80] * 3 and text_of(first) == listed[0]["token"] * 3
    rivals = [rival["logprob"] for rival in listed[0]["top_logprobs"]]
    assert (
        len(rivals) == 3 and rivals == sorted(rivals, reverse=True) and listed[0]["logprob"] <= rivals[0] < 0
    )
    letters = {"logit_bias": dict.fromkeys(map(str, range(81, 91)), 100), "max_tokens": 12}
    greedy = text_of(shared_server.chat(HI, **letters))
    hot = {"temperature": 2, "seed": 1, "top_k": 0, "top_p": 1, "min_p": 0} | letters
    texts = [text_of(shared_server.chat(HI, **hot | narrow)) for narrow in ({"top_k": 1}, {"min_p": 1}, {})]
    assert [text == greedy for text in texts] == [True, True, False]


def test_what_clients_change_between_requests_leaves_the_prompt_the_same(server):
    def ask(system, tools, arguments, **fields):
        result = {"role": "tool", "tool_call_id": "c1", "content": "done"}
        return server.chat(
            [{"role": "system", "content": system}, *HI, call_of(arguments), result], tools=tools, **fields
        )

    first = ask("Be brief.", TOOLS, '{"room": "küche", "on": true}')
    billed = "x-anthropic-billing-header: cc_version=1; cch=5e1f;\nBe brief."
    again = ask(billed, TOOLS[::-1], '{"room":"k\\u00fcche",\n"on":true}', tool_choice="none")
    assert cached(again) == first["usage"]["prompt_tokens"] - 1 == again["usage"]["prompt_tokens"] - 1
    chat = [{"role": "system", "content": RULES}, *HI, {"role": "assistant", "content": "Done."}]
    before = server.chat([*chat, *HI])
    noted = server.chat([*chat, {"role": "system", "content": "It is night."}, *HI])
    assert noted["cache"]["fork"]["message"] == 3 and cached(noted) > before["usage"]["prompt_tokens"] - 40


def test_a_session_keeps_calls_and_results_through_a_kill(server):
    first = server.say("s", "Lamp!", tools=TOOLS, tool_choice=NAMED, max_tokens=400)
    (call,) = first["choices"][0]["message"]["tool_calls"]
    server.restart()
    second = server.say(
        "s", None, tools=TOOLS, results=[{"tool_call_id": call["id"], "content": "It is on."}]
    )
    assert second["cache"]["healthy"] and cached(second) >= first["usage"]["prompt_tokens"]
    _, called, result, _ = server.call("GET", "/v1/sessions/s")["messages"]
    assert called["tool_calls"] == [call]
    assert (result["tool_call_id"], result["content"]) == (call["id"], "It is on.")


def test_a_warmed_preamble_serves_everyone_in_every_dialect_and_is_never_quoted(
    server, store, keys, tmp_path
):
    listed = [*ANTHROPIC_TOOLS, {"type": "web_search"}]
    (tmp_path / "tools.json").write_text(json.dumps(listed), encoding="utf-8-sig")
    warmed = run("warm", *server.arguments, "--system", RULES, "--tools", tmp_path / "tools.json")
    assert warmed.stderr.count("is left out") == 1 and "type 'web_search'" in warmed.stderr
    (shared,) = [session.length for session in store.sessions()]
    system = {"role": "system", "content": RULES}
    chat = server.chat([system, *HI], tools=TOOLS, key=keys["ada"])
    message = server.anthropic(keys["bob"]).messages.create(
        system=RULES, messages=HI, tools=ANTHROPIC_TOOLS, max_tokens=1, **GREEDY
    )
    response = server.client(keys["cy"]).responses.create(
        instructions=RULES, input=HI, tools=RESPONSE_TOOLS, max_output_tokens=1, **GREEDY
    )
    assert shared == cached(chat) == message.usage.cache_read_input_tokens
    assert shared == response.usage.input_tokens_details.cached_tokens
    server.restart()
    other = server.chat(
        [{"role": "system", "content": RULES.replace("block", "piece", 1)}, *HI], tools=TOOLS, key=keys["ada"]
    )
    assert other["cache"]["fork"]["stored"] is None and "piece" in other["cache"]["fork"]["new"]
    places = report("why", "--store", store.path, "--user", "ada")
    assert [place["fork"]["stored"] for place in places] == [None]


def test_anthropics_client(server, keys):
    client = server.anthropic(keys["ada"])
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
        {"type": "text", "text": "Be brief."},
    ]
    asked = {"system": system, "messages": HI, "tools": ANTHROPIC_TOOLS}
    forced = {"max_tokens": 400, "tool_choice": {"type": "tool", "name": "lamp"}, **GREEDY}
    first = client.messages.create(**asked, **forced)
    (call,) = first.content
    total = client.messages.count_tokens(model="any", **asked).input_tokens
    assert first.stop_reason == "tool_use" and is_valid(call.name, call.input)
    usage = first.usage
    assert usage.input_tokens == 1
    assert (usage.cache_creation_input_tokens, usage.cache_read_input_tokens) == (total - 1, 0)
    server.restart()
    with client.messages.stream(**asked | {"system": "Be brief."}, **forced) as stream:
        opening = next(iter(stream)).message.usage.cache_read_input_tokens
        again = stream.get_final_message()
    assert (
        again.content[0].input == call.input and opening == again.usage.cache_read_input_tokens == total - 1
    )

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "On."}]}
    history = [*HI, {"role": "assistant", "content": first.content}, result]
    later = asked | {"messages": history, "max_tokens": 9, "model": "any"}
    answer = client.beta.messages.create(**later, tool_choice={"type": "none"}, extra_body={"temperature": 0})
    assert answer.stop_reason == "max_tokens" and answer.cache["healthy"]
    assert answer.usage.cache_read_input_tokens >= total
    word = answer.content[0].text[-1]
    stopped = client.messages.create(
        **later, tool_choice={"type": "none"}, stop_sequences=[word], extra_body={"temperature": 0}
    )
    assert "".join(block.text for block in stopped.content) == answer.content[0].text.partition(word)[0]
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", word)
    assert 0 < stopped.usage.output_tokens <= 9
    unmet = client.messages.create(
        **later, tool_choice={"type": "none"}, stop_sequences=[word + "never"], extra_body={"temperature": 0}
    )
    assert (unmet.content[0].text, unmet.stop_reason) == (answer.content[0].text, "max_tokens")
    begun = client.messages.create(
        messages=[*HI, {"role": "assistant", "content": "Very well"}], max_tokens=4, **GREEDY
    )
    assert "Very well" not in "".join(block.text for block in begun.content)

    with pytest.raises(anthropic.AuthenticationError) as refusal:
        server.anthropic("wrong").messages.create(messages=HI, max_tokens=1, model="any")
    assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(
            messages=[{"role": "user", "content": "x y " * 2**17}], max_tokens=1, model="any"
        )


def test_responses_are_stored_for_their_user_and_go_on_after_a_kill(server, store, keys):
    client = server.client(keys["ada"])
    asked = {"instructions": "Be brief.", "tools": RESPONSE_TOOLS, "max_output_tokens": 400, **GREEDY}
    forced = {"input": "A secret lamp.", "tool_choice": {"type": "function", "name": "lamp"}}
    first = client.responses.create(**asked, **forced)
    (call,) = first.output
    assert first.status == "completed" and is_valid(call.name, json.loads(call.arguments))
    with client.responses.stream(**asked, **forced, store=False) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        unstored = stream.get_final_response()
    assert "".join(pieces) == unstored.output[0].arguments == call.arguments
    assert [session.name for session in store.sessions()] == [first.id]

    server.restart()
    assert client.responses.retrieve(first.id).output == first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "On."}
    later = asked | {"max_output_tokens": 5, "tool_choice": "none"}
    second = client.responses.create(**later, previous_response_id=first.id, input=[result])
    assert second.status == "incomplete"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    whole = [{"role": "user", "content": forced["input"]}, call, result]
    with client.responses.create(**later, input=whole, store=False, stream=True) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(pieces) == second.output_text

    assert server.call("GET", "/v1/sessions", key=keys["ada"])["data"] == []
    stranger = server.client(keys["bob"]).responses
    for attempt in (
        stranger.retrieve,
        stranger.delete,
        lambda id_: stranger.create(previous_response_id=id_, input="Hi", model="any"),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    for response in (first, second):
        client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    assert not any(b"secret lamp" in file.read_bytes() for file in store.path.rglob("*") if file.is_file())


def test_messages_are_told_apart_over_several_rounds_and_a_changed_call_loses_its_result(server):
    def ask(second_room, second_result):
        rounds = [("hall", "ok"), (second_room, second_result), ("attic", RULES)]
        pairs = (
            [call_of(json.dumps({"room": room})), {"role": "tool", "tool_call_id": "c1", "content": text}]
            for room, text in rounds
        )
        messages = [*HI, *(message for pair in pairs for message in pair)]
        return server.chat(messages[: 7 if second_result != RULES else 5], tools=TOOLS)["cache"]

    ask("cellar", "ok")
    forks = [ask(*changed)["fork"] for changed in [("cellar", "failed"), ("shed", "ok")]]
    assert [(fork["message"], fork["role"]) for fork in forks] == [(4, "tool"), (3, "assistant")]
    ask("barn", RULES)
    last_call = ask("yard", RULES)
    assert not last_call["healthy"] and last_call["fork"]["message"] == 3 and last_call["fork"]["cost"] > 150


def test_a_stored_response_takes_what_an_unstored_one_does_and_can_be_deleted_while_it_is_made(server, store):
    def create(status=200, **fields):
        return server.call(
            "POST", "/v1/responses", {"input": "Hi", "max_output_tokens": 1} | fields, status=status
        )

    create(input=[{"role": "user", "content": ""}, {"role": "assistant", "content": "Yes?"}, *HI])
    empty = {"type": "namespace", "name": "n", "tools": None}
    assert "namespace" in create(400, tools=[empty])["error"]["message"]
    assert create(tools=[{"type": "web_search"}])["tools"] == []
    assert "'file_search'" in create(400, tools=[{"type": "file_search"}])["error"]["message"]
    free = {"type": "custom", "name": "patch"}
    ruled = free | {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "yes" | "no"'}}
    assert create(tools=[ruled])["usage"]["input_tokens"] > create(tools=[free])["usage"]["input_tokens"] + 9
    assert "grammar" in create(400, tools=[ruled], tool_choice=free)["error"]["message"]
    assert "metadata" in create(400, metadata={"x": "y" * 2**20})["error"]["message"]
    server.say("resp_notes", "Hi")
    assert [session["name"] for session in server.call("GET", "/v1/sessions")["data"]] == ["resp_notes"]
    with server.stream("/v1/responses", input="Go on for ever", temperature=1, seed=1) as events:
        name = next(event for event in events if isinstance(event, dict))["response"]["id"]
        next(event for event in events if "delta" in event and isinstance(event, dict))
        server.call("DELETE", f"/v1/responses/{name}")
        list(events)
    assert name not in [session.name for session in store.sessions()]
