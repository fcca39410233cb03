"""An agent's run beside a bare llama-server, and decoding under a schema."""

import contextlib
import json
import os
import shutil
import time

from benchmarks.llama_peer import prefill_of, quicker_flash
from benchmarks.measure import SMALL, THREADS, in_turn
from sessionstore.engine.sources import hub
from tests.support.gguf_file import convert
from tests.support.llama_server import llama_server
from tests.support.models import prose
from tests.support.server import Server, cached, piece_of, text_of
from tests.support.tiny_gguf import TOOLS_TEMPLATE

STEPS, KILLS_BEFORE, CONTEXT, REPLY_TOKENS, SCHEMA_TOKENS = 30, (10, 20), 12288, 24, 192
SYSTEM, RESULTS = "You look after a library of notes. " + prose()[:17_000], prose()[17_000:]
TOOLS = [
    {
        "name": f"{verb}_{noun}",
        "description": f"{verb.title()} a {noun} in the library, and report what was found or changed there.",
        "parameters": {
            "type": "object",
            "properties": {
                "path": {"type": "string", "description": f"Where the {noun} is."},
                "line": {"type": "integer"},
            },
            "required": ["path"],
        },
    }
    for verb in ("copy", "find", "move", "read", "write")
    for noun in ("file", "folder", "link", "note", "tag")
]
PERSON = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
}
PERSON |= {"job": {"type": "string", "maxLength": 60}, "mood": {"enum": ["glad", "tired"]}}
PEOPLE = {
    "type": "array",
    "minItems": 40,
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def play(start, *, by_hand=False):
    """The seconds of waiting, the share that was reused of the tokens that could be, and the prompts' sizes.

    By hand, the conversation has slot 0, which is saved after each step and restored after a kill. Titles have slot 1.
    """
    history, sizes = [message("system", SYSTEM), message("user", "Tidy up my notes.")], []
    waited = reused = reusable = known = 0

    def post(path, **body):
        nonlocal waited
        began = time.perf_counter()
        answer = http.post(path, json=body).raise_for_status().json()
        waited += time.perf_counter() - began
        return answer

    def ask(messages, *, is_title=False):
        nonlocal reused, reusable
        fields = {} if is_title else {"tools": [{"type": "function", "function": tool} for tool in TOOLS]}
        fields |= {"id_slot": int(is_title)} if by_hand else {}
        answer = post(
            "/v1/chat/completions", messages=messages, temperature=0, max_tokens=REPLY_TOKENS, **fields
        )
        if not is_title:
            reused, reusable = reused + min(known, cached(answer)), reusable + known
        return answer

    with contextlib.ExitStack() as running:
        for number in range(STEPS):
            if number in (0, *KILLS_BEFORE):
                running.close()
                http = running.enter_context(start())
            if by_hand and number in KILLS_BEFORE:
                post("/slots/0?action=restore", filename="agent")
            answer = ask(history)
            if by_hand:
                post("/slots/0?action=save", filename="agent")
            known = answer["usage"]["total_tokens"]
            sizes.append(answer["usage"]["prompt_tokens"])
            id_, result = f"call{number:05}", RESULTS[200 * number : 200 * (number + 1)]
            arguments = json.dumps({"path": f"notes/{number}.txt", "line": number})
            function = {"name": TOOLS[number % len(TOOLS)]["name"], "arguments": arguments}
            calls = [{"id": id_, "type": "function", "function": function}]
            history.append(message("assistant", text_of(answer), tool_calls=calls))
            history.append(message("tool", result, tool_call_id=id_))
            if number % 3 == 0:
                request = message("user", f"Give this a title: {result}")
                ask([message("system", "You give short titles."), request], is_title=True)
            if number % 10 == 5:
                ask([*history, message("user", "Suggest what I might ask next.")])
    print(f"waited {waited:.1f} s, reused {reused} of {reusable}, prompts of {sizes}", flush=True)
    return waited, reused / reusable, sizes


def under_a_schema(results, name, server):
    def seconds_a_token(**fields):
        asked = [
            {
                "role": "user",
                "content": "List forty people, each with a name, an age, a job and a mood, as JSON.",
            }
        ]
        body = {
            "messages": asked,
            "max_tokens": SCHEMA_TOKENS,
            "logit_bias": {"2": -99},
            "save": False,
        } | fields
        with server.stream("/v1/chat/completions", stream_options={"include_usage": True}, **body) as chunks:
            next(filter(piece_of, chunks))
            began = time.perf_counter()
            assert list(chunks)[-2]["usage"]["completion_tokens"] == SCHEMA_TOKENS
            return (time.perf_counter() - began) / (SCHEMA_TOKENS - 1)

    schema = {
        "type": "json_schema",
        "json_schema": {
            "name": "people",
            "schema": {"type": "object", "properties": {"people": PEOPLE}, "required": ["people"]},
        },
    }
    times = in_turn(7, {"free": seconds_a_token, "schema": lambda: seconds_a_token(response_format=schema)})
    results.at_most(
        f"{name}: decoding under a schema against free decoding", times["schema"] / times["free"], 1.1
    )
    return [name, *times.values()]


def back_ends(work):
    """The GGUF file, and our server's options for each back end."""
    os.environ["SESSIONSTORE_CACHE"] = str(work / "cache")
    folder = shutil.copytree(hub.locate(SMALL), work / "model")
    for name, change in (
        ("config.json", {"max_position_embeddings": CONTEXT}),
        ("tokenizer_config.json", {"chat_template": TOOLS_TEMPLATE}),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    gguf = convert(folder, work / "model.gguf")
    return gguf, {
        "the bundled engine": ["-m", folder, "--kv-type", "float16"],
        "llama.cpp behind sessionstore": ["-m", gguf, "--context", CONTEXT, "--threads", THREADS],
    }


def schemas(results, work):
    rows = []
    for name, options in back_ends(work)[1].items():
        with Server("--store", work / "store", *options) as server:
            rows.append(under_a_schema(results, name, server))
    results.table(
        "Decoding under a schema",
        f"SmolLM2-135M through the server, in replies of {SCHEMA_TOKENS} tokens. The schema is a list of objects with "
        "bounded strings, a range and an enum. The bundled engine uses llguidance, and llama-server its own grammars.",
        ["back end", "a free token", "a token under the schema"],
        rows,
    )


def run(results, work):
    gguf, options = back_ends(work)
    steps = [(STEPS, 96, 7500), (STEPS * REPLY_TOKENS, 1, 7500)]
    flash = quicker_flash(gguf, work, kept=[prefill_of(6000), *steps], lost=[*[prefill_of(6000)] * 3, *steps])
    options["llama.cpp behind sessionstore"] += ["--llama-args", f"-fa {flash['kept']}"]

    @contextlib.contextmanager
    def ours(name):
        with Server("--store", work / name, *options[name]) as server:
            yield server.http

    def bare(workload, *flags):
        return llama_server(gguf, work, "-t", THREADS, "-fa", flash[workload], *flags)

    runs = {name: play(lambda name=name: ours(name)) for name in options}
    for name, (_, share, _) in runs.items():
        results.at_least(f"an agent, {name}: tokens reused of those that could be", 100 * share, 98, "%")
    by_hand = play(lambda: bare("kept", "-np", 2, "-c", 2 * CONTEXT), by_hand=True)
    runs["a bare llama-server, its slot saved and restored by hand"] = by_hand
    runs["a bare llama-server"] = play(lambda: bare("lost", "-c", CONTEXT, "--cache-ram", 8192))
    settings, sizes = ["", flash["kept"], flash["kept"], flash["lost"]], runs["the bundled engine"][2]
    results.table(
        "An agent's run",
        f"SmolLM2-135M at 16 bits, through chat completions. The {STEPS} steps' prompts grow from {sizes[0]:,} to "
        f"{sizes[-1]:,} tokens. Each adds the model's reply of up to {REPLY_TOKENS} tokens, a scripted call and its "
        "result. Ten side requests ask for a title, and three branch off. The server is killed twice. The wait is for "
        "all answers, saves and restores in one run, without the server's starts. The reusable tokens are the prompt "
        "and the reply of the step before. By hand, titles have a second slot, and the first is saved, unsynced, after "
        "each step. The last server has only its default cache in memory.",
        ["server", "flash attention", "total wait", "reused"],
        [
            [name, setting, f"{waited:.0f} s", f"{share:.2%}"]
            for setting, (name, (waited, share, _)) in zip(settings, runs.items(), strict=True)
        ],
    )
