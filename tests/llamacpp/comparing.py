"""Ask our back end and a bare llama-server the same, and compare."""

import contextlib

import pytest

from sessionstore.adapters.llamacpp.backend import LlamaBackend
from sessionstore.adapters.llamacpp.supervision import Supervised
from sessionstore.conversation.events import Logprob
from sessionstore.conversation.messages import Message
from sessionstore.runtime import turn
from sessionstore.runtime.requests import Request, Sampling
from tests.support.llama_server import llama_server

# With float32 and without flash attention, a resumed reply differs from a cold one only in its last digits.
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1"]
# The bias keeps a random model's reply to ordinary words, which are tokenised again as they were sampled.
OPTIONS = {"logprobs": True, "top_logprobs": 4, "logit_bias": [[id_, 100] for id_ in (260, 284, 288, 282)]}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": parts[0] if len(parts) == 1 and isinstance(parts[0], str) else content}


class Pair:
    def __init__(self, store, model, flags, bare):
        self.bare = bare
        server = Supervised(model, flags, context=4096, kv_type=None, threads=None, saves=True)
        self.backend = LlamaBackend(server, store)

    def kill(self):
        self.backend.endpoint.reload()

    def ask(self, messages, **options):
        """Our reply, whose first log-probabilities are those of a cold run."""
        events = []
        sampling, parsed = Sampling(max_tokens=5, temperature=0), list(map(Message.from_json, messages))
        bias = {"logit_bias": OPTIONS["logit_bias"]}
        request = Request(sampling=sampling, messages=parsed, options=bias, logprobs=4, **options)
        reply = turn.run(self.backend, request, events.append)
        first = next(event for event in events if isinstance(event, Logprob))
        ours = {rival.id: rival.logprob for rival in first.likeliest}
        cold = self.ask_bare([*reply.history.messages[:-1]] or parsed, cache_prompt=False, id_slot=1)
        assert reply.result.prompt_tokens == cold["usage"]["prompt_tokens"]
        assert ours == pytest.approx(top(cold["choices"][0]["logprobs"]), abs=2e-3)
        assert reply.timings["cache_n"] == reply.result.cached_tokens
        assert reply.timings["prompt_n"] == reply.result.computed_tokens
        return reply

    def ask_bare(self, messages, **fields):
        plain = [message.plain() if isinstance(message, Message) else message for message in messages]
        body = {"messages": plain, "max_tokens": 5, "temperature": 0, "id_slot": 0, **OPTIONS, **fields}
        return self.bare.post("/v1/chat/completions", json=body).raise_for_status().json()


def top(logprobs):
    return {choice["id"]: choice["logprob"] for choice in logprobs["content"][0]["top_logprobs"]}


@contextlib.contextmanager
def pair(store, model, *flags):
    flags = [*EXACT, *map(str, flags)]
    with llama_server(model, model.parent, "-b", 256, *flags, "-np", 2, "-c", 8192) as bare:
        both = Pair(store, model, flags, bare)
        with contextlib.closing(both.backend):
            yield both
