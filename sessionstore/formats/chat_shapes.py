"""One conversation as ChatGPT, Open WebUI or a client of OpenAI's API writes it."""

import html
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sessionstore.conversation import documents
from sessionstore.conversation.messages import Document, Media, Message, Part, Text, Thinking
from sessionstore.errors import InvalidInput

CHATGPT, OPEN_WEBUI, OPENAI = "ChatGPT", "Open WebUI", "OpenAI messages"

_OTHER_BRANCHES, _TOOLS = "messages on other branches", "tool calls and results"
_FILES, _HIDDEN, _OTHERS = "pictures and files", "hidden messages", "parts of other kinds"
_CITATION = re.compile(r" ?\ue200(?!entity\ue202)[^\ue200\ue201]*\ue201|[\ue203\ue204\ue206]")
_ENTITY = re.compile(r'\ue200entity\ue202\["[^"]*",\s*"([^"]*)"[^\ue200\ue201]*\ue201')
_FOLD = re.compile(
    r'<details type="(reasoning|tool_calls|code_interpreter)"(?:(?!<details).)*?</summary>'
    r"((?:(?!<details).)*?)</details>\n?",
    re.S,
)
_YEAR_5000 = 10**11


@dataclass
class Chat:
    format: str
    id: str = ""
    title: str = ""
    dates: tuple[float, float] | None = None
    """When it began, and when it was last used."""
    messages: list[Message] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, role: str, parts: list[Part]) -> None:
        """A reply comes in several messages, between which it thought or used tools."""
        parts = [part for part in parts if isinstance(part, Media) or getattr(part, "text", "").strip()]
        if role == "user" and not parts:  # The replies around it must stay apart.
            parts = [Text("[What was attached here was left out.]")]
        if parts and role == "assistant" and self.messages and self.messages[-1].role == role:
            parts = [*self.messages.pop().parts, *parts]
        thought = "\n\n".join(part.text.strip() for part in parts if isinstance(part, Thinking))
        text = "\n\n".join(part.text for part in parts if isinstance(part, Text) and part.text)
        attached = [part for part in parts if isinstance(part, Media | Document)]
        if parts:
            self.messages.append(
                Message(role, (*([Thinking(thought)] if thought else []), *attached, Text(text)))
            )


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str)


def chat_of(value: Any) -> Chat | None:
    """None if it is some other JSON. A damaged one raises whatever its shape leads to."""
    match value:
        case {"mapping": dict()}:
            return _chatgpt(value)
        case {"chat": {"history": dict()} | {"messages": list()} as inner}:
            return _open_webui(inner, value)
        case {"history": {"messages": dict()}}:
            return _open_webui(value, value)
        case {"messages": [first, *_] as messages} if is_message(first):
            return replace(of_messages(messages), title=str(value.get("title") or ""))
        case [first, *_] if is_message(first):
            return of_messages(value)
    return None


def of_messages(listed: list[Any]) -> Chat:
    chat = Chat(OPENAI)
    for number, fields in enumerate(listed):
        if not is_message(fields):
            raise InvalidInput(f"message {number} has no role")
        role = fields["role"].strip().lower()
        if role in ("system", "developer", "user", "assistant", "tool"):
            chat.messages.append(
                Message.from_json(fields | {"role": "system" if role == "developer" else role})
            )
        else:
            chat.left_out["messages of other roles"] += 1
    chat.messages = documents.read_in(chat.messages, refuses_last=False)
    return chat


def _current_branch(
    nodes: Mapping[str, Any], last: Any, parent: str, time_of: Callable[[Any], Any]
) -> list[Any]:
    """Without a word on where it ends, that is at the latest message that has no child."""
    if last not in nodes:
        parents = {node.get(parent) for node in nodes.values()}
        leaves = [id_ for id_ in reversed(list(nodes)) if id_ not in parents]
        last = max(leaves, key=lambda id_: _seconds(time_of(nodes[id_])) or 0, default=None)
    branch: dict[str, Any] = {}
    while last in nodes and last not in branch:
        branch[last], last = nodes[last], nodes[last].get(parent)
    return list(branch.values())[::-1]


def _seconds(value: Any) -> float | None:
    """Open WebUI counts some times in thousandths of a second."""
    if type(value) not in (int, float) or not 0 < value < 1000 * _YEAR_5000:
        return None
    return float(value if value < _YEAR_5000 else value / 1000)


def _dates(began: Any, used: Any) -> tuple[float, float] | None:
    known = sorted(filter(None, map(_seconds, (began, used))))
    return (known[0], known[-1]) if known else None


def _chatgpt(fields: dict[str, Any]) -> Chat:
    id_, nodes = fields.get("conversation_id") or fields.get("id") or "", fields["mapping"]
    dates = _dates(fields.get("create_time"), fields.get("update_time"))
    chat = Chat(CHATGPT, str(id_), str(fields.get("title") or ""), dates)
    branch = _current_branch(
        nodes,
        fields.get("current_node"),
        "parent",
        lambda node: (node.get("message") or {}).get("create_time"),
    )
    messages = [node["message"] for node in branch if node.get("message")]
    chat.left_out[_OTHER_BRANCHES] = sum(bool(node.get("message")) for node in nodes.values()) - len(messages)
    for message in messages:
        role, notes, content = (
            message["author"]["role"],
            message.get("metadata") or {},
            message.get("content") or {},
        )
        if role == "tool" or (message.get("recipient") or "all") != "all":
            chat.left_out[_TOOLS] += 1
        elif notes.get("is_visually_hidden_from_conversation") or role not in ("system", "user", "assistant"):
            chat.left_out[_HIDDEN] += any(
                content.get("parts") or [content.get("user_instructions"), content.get("user_profile")]
            )
        else:
            parts = _chatgpt_parts(content, chat.left_out)
            attached = notes.get("attachments") or ()
            chat.left_out[_FILES] += sum(
                not str(file.get("mime_type") or file.get("mimeType")).startswith("image/")
                for file in attached
            )
            chat.add(role, parts)
    return chat


def _chatgpt_parts(content: Any, left_out: Counter[str]) -> list[Part]:
    match content:
        case str(text) | {"text": str(text)}:
            return [Text(_CITATION.sub("", _ENTITY.sub(r"\1", text)))]
        case {"parts": list(parts)}:
            return [found for part in parts for found in _chatgpt_parts(part, left_out)]
        case {"thoughts": list(thoughts)}:
            return [Thinking(str(thought.get("content") or "")) for thought in thoughts]
        case {
            "content_type": "reasoning_recap" | "model_editable_context"
        }:  # Such as "Thought for 5 seconds".
            return []
    left_out[_FILES if "asset_pointer" in str(content) else _OTHERS] += bool(content)
    return []


def _open_webui(inner: dict[str, Any], outer: dict[str, Any]) -> Chat:
    dates = _dates(outer.get("created_at") or inner.get("timestamp"), outer.get("updated_at"))
    chat = Chat(
        OPEN_WEBUI, str(outer.get("id") or ""), str(outer.get("title") or inner.get("title") or ""), dates
    )
    history, messages = inner.get("history") or {}, inner.get("messages") or []
    if nodes := history.get("messages"):
        messages = _current_branch(
            nodes, history.get("currentId"), "parentId", lambda node: node.get("timestamp")
        )
        chat.left_out[_OTHER_BRANCHES] = len(nodes) - len(messages)
    chat.add("system", [Text(str((inner.get("params") or {}).get("system") or inner.get("system") or ""))])
    for message in messages:
        if message.get("role") not in ("system", "user", "assistant"):
            chat.left_out[_TOOLS if message.get("role") == "tool" else _OTHERS] += 1
            continue
        files = [_open_webui_file(file) for file in message.get("files") or ()]
        chat.left_out[_FILES] += files.count(None)
        chat.add(message["role"], [*filter(None, files), *_open_webui_parts(message, chat.left_out)])
    return chat


def _open_webui_file(file: Any) -> Part | None:
    """Newer versions keep only a file's address."""
    match file:
        case {"type": "image", "url": str(url)} if url.startswith("data:image/"):
            return Media("image_url", {"url": url})
        case {"file": {"data": {"content": str(text)}}} if text.strip():
            return Document.of(str(file.get("name") or ""), text)
    return None


def _open_webui_parts(message: dict[str, Any], left_out: Counter[str]) -> list[Part]:
    """Newer versions keep a reply as the items of OpenAI's responses, and older ones as text with folds in HTML."""
    parts: list[Part] = []
    for item in message.get("output") or ():
        if item.get("type") in ("message", "reasoning"):
            text = "".join(
                part.get("text") or "" for part in item.get("content") or item.get("summary") or ()
            )
            parts.append(Text(text) if item["type"] == "message" else Thinking(text))
        else:
            left_out[_TOOLS] += 1
    if parts:
        return parts
    content = message.get("content") or ""
    if message["role"] != "assistant" or not isinstance(content, str):
        return list(Message.from_json({"role": "user", "content": content}).parts)
    for kind, inside in _FOLD.findall(content):
        if kind == "reasoning":
            parts.append(Thinking(html.unescape(re.sub(r"(?m)^> ?", "", inside))))
        else:
            left_out[_TOOLS] += 1
    return [*parts, Text(_FOLD.sub("", content).lstrip("\n"))]
