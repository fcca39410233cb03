"""An agent's run in each dialect, beside a bare llama-server, and decoding under a schema."""

import contextlib
import json
import os
import shutil
import time

from benchmarks.dialects import DIALECTS, REPLY_TOKENS, Step
from benchmarks.measure import SMALL, in_turn
from sessionstore.engine.sources import hub
from tests.support.gguf_file import convert
from tests.support.llama_server import llama_server
from tests.support.models import prose
from tests.support.server import Server, piece_of
from tests.support.tiny_gguf import TOOLS_TEMPLATE

STEPS, KILLS_BEFORE, CONTEXT, SCHEMA_TOKENS = 30, (10, 20), 12288, 192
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


def play(ask, start):
    """The seconds of waiting, the share that was reused of the tokens that could be, and the prompts' sizes."""
    history, waited, reused, reusable, sizes = ["Tidy up my notes."], 0, 0, 0, []

    def timed(http, *request, known=0):
        nonlocal waited, reused, reusable
        began = time.perf_counter()
        answer = ask(http, *request)
        waited += time.perf_counter() - began
        reused, reusable = reused + min(known, answer.cached_tokens), reusable + known
        return answer

    with contextlib.ExitStack() as running:
        known = 0
        for number in range(STEPS):
            if number in (0, *KILLS_BEFORE):
                running.close()
                http = running.enter_context(start())
            answer = timed(http, SYSTEM, TOOLS, history, known=known)
            known = answer.prompt_tokens + answer.reply_tokens
            sizes.append(answer.prompt_tokens)
            result = RESULTS[200 * number : 200 * (number + 1)]
            arguments = {"path": f"notes/{number}.txt", "line": number}
            history.append(
                Step(answer.text, f"call{number:05}", TOOLS[number % len(TOOLS)]["name"], arguments, result)
            )
            if number % 3 == 0:
                timed(http, "You give short titles.", [], [f"Give this a title: {result}"])
            if number % 10 == 5:
                timed(http, SYSTEM, TOOLS, [*history, "Suggest what I might ask next."], known=known)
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


def run(results, work):
    os.environ["SESSIONSTORE_CACHE"] = str(work / "cache")
    folder = shutil.copytree(hub.locate(SMALL), work / "model")
    for name, change in (
        ("config.json", {"max_position_embeddings": CONTEXT}),
        ("tokenizer_config.json", {"chat_template": TOOLS_TEMPLATE}),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    gguf, threads = convert(folder, work / "model.gguf"), os.cpu_count()
    back_ends = {
        "the bundled engine": ["-m", folder, "--kv-type", "float16"],
        "llama.cpp behind sessionstore": ["-m", gguf, "--context", CONTEXT, "--threads", threads],
    }

    @contextlib.contextmanager
    def ours(store, options):
        with Server("--store", store, *options) as server:
            yield server.http

    def bare():
        """With its default slots, and its default cache of prompts in memory."""
        return llama_server(gguf, work, "-c", CONTEXT, "-t", threads, "--cache-ram", 8192)

    rows = []
    for name, options in back_ends.items():
        with Server("--store", work / "store", *options) as server:
            rows.append(under_a_schema(results, name, server))
    results.table(
        "Decoding under a schema",
        f"SmolLM2-135M through the server, in replies of {SCHEMA_TOKENS} tokens. The schema is a list of objects with "
        "bounded strings, a range and an enum. The bundled engine uses llguidance, and llama-server its own grammars.",
        ["back end", "a free token", "a token under the schema"],
        rows,
    )
    shutil.rmtree(work / "store")
    rows = []
    for dialect, ask in DIALECTS.items():
        runs = {"a bare llama-server": play(ask, bare)}
        for name, options in back_ends.items():
            runs[name] = play(ask, lambda options=options: ours(work / "store", options))
            shutil.rmtree(work / "store")
            results.at_least(
                f"an agent, {dialect}, {name}: tokens reused of those that could be",
                100 * runs[name][1],
                98,
                "%",
            )
        rows.append([dialect, *(f"{waited:.0f} s, {share:.1%}" for waited, share, _ in runs.values())])
    sizes = runs["the bundled engine"][2]
    results.table(
        "An agent's run",
        f"SmolLM2-135M at 16 bits, with a template that knows tools. The {STEPS} steps' prompts grow from "
        f"{sizes[0]:,} to {sizes[-1]:,} tokens. Each adds the model's own reply of up to {REPLY_TOKENS} tokens, "
        "a scripted call and its result. Ten side requests ask for a title, and three branch off the conversation. "
        "The server is killed twice. A cell has the total wait for all answers in one run, without the server's "
        "starts, and the share reused of the tokens that the step before had as its prompt and reply. "
        "The bare server has its default cache in memory.",
        ["dialect", *runs],
        rows,
    )
