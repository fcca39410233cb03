"""Bring other programs' chats into the store as sessions. Their state is computed when they are first used."""

import itertools
import os
import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from sessionstore import Geometry, SessionSummary, Store
from sessionstore.common import checks
from sessionstore.conversation.messages import Message as Said
from sessionstore.errors import InvalidInput
from sessionstore.formats import chat_files, chat_shapes
from sessionstore.formats.chat_shapes import Chat
from sessionstore.formats.importing import name_of
from sessionstore.formats.inspecting import UnknownFormat
from sessionstore.store.results import DEFAULT_USER, Message, Progress
from sessionstore.store.transcript import Transcript

_ORIGIN = "imported_chat"
"""A key of the metadata. It has digests of the chat's id and of its messages, the number of those, and the session's
`created_at`, which tells it from its forks."""
_TITLE_CHARS = 120


@dataclass(frozen=True)
class ImportedChats:
    """What `import_chats` has stored."""

    format: str
    sessions: tuple[str, ...]
    """The names of those that are new, or have gained messages."""
    known: int
    """How many conversations were there already."""
    left_out: dict[str, int]
    """How many things of each kind."""


def import_chats(
    store: Store,
    path: str | os.PathLike[str],
    *,
    session: str | None = None,
    user: str = DEFAULT_USER,
    progress: Progress | None = None,
) -> ImportedChats:
    """Make a session of each conversation in an export of ChatGPT's or Open WebUI's, or in a list of OpenAI messages.

    Nothing is stored unless the whole file can be read, and a conversation that was imported before is not added again.

    Args:
        path: The file.
        session: The name, for a file with one conversation. By default each is named by its title, or after the file.

    Returns:
        The names, and what was left out.

    Raises:
        SessionConflict: The given name is taken.
        StoreFull: The user has no more room for transcripts.
    """
    path, left_out = Path(path), Counter[str]()
    chats = _read(path, left_out)
    if session is not None and len(chats) > 1:
        raise InvalidInput(f"{path} has {len(chats):,} conversations, so they cannot be given one name")
    earlier, taken = defaultdict[str, list[SessionSummary]](list), set[str]()
    for found in store.sessions(user=user):
        taken.add(found.name)
        if isinstance(origin := found.metadata.get(_ORIGIN), dict):
            earlier[str(origin.get("id"))].append(found)
    changed, known, untitled = [], 0, name_of(path) if len(chats) == 1 else ""
    # The latest comes last, and so first in a listing.
    for done, chat in enumerate(sorted(chats, key=lambda chat: (chat.dates or (0, 0))[::-1])):
        messages = [message.plain() for message in chat.messages]
        id_ = _digest([chat.format, chat.id or messages])
        if any(_holds(store, found, messages) for found in earlier[id_]):
            known += 1
            continue
        shorter = next((found for found in earlier[id_] if _is_unused_opening(found, messages)), None)
        name = (
            shorter.name
            if shorter
            else session or _free_name(chat.title or untitled or _first_words(chat), taken)
        )
        dates = chat.dates or (time.time(),) * 2
        origin = {"id": id_, "messages": _digest(messages), "count": len(messages), "created_at": dates[0]}
        store.save(
            Geometry(f"chats of {chat.format}", [], label=f"{chat.format} (imported)", checkpointed=True),
            [],
            None,
            session=name,
            user=user,
            messages=messages,
            metadata={_ORIGIN: origin},
            if_revision=shorter.revision if shorter else 0,
            dates=dates,
        )
        earlier[id_] = [
            *(found for found in earlier[id_] if found is not shorter),
            store.session(name, user=user),
        ]
        changed.append(name)
        taken.add(name)
        left_out += chat.left_out
        if progress:
            progress(done + 1, len(chats))
    formats = ", ".join(dict.fromkeys(chat.format for chat in chats))
    return ImportedChats(formats, tuple(changed), known, dict(left_out))


def _read(path: Path, left_out: Counter[str]) -> list[Chat]:
    chats, values, first_fault = [], chat_files.values_in(path), ""
    for number, value in enumerate(values):
        loose = [value, *values] if number == 0 and chat_shapes.is_message(value) else None
        try:
            if (chat := chat_shapes.chat_of(loose or value)) is None:
                left_out["items that are no conversation"] += 1
            elif any(message.role != "system" for message in chat.messages):
                Transcript([message.plain() for message in chat.messages], 0).check_new(0, b"")
                chats.append(chat)
            else:
                left_out["empty conversations"] += 1
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            left_out["conversations that cannot be read"] += 1
            first_fault = first_fault or (
                str(error) if isinstance(error, InvalidInput) else "a field is missing or wrong"
            )
    if not chats and (first_fault or left_out["empty conversations"]):
        raise InvalidInput(f"{path} has no conversation that can be read: {first_fault or 'they are empty'}")
    if not chats:
        raise UnknownFormat(
            f"{path} holds no export of ChatGPT's, Open WebUI's or ours, and no list of OpenAI messages"
        )
    return chats


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


def _origin_of(found: SessionSummary) -> dict[str, Any]:
    origin: dict[str, Any] = found.metadata[_ORIGIN]
    return origin if origin.get("created_at") == found.created_at else {}


def _holds(store: Store, found: SessionSummary, messages: list[Message]) -> bool:
    """An older export of a conversation adds nothing either."""
    if _origin_of(found).get("messages") == _digest(messages):
        return True
    stored = store.session(found.name, user=found.user).messages[: len(messages)]
    return [Said.from_json(message).plain() for message in stored] == messages


def _is_unused_opening(found: SessionSummary, messages: list[Message]) -> bool:
    """If it has gone on here too, the newer export becomes a session of its own."""
    origin = _origin_of(found)
    is_unused = not found.length and found.message_count == origin.get("count")
    return is_unused and origin.get("messages") == _digest(messages[: found.message_count])


def _first_words(chat: Chat) -> str:
    return next((message.text[:40] for message in chat.messages if message.role == "user"), "")


def _free_name(title: str, taken: set[str]) -> str:
    """The server keeps its stored responses under names that begin in the way that is changed here."""
    plain = re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", title).strip()
    stem = re.sub("^resp_api_", "resp api ", plain)[:_TITLE_CHARS].strip() or "Conversation"
    names = (stem if number == 1 else f"{stem} ({number})" for number in itertools.count(1))
    return checks.name(next(name for name in names if name not in taken), "a session's name")
