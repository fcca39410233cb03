"""Tools whose arguments are few enough that a random model, held to their schemas, soon ends its call."""


def object_of(**properties):
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def call_of(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "lamp", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


LAMP = object_of(
    room={"type": "string", "enum": ["hall", "küche"]},
    on={"type": "boolean"},
    level={"type": "integer", "enum": [1, 20]},
)
DOOR = object_of(side={"enum": ["front", "back"]})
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
