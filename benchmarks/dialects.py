"""One agent's conversation in each API's form. Its history is a list of steps, or of a user's words."""

import json
from typing import NamedTuple

REPLY_TOKENS = 24


class Step(NamedTuple):
    said: str
    id: str
    tool: str
    arguments: dict
    result: str


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int


def _post(http, path, **body):
    response = http.post(
        path, json={"model": "any", "temperature": 0} | {k: v for k, v in body.items() if v != []}
    )
    assert response.is_success, response.text
    return response.json()


def chat(http, system, tools, history):
    messages = [{"role": "system", "content": system}]
    for step in history:
        if isinstance(step, str):
            messages.append({"role": "user", "content": step})
            continue
        call = {
            "id": step.id,
            "type": "function",
            "function": {"name": step.tool, "arguments": json.dumps(step.arguments)},
        }
        messages.append({"role": "assistant", "content": step.said, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.id, "content": step.result})
    listed = [{"type": "function", "function": tool} for tool in tools]
    answer = _post(http, "/v1/chat/completions", messages=messages, tools=listed, max_tokens=REPLY_TOKENS)
    usage, text = answer["usage"], answer["choices"][0]["message"]["content"]
    return Answer(
        text,
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["completion_tokens"],
    )


def messages(http, system, tools, history):
    turns = []
    for step in history:
        if isinstance(step, str):
            turns.append({"role": "user", "content": step})
            continue
        call = {"type": "tool_use", "id": step.id, "name": step.tool, "input": step.arguments}
        turns.append({"role": "assistant", "content": [{"type": "text", "text": step.said}, call]})
        turns.append(
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": step.id, "content": step.result}],
            }
        )
    listed = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in tools
    ]
    answer = _post(http, "/v1/messages", system=system, messages=turns, tools=listed, max_tokens=REPLY_TOKENS)
    usage, text = answer["usage"], "".join(block.get("text", "") for block in answer["content"])
    cached = usage["cache_read_input_tokens"]
    return Answer(
        text,
        usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0),
        cached,
        usage["output_tokens"],
    )


def responses(http, system, tools, history):
    items = []
    for step in history:
        if isinstance(step, str):
            items.append({"role": "user", "content": step})
            continue
        items += [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": step.said}]},
            {
                "type": "function_call",
                "call_id": step.id,
                "name": step.tool,
                "arguments": json.dumps(step.arguments),
            },
            {"type": "function_call_output", "call_id": step.id, "output": step.result},
        ]
    listed = [{"type": "function", **tool} for tool in tools]
    answer = _post(
        http,
        "/v1/responses",
        instructions=system,
        input=items,
        tools=listed,
        max_output_tokens=REPLY_TOKENS,
        store=False,
    )
    parts = (part for item in answer["output"] if item["type"] == "message" for part in item["content"])
    usage, text = answer["usage"], "".join(part["text"] for part in parts)
    return Answer(
        text, usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    )


DIALECTS = {"chat completions": chat, "Anthropic's messages": messages, "responses": responses}
