"""Every chat template that comes with llama.cpp's source, on both back ends and against transformers.

These tests need transformers, and what `llama_tools` needs.
"""

import contextlib
import copy
import datetime
import itertools
import json
import os
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from sessionstore.adapters.llamacpp.backend import LlamaBackend
from sessionstore.adapters.llamacpp.supervision import Supervised
from sessionstore.conversation.calls import CallParser
from sessionstore.conversation.events import TextDelta
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message, ToolCall
from sessionstore.conversation.tools import Toolset
from sessionstore.engine import Engine
from sessionstore.engine.text.constraints import Constraint
from sessionstore.runtime import rendering
from sessionstore.runtime.requests import Request, Sampling
from tests.support import llama_tools, tiny_gguf
from tests.support.models import REAL
from tests.templates.histories import HISTORIES, TOOLS, said, shows_all, steps, tools_of, words

SOURCES = {path.stem: path for path in sorted(llama_tools.source().glob("models/templates/*.jinja"))}
DAY = datetime.date(2031, 3, 4)
# They are for speech or translation, or need variables that only their makers' own server gives.
NOT_FOR_CHAT = re.compile("-tts|-ASR|translategemma|firefunction")
# These put the tools before the last message of the user.
MOVE_THEIR_TOOLS = re.compile("Mistral-Nemo|Mistral-Small-3.2")
# llama-server gives the first a variable of its own, and does not escape the second's JSON as HTML.
CHANGED_BY_LLAMA_SERVER = re.compile("DeepSeek-V4|functionary-medium-v3.1")
# These refuse or move a system prompt, or refuse a reply without a thought, so no history stays as it is.
ALWAYS_FITTED = re.compile("IFM-K2|gemma-2|Mistral-Nemo")
CHAT_TEMPLATES = [name for name in SOURCES if not NOT_FOR_CHAT.search(name)]


def by_transformers(name, history, tools):
    """Empty if it refuses."""
    variables = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    variables |= {"date_string": DAY.strftime("%d %b %Y"), "enable_thinking": True, "thinking": True}
    history = copy.deepcopy(history)
    for call in itertools.chain.from_iterable(message.get("tool_calls", ()) for message in history):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    with contextlib.suppress(Exception):
        source = SOURCES[name].read_text()
        return chat_template_utils.render_jinja_template(
            [history], tools or None, None, source, add_generation_prompt=True, **variables
        )[0][0]
    return ""


def ours(backend, history, tools, day=DAY):
    request = Request(sampling=Sampling(), toolset=Toolset.from_json(tools))
    asked = History().changed(thinking=True).asked(list(map(Message.from_json, history)), day)
    return backend.decode(rendering.render(backend, request, asked).ids)


def holds_prefix(render, history):
    """Whether each request repeats the one before it, up to the end of that one's last message."""
    pairs = itertools.pairwise((step, render(step)) for step in steps(history))
    return all(
        words(step)[-1] in os.path.commonprefix([text, later])  # noqa: RUF071 - These are no paths.
        for (step, text), (_, later) in pairs
    )


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: DAY))


@pytest.fixture(scope="module")
def loaded(cached_kernels):
    return Engine.load(REAL)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return tiny_gguf.llama(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def with_template(engine, name):
    engine.tokenizer.chat_templates = {"default": SOURCES[name].read_text()}
    vars(engine.model).pop("template", None)
    return engine.backend


@pytest.fixture(params=["engine", "llama.cpp"])
def backend(request, name, loaded, gguf):
    if request.param == "engine":
        yield with_template(loaded, name)
        return
    flags = ["--chat-template-file", str(SOURCES[name]), "--no-warmup"]
    server = Supervised(gguf, flags, context=None, kv_type=None, threads=1, saves=False)
    with contextlib.closing(LlamaBackend(server, None)) as started:
        yield started


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
def test_each_history_is_rendered_whole_and_as_transformers_renders_it(name, backend):
    is_changed = backend.kind == "llama.cpp" and CHANGED_BY_LLAMA_SERVER.search(name)
    compared = 0
    for title, history in HISTORIES.items():
        tools = tools_of(title)
        our_text, their_text = (
            partial(ours, backend, tools=tools),
            partial(by_transformers, name, tools=tools),
        )
        text, theirs = our_text(history), their_text(history)
        assert shows_all(text, history) and (not tools or "Tell the time" in text), (title, text)
        is_templates_fault = all(map(their_text, steps(history))) and not holds_prefix(their_text, history)
        is_steady = holds_prefix(our_text, history)
        assert is_steady or is_templates_fault or (tools and MOVE_THEIR_TOOLS.search(name)), title
        is_mended = (is_steady and is_templates_fault) or (tools and backend.abilities.tools.ours)
        if shows_all(theirs, history) and not (is_mended or is_changed):
            assert text == theirs, title
            compared += 1
    assert compared or is_changed or ALWAYS_FITTED.search(name)

    question = [said("user", "Hi")]
    text, next_day = (ours(backend, question, TOOLS, DAY + datetime.timedelta(days)) for days in (0, 1))
    prints_date = any("2031" in by_transformers(name, question, tools) for tools in ([], TOOLS))
    assert backend.abilities.prints_date == prints_date and (text != next_day) == ("2031" in text)


def test_calls_are_read_back_and_pass_their_grammar_but_for_the_models_that_the_manual_lists(loaded):
    toolset, unlearnt = Toolset.from_json(TOOLS), []
    for name in CHAT_TEMPLATES:
        support = with_template(loaded, name).abilities.tools
        called = HISTORIES["round"][:4]
        if not support.prints_calls:
            unlearnt += [name] * shows_all(by_transformers(name, called, TOOLS), called)
            continue
        written = support.form.spell([("weather", {"city": "TURIN"})])
        text = re.sub("call_turin|[0-9a-f]{9}", "a" * 9, ours(loaded.backend, called, TOOLS))
        assert written.strip().removesuffix(support.form.ending.closing.strip()) in text, name
        deltas = CallParser(support.form, toolset).push([TextDelta(written)], final=True)
        (call,) = Message.from_deltas(deltas).find(ToolCall)
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "TURIN"}), name
        assert Constraint.of_begun_calls(loaded.model.vocabulary, toolset, support.form, written.lstrip()), (
            name
        )
    manual = (Path(__file__).parents[2] / "docs" / "prompts.md").read_text()
    listed = re.search("formats of (.*?) are not learnt", " ".join(manual.split()))[1]
    families = [family.replace(" ", "-").lower() for family in re.split(", | and ", listed)]
    assert all(any(family in name.lower() for family in families) for name in unlearnt), unlearnt
    assert all(any(family in name.lower() for name in unlearnt) for family in families), unlearnt
