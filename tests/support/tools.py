"""Tools whose arguments are few enough that a random model, held to their schemas, soon ends its call."""

LAMP = {
    "type": "object",
    "properties": {
        "room": {"type": "string", "enum": ["hall", "küche"]},
        "on": {"type": "boolean"},
        "level": {"type": "integer", "enum": [1, 20]},
    },
    "required": ["room", "on", "level"],
    "additionalProperties": False,
}
DOOR = {
    "type": "object",
    "properties": {"side": {"enum": ["front", "back"]}},
    "required": ["side"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "lamp", "description": "Switch a lamp.", "parameters": LAMP},
    {"name": "door", "description": "Lock a door.", "parameters": DOOR},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def is_valid(name, arguments):
    if name == "door":
        return arguments in ({"side": "front"}, {"side": "back"})
    return name == "lamp" and arguments in [
        {"room": room, "on": on, "level": level}
        for room in ("hall", "küche")
        for on in (True, False)
        for level in (1, 20)
    ]
