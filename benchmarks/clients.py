"""An agent's side of one conversation, in each dialect and as a plain loop. Replies go back as they came."""

import contextlib
import json
import re
from typing import NamedTuple

from benchmarks.tasks import SYSTEM, TOOLS

REPLY_TOKENS = 160
FUNCTIONS = [{"type": "function", "function": tool} for tool in TOOLS]


class Reply(NamedTuple):
    text: str
    calls: list[tuple[str, str, object]]
    """Each has an id, a name and arguments."""
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


def _arguments(text):
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return None


class Client:
    def __init__(self, request, post):
        self.history, self._post = [{"role": "user", "content": request}], post


class ChatCompletions(Client):
    def ask(self):
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        answer = self._post(
            "/v1/chat/completions", messages=messages, tools=FUNCTIONS, max_tokens=REPLY_TOKENS
        )
        self.history.append(message := answer["choices"][0]["message"])
        calls = [
            (call["id"], call["function"]["name"], _arguments(call["function"]["arguments"]))
            for call in message.get("tool_calls", ())
        ]
        usage = answer["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Reply(message["content"], calls, usage["prompt_tokens"], cached, usage["completion_tokens"])

    def tell(self, results):
        self.history += [{"role": "tool", "tool_call_id": id_, "content": text} for id_, text in results]


class Messages(Client):
    def ask(self):
        tools = [
            {"name": each["name"], "description": each["description"], "input_schema": each["parameters"]}
            for each in TOOLS
        ]
        answer = self._post(
            "/v1/messages", system=SYSTEM, messages=self.history, tools=tools, max_tokens=REPLY_TOKENS
        )
        blocks, usage = answer["content"], answer["usage"]
        self.history.append({"role": "assistant", "content": blocks})
        return Reply(
            "".join(block.get("text", "") for block in blocks),
            [(block["id"], block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"],
            sum(count for name, count in usage.items() if name.endswith("input_tokens")),
            usage["cache_read_input_tokens"],
            usage["output_tokens"],
        )

    def tell(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id_, "content": text} for id_, text in results]
        self.history.append({"role": "user", "content": blocks})


class Responses(Client):
    def ask(self):
        tools = [{"type": "function", **tool} for tool in TOOLS]
        answer = self._post(
            "/v1/responses",
            instructions=SYSTEM,
            input=self.history,
            tools=tools,
            max_output_tokens=REPLY_TOKENS,
            store=False,
        )
        items, usage = answer["output"], answer["usage"]
        self.history += items
        return Reply(
            "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"]),
            [
                (item["call_id"], item["name"], _arguments(item["arguments"]))
                for item in items
                if "call_id" in item
            ],
            usage["input_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
            usage["output_tokens"],
        )

    def tell(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": id_, "output": text} for id_, text in results
        ]


class PlainLoop(Client):
    """transformers renders the model's template, and a bare llama-server continues the text."""

    def __init__(self, request, post, tokenizer):
        super().__init__(request, post)
        self._tokenizer = tokenizer

    def ask(self):
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        prompt = self._tokenizer.apply_chat_template(
            messages, tools=FUNCTIONS, enable_thinking=False, add_generation_prompt=True, tokenize=False
        )
        answer = self._post("/completion", prompt=prompt, n_predict=REPLY_TOKENS)
        text = answer["content"]
        self.history.append({"role": "assistant", "content": text})
        written = map(_arguments, re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL) or [text])
        calls = [
            ("", call.get("name"), call.get("arguments", {})) for call in written if isinstance(call, dict)
        ]
        return Reply(
            text, calls, answer["tokens_evaluated"], answer["timings"]["cache_n"], answer["tokens_predicted"]
        )

    def tell(self, results):
        self.history += [{"role": "tool", "content": text} for _, text in results]


DIALECTS = {"chat completions": ChatCompletions, "Anthropic's messages": Messages, "responses": Responses}
