"""Write a session's messages for people to read. It cannot be imported again."""

import json
import re

from sessionstore import Session
from sessionstore.conversation.messages import Media, Message, Part, Thinking, ToolCall, ToolResult
from sessionstore.errors import InvalidInput
from sessionstore.formats.source import write_at


def write(descriptor: int, session: Session) -> None:
    blocks = [f"# {session.name}", f"Model: {session.model}"]
    for stored in session.messages:
        blocks.append(f"## {' '.join(stored['role'].split()).capitalize()}")
        try:
            blocks += filter(None, map(_block, Message.from_json(stored).parts))
        except InvalidInput:  # Another program stored it in a form of its own.
            blocks.append(_fenced(json.dumps(stored.get("content"), ensure_ascii=False, indent=2)))
    write_at(descriptor, 0, ("\n\n".join(blocks) + "\n").encode())


def _block(part: Part) -> str:
    if isinstance(part, Thinking):
        return "\n".join(f"> {line}".rstrip() for line in ["*Thinking*", "", *part.text.strip().split("\n")])
    if isinstance(part, ToolCall):
        return _fenced(f"{part.name}({part.arguments})")
    if isinstance(part, ToolResult):
        return _fenced(part.text)
    return f"*({part.kind})*" if isinstance(part, Media) else part.text.strip()


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
