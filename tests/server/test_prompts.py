"""Dates, truncation, and the histories and fields that real clients send. These tests run on llama.cpp too."""

import base64
import datetime
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import report, run
from tests.support.models import prose
from tests.support.pdfs import pdf, words
from tests.support.server import Server, cached, wait_until
from tests.support.tools import TOOLS

pytestmark = pytest.mark.thorough

# Like SmolLM3's: it prints the date and the thinking mode, and lists tools, but prints no calls.
DATED = (
    "<|im_start|>system\nToday Date: {{ strftime_now('%d %B %Y') }}\n"
    "Mode: {{ 'quick' if enable_thinking is defined and not enable_thinking else 'thoughtful' }}{{ mood }}\n"
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    "{% if tools %}Call these in <tool_call> tags: {{ tools | tojson }}{% endif %}<|im_end|>\n"
    "{% for message in messages %}{% if message.role != 'system' %}"
    "{% if message.content == 'Refuse this.' %}{{ raise_exception('This one is refused.') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n{% endif %}{% endif %}"
)
RULES = prose()[:900]
HI = {"role": "user", "content": "Switch the lamp on."}
# These are 26 hours apart, so their dates always differ.
WEST, EAST = "<-12>12", "<+14>-14"


@pytest.fixture
def serve(endless, store, tmp_path):
    """Starts a server whose template is `DATED`. The engine has many slots in any case."""
    model = shutil.copytree(endless, tmp_path / "dated")
    (model / "chat_template.jinja").write_text(DATED)
    return lambda *flags, slots=1, **options: Server("--store", store.path, "-m", model, *flags, **options)


def today_in_the_east():
    return datetime.datetime.now(datetime.timezone(datetime.timedelta(hours=14))).date()


def in_zone(zone):
    return {"env": os.environ | {"TZ": zone}}


def message(server, status=200, **fields):
    return server.call("POST", "/v1/messages", {"max_tokens": 1} | fields, status=status)


def turn(number):
    words = prose()[200 * number :][:200]
    return [
        {"role": "user", "content": f"{number}. {words}"},
        {"role": "assistant", "content": words[::-1][:60]},
    ]


def test_a_session_stays_warm_overnight_and_is_told_the_date(serve, store, tokenizer):
    with serve(**in_zone(WEST)) as server:
        assert "does not: earlier calls\n" in "".join(server.log)
        first = server.say("s", "Hello", system=RULES)
    with serve(**in_zone(EAST)) as server:
        day = today_in_the_east()
        second, third = server.say("s", "Good morning"), server.say("s", "And now?")
        assert cached(second) >= first["usage"]["prompt_tokens"] and third["cache"]["healthy"]
        text = tokenizer.decode(store.session("s").tokens)
        assert text.count("Today is") == 1 and f"Today is {day.day} {day:%B %Y}.]\nGood morning" in text
        assert f"Today Date: {day:%d %B %Y}" not in text
        assert server.call("GET", "/v1/sessions/s")["messages"][3]["content"] == "Good morning"
        server.say("s", "Good evening", keep=3)
        assert "Today is" in tokenizer.decode(store.session("s").tokens).partition("Good evening")[0]


def test_a_warmed_preamble_serves_each_dialect_and_is_renewed_for_a_new_day(serve, store, keys):
    system = {"role": "system", "content": RULES}

    def reused(server, key):
        chat = server.chat([system, HI], key=key)
        body = {"system": RULES, "messages": [HI], "max_tokens": 1}
        return [
            cached(chat),
            server.call("POST", "/v1/messages", body, key=key)["usage"]["cache_read_input_tokens"],
        ]

    with serve("--date", "2031-03-04") as server:
        assert run("warm", *server.arguments, "--system", RULES).stdout.count("pinned") == 2
        lengths = [session.length for session in store.sessions(order="name")]
        assert reused(server, keys["ada"]) == lengths
    with serve("--date", "2031-03-05") as server:
        wait_until(lambda: {session.metadata["started"] for session in store.sessions()} == {"2031-03-05"})
        assert reused(server, keys["bob"]) == lengths and all(each.pinned for each in store.sessions())


def test_why_names_the_date_and_thinking_can_be_off_for_all(serve, store):
    system = {"role": "system", "content": RULES}
    with serve("--no-thinking", "--date", "2031-03-04") as server:
        assert run("warm", *server.arguments, "--system", RULES).stdout.count("pinned") == 1
        (warmed,) = store.sessions()
        assert cached(server.chat([system, HI], reasoning_effort="high", save=False)) == warmed.length
        server.say("s", "Hi")
        assert "thinking" not in store.session("s").metadata
    store.unpin(warmed.name)
    with serve("--no-thinking", "--date", "2031-03-05") as server:
        cache = server.chat([system, HI])["cache"]
    assert cache["fork"]["cause"] == "date" and "--date" in cache["detail"]
    assert [place["fork"]["cause"] for place in report("why", "--store", store.path)] == ["date"]


def test_truncation_keeps_a_long_chat_warm_where_a_sliding_history_is_cold(serve, store, tokenizer):
    system = {"role": "system", "content": "Be brief."}
    history = [system, *(said for number in range(60) for said in turn(number))]
    fifteen_turns = "".join(
        f"<|im_start|>{said['role']}\n{said['content']}<|im_end|>\n" for said in history[:31]
    )
    with serve("--context", len(tokenizer.encode(fifteen_turns)) // 256 * 256 + 256) as server:
        refusal = server.chat(history[:-1], status=400)["error"]["message"]
        assert "exceeds the available context size" in refusal
        answers = [server.chat(history[:end], truncation="auto", max_tokens=1) for end in range(2, 121, 2)]
        dropped = [answer["cache"]["dropped_messages"] for answer in answers]
        assert dropped == sorted(dropped) and dropped[12] == 0 and 3 < len(set(dropped)) < 8
        assert sum(map(cached, answers)) > 0.8 * sum(answer["usage"]["prompt_tokens"] for answer in answers)
        kept = server.chat([system, *history[1 + dropped[-1] : 120]], max_tokens=1)
        assert cached(kept) == kept["usage"]["prompt_tokens"] - 1 == answers[-1]["usage"]["prompt_tokens"] - 1

        body = {"input": history[:120], "truncation": "auto", "max_output_tokens": 1}
        response = server.call("POST", "/v1/responses", body)
        assert response["cache"]["dropped_messages"] == dropped[-1] and response["truncation"] == "auto"
        session = store.session(response["id"])
        assert len(session.messages) == 121 and history[1]["content"] not in tokenizer.decode(session.tokens)
        body |= {"input": "Go on.", "previous_response_id": response["id"]}
        assert server.call("POST", "/v1/responses", body)["cache"]["cached_tokens"] >= cached(kept)

        store.delete_user("default")
        sliding = [server.chat([system, *history[first : first + 9]])["cache"] for first in (1, 3, 5)]
        assert sliding[-1]["fork"]["cause"] == "dropped_turns" and "--truncate" in sliding[-1]["detail"]
        assert "--truncate" in run("why", "--store", store.path).stdout


def test_a_truncated_agent_keeps_its_task_and_a_truncated_session_its_messages(serve, store, tokenizer):
    def round_(number):
        call = {"id": f"c{number}", "type": "function", "function": {"name": "door", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": f"c{number}", "content": turn(number)[0]["content"]}
        return [{"role": "assistant", "tool_calls": [call]}, result]

    with serve("--context", 1024, "--truncate") as server:
        history = [HI, *(said for number in range(30) for said in round_(number))]
        dropped = server.chat(history)["cache"]["dropped_messages"]
        kept = server.chat([HI, *history[1 + dropped :]], truncation="disabled")
        assert dropped % 2 == 0 and cached(kept) == kept["usage"]["prompt_tokens"] - 1
        server.chat(history, truncation="disabled", status=400)
        server.chat("x y " * 1000, status=400)

        answers = [server.say("s", turn(number)[0]["content"]) for number in range(24)]
        assert answers[-1]["cache"]["dropped_messages"] and store.session("s").message_count == 48
        for keep in (2, 46):
            fork = server.call("POST", "/v1/sessions/s/fork", {"name": str(keep), "keep": keep}, status=201)
            assert len(fork["messages"]) == keep
            assert turn(keep // 2)[0]["content"] not in tokenizer.decode(store.session(str(keep)).tokens)

        full = message(server, messages=[{"role": "user", "content": "x y " * 200}], max_tokens=5000)
        assert full["stop_reason"] == "model_context_window_exceeded"


def test_what_a_history_means_reaches_the_prompt_and_no_history_is_refused_for_good(serve, store, tokenizer):
    def prompt_of(*messages):
        """Of the Responses API, since that keeps its ids."""
        body = json.dumps({"input": messages, "max_output_tokens": 1})
        answer = server.http.post("/v1/responses", content=body).raise_for_status().json()
        return tokenizer.decode(store.session(answer["id"]).tokens)

    def is_the_same(blocks, *texts):
        calls = [{"type": "tool_use", "id": name, "name": "door", "input": {}} for name in "ab"]
        plain = [
            {"type": "tool_result", "tool_use_id": name, "content": text}
            for name, text in zip("ab", texts, strict=True)
        ]
        asked = [HI, {"role": "assistant", "content": calls}]
        first = message(server, messages=[*asked, {"role": "user", "content": blocks}])
        second = message(server, messages=[*asked, {"role": "user", "content": plain}])
        total = sum(count for name, count in first["usage"].items() if "input" in name)
        return second["usage"]["cache_read_input_tokens"] == total - 1

    def result(name, content, **others):
        return {"type": "tool_result", "tool_use_id": name, "content": content, **others}

    with serve() as server:
        assert is_the_same([result("b", "Two"), result("a", "One", is_error=True)], "Error: One", "Two")
        titled = {"type": "document", "title": "Lease", "source": {"type": "text", "data": "Rent"}}
        binary = {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="},
        }
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
        notes = [f"\n[A {kind} was left out here, since you cannot read it.]" for kind in ("file", "picture")]
        assert is_the_same(
            [result("a", [titled]), result("b", [binary, picture])],
            "<document>\nRent\n</document>\nThe document above is Lease.\n\n",
            "".join(notes),
        )
        for block, cause in ((binary, "is binary"), (picture, "not supported")):
            asked = {"role": "user", "content": [block]}
            assert cause in message(server, 400, messages=[asked])["error"]["message"]
            message(server, messages=[asked, {"role": "assistant", "content": "No."}, HI])

        call = {"type": "function_call", "call_id": "a", "name": "door", "arguments": '{"side": "\\ud83d"}'}
        output = {"type": "function_call_output", "call_id": "a", "output": "Cut \ud83d, \U0001f600, \\ud83d"}
        text = prompt_of(HI, {"type": "web_search_call"}, call, output)
        assert '{"side": "\ufffd"}' in text and "Cut \ufffd, \U0001f600, \\ud83d" in text
        assert "This one is refused." in server.chat("Refuse this.", status=400)["error"]["message"]


def test_a_field_is_honoured_or_refused_by_name_in_every_dialect(serve):
    bodies = {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/v1/chat/completions": {"messages": [HI], "max_tokens": 1},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "/v1/messages": {"messages": [HI], "max_tokens": 1},
    }
    with serve() as server:
        for path, body in bodies.items():
            for field in ({"suffix": "x"}, {"echo": True}, {"cache_salt": "x"}, {"min_tokens": 3}):
                error = server.call("POST", path, body | field, status=400)["error"]
                assert next(iter(field)) in error["message"]
            server.call("POST", path, body | {"echo": False, "mirostat": 0, "repeat_penalty": 1.1})
        plain, ours, theirs = (
            server.chat([HI], logprobs=True, max_tokens=12, **penalty)["choices"][0]["logprobs"]["content"]
            for penalty in ({}, {"repetition_penalty": 0.1}, {"repeat_penalty": 0.1})
        )
        plain, ours, theirs = ([token["id"] for token in each] for each in (plain, ours, theirs))
        assert plain != ours == theirs and server.chat([HI], n_predict=2)["usage"]["completion_tokens"] == 2
        moody = server.chat([HI], chat_template_kwargs={"mood": " and very glad"})
        assert moody["usage"]["prompt_tokens"] > server.chat([HI])["usage"]["prompt_tokens"]
        server.chat([HI], chat_template_kwargs={"messages": []}, status=400)
        custom = [{"type": "custom", "custom": {"name": "patch"}}]
        assert "'custom'" in server.chat([HI], tools=custom, status=400)["error"]["message"]

        long = {"properties": {"text": {"type": "string", "minLength": 1500}}, "required": ["text"]}
        essay = {"type": "function", "name": "essay", "parameters": long}
        forced = {"tools": [essay], "tool_choice": "required", "max_output_tokens": 80}
        forced |= {"input": "Hi", "reasoning": {"effort": "none"}, "temperature": 0}
        cut = server.client().responses.create(model="any", **forced)
        assert [(item.type, item.status) for item in cut.output] == [("function_call", "incomplete")]
        assert cut.usage.input_tokens_details.cache_write_tokens > 0
        with server.stream("/v1/responses", **forced) as events:
            done = [each for each in events if isinstance(each, dict) and each["type"].endswith("item.done")]
        assert [each["item"]["status"] for each in done] == ["incomplete"]
        assert [model.lifecycle for model in server.anthropic().models.list()] == ["active"]
        odd = {"name": "tag", "parameters": {"properties": {"all": {"type": "array", "uniqueItems": True}}}}
        server.chat([HI], tools=[*TOOLS, odd], response_format={"type": "json_object"})


def test_requests_that_come_at_once_compute_their_new_system_prompt_once(serve):
    system = {"role": "system", "content": prose()[:3000]}
    with serve(slots=4) as server, ThreadPoolExecutor(4) as threads:
        asked = ([system, {"role": "user", "content": f"{number}?"}] for number in range(4))
        answers = list(threads.map(lambda messages: server.chat(messages, max_tokens=200), asked))
    computed = sum(answer["cache"]["computed_tokens"] for answer in answers)
    assert computed < answers[0]["usage"]["prompt_tokens"] + 99


def test_a_timestamp_in_the_system_prompt_is_shown_by_the_answer_and_by_why(server, store):
    def ask(time, *later):
        return server.chat(
            [{"role": "system", "content": f"The time is {time}. {RULES}"}, HI, *later], max_tokens=3
        )

    assert "No stored prompt" in run("why", "--store", store.path).stdout
    first = ask("10:15:07")
    continued = ask("10:15:07", {"role": "assistant", "content": "Other words."}, HI)["cache"]
    assert (continued["healthy"], continued["reason"], continued["fork"]) == (True, "not_stored", None)
    side = ask(
        "10:15:07", {"role": "assistant", "content": "Other words."}, {"role": "user", "content": "A title?"}
    )
    assert side["cache"]["healthy"] and side["cache"]["fork"]["cost"] == 0
    from_memory = ask("10:15:42")["cache"]
    server.restart()
    from_disk = ask("10:16:03")["cache"]
    for cache, (before, stored, new) in [
        (from_memory, ("10:15:", "07.", "42.")),
        (from_disk, ("10:1", "5:42", "6:03")),
    ]:
        fork = cache["fork"]
        assert not cache["healthy"] and "in the system prompt" in cache["detail"] and fork["message"] == 0
        assert fork["before"].endswith(before)
        assert fork["stored"].startswith(stored) and fork["new"].startswith(new)
        assert 0 < first["usage"]["prompt_tokens"] - fork["position"] - fork["cost"] < 8
    (place,) = report("why", "--store", store.path)
    assert place["prompts"] == 2 and place["fork"] | {"cost": 0} == from_disk["fork"] | {"cost": 0}
    *_, stored, new, mark = run("why", "--store", store.path, "--user", "default").stdout.splitlines()
    assert (stored[len(mark) - 1 :][:4], new[len(mark) - 1 :][:4]) == ("5:42", "6:03")
    assert report("why", "--store", store.path, "--user", "bob") == []


def test_a_block_that_is_stripped_from_the_previous_message_is_named(server, store):
    opening = [HI, {"role": "assistant", "content": "Done."}]
    server.chat([*opening, {"role": "user", "content": f"Open files: a.py\n{RULES}"}])
    later = [{"role": "user", "content": RULES}, {"role": "assistant", "content": "Yes."}, HI]
    fork = server.chat([*opening, *later])["cache"]["fork"]
    assert (fork["message"], fork["role"]) == (2, "user") and fork["stored"].startswith("Open files")
    assert [place["fork"]["role"] for place in report("why", "--store", store.path)] == ["user"]


def test_a_document_is_a_hit_in_every_dialect_whatever_is_typed_before_it(server):
    lines = [f"Rule {number} is about bees." for number in range(20)]
    text, asked = "\n".join(lines), {"type": "text", "text": "A question first"}
    as_pdf, as_text = (
        base64.b64encode(data).decode() for data in (pdf(words(*lines)), f"\ufeff{text}\r\n".encode())
    )
    file = {"filename": "rules.pdf", "file_data": f"data:application/pdf;base64,{as_pdf}"}
    server.say("s", [asked, {"type": "file", "file": file}])
    stored = server.call("GET", "/v1/sessions/s")["messages"][0]["content"]
    assert stored == [asked, server.call("POST", "/v1/documents", file)] and stored[1]["text"] == text
    server.restart()
    sources = [
        {"type": "text", "data": text},
        {"type": "base64", "media_type": "application/pdf", "data": as_pdf},
    ]
    bodies = [("messages", "messages", [{"type": "document", "source": source}]) for source in sources]
    bodies.append(
        ("responses", "input", [{"type": "input_file", "filename": "other.txt", "file_data": as_text}])
    )
    for number, (route, field, parts) in enumerate(bodies):
        content = [{"type": "text", "text": f"{number}?"}, *parts]
        body = {field: [{"role": "user", "content": content}], "max_tokens": 1, "max_output_tokens": 1}
        body.pop("max_tokens" if route == "responses" else "max_output_tokens")
        cache = server.call("POST", f"/v1/{route}", body)["cache"]
        assert cache["healthy"] and cache["cached_tokens"] > 3 * cache["computed_tokens"]


def test_evicted_state_is_called_so_although_another_chat_shares_its_opening(server, store):
    told = "A long first message. " * 9
    server.say("s", told)
    asked = [
        {"role": "user", "content": "Quite other words here. " * 9},
        {"role": "assistant", "content": "Yes"},
    ]
    store.prune(max_bytes=0)
    server.restart()
    server.say("other", "Hi")
    for answer in (server.say("s", "On"), server.chat([*asked, {"role": "user", "content": "On"}])):
        cache = answer["cache"]
        assert cache["cached_tokens"] and not cache["healthy"] and "evicted" in cache["detail"]
        assert cache["evicted_tokens"] > 40
    assert (cache := server.say("s", "On")["cache"])["healthy"] and cache["evicted_tokens"] == 0
