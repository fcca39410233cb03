"""What agents send, as chat completions. Each word in capitals occurs once, and must reach the prompt in its order."""

import json
import re

_CITY = {"type": "string", "description": "A city."}
_SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Tell the {name}.", "parameters": _SCHEMA},
    }
    for name in ("time", "weather")
]


def said(role, content):
    return {"role": role, "content": content}


def call(*cities):
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in cities]
    listed = [
        {"id": f"call_{city.lower()}", "type": "function", "function": function}
        for city, function in zip(cities, functions, strict=True)
    ]
    return said("assistant", "") | {"tool_calls": listed}


def result(city, content):
    return said("tool", content) | {"tool_call_id": f"call_{city.lower()}", "name": "weather"}


_OPENING = [said("system", "Mind the RULES."), said("user", "A QUESTION?")]
_LATER = said("user", "And ANOTHER?")
HISTORIES = {
    "chat": [*_OPENING, said("assistant", "A RETORT."), _LATER],
    "round": [*_OPENING, call("TURIN"), result("TURIN", "SUNNY"), said("assistant", "A RETORT."), _LATER],
    "denied": [*_OPENING, call("TURIN"), result("TURIN", "DENIED"), _LATER],
    "unanswered": [*_OPENING, call("TURIN"), _LATER],
    "parallel": [*_OPENING, call("TURIN", "PERTH"), result("TURIN", "SUNNY"), result("PERTH", "WINDY")],
    "trimmed": [
        result("TURIN", "SUNNY"),
        said("assistant", "A RETORT."),
        said("system", "A NOTICE."),
        _LATER,
    ],
}


def tools_of(name):
    return [] if name == "chat" else TOOLS


def steps(history):
    """The requests that lead up to it."""
    ends = [number for number, message in enumerate(history) if message["role"] == "assistant"]
    return [history[:end] for end in (*ends, len(history))]


def words(history):
    return re.findall("[A-Z]{5,}", json.dumps(history))


def shows_all(text, history):
    """A template may put each result beside its call."""
    places = {word: text.find(word) for word in words(history)}
    orders = [[at for word, at in places.items() if word != skipped] for skipped in ("PERTH", "SUNNY")]
    return min(places.values()) >= 0 and all(order == sorted(order) for order in orders)
