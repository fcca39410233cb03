"""Read a named session for a turn on llama-server, and save the turn to it."""

from sessionstore import Geometry, InvalidInput, Session, SessionNotFound, Store
from sessionstore.common.foreign import IMPORTED_ROLE
from sessionstore.engine.chat import require_continuable
from sessionstore.results import Message
from sessionstore.server.turn import Turn


def history(store: Store | None, turn: Turn) -> tuple[Session | None, list[Message]]:
    """The session as it is stored, if it is, and the messages to answer."""
    if store is None or turn.session is None:
        return None, turn.messages or []
    try:
        session = store.session(turn.session.name, user=turn.user)
    except SessionNotFound:
        session = None
    if session:
        require_continuable(session, None)
        messages = turn.session.history(session.messages, session.revision)
    else:
        messages = turn.session.history([], 0)
    if any(message["role"] == IMPORTED_ROLE for message in messages):
        raise InvalidInput(
            f"session {turn.session.name!r} begins with imported ids, which only the bundled engine can go on from"
        )
    return session, [*messages, {"role": "user", "content": turn.session.content}]


def with_ends(messages: list[Message], prompt_length: int, reply: Message, length: int) -> list[Message]:
    """llama-server does not say where messages end, so the ends only keep their order."""
    placed, latest = [reply | {"end": length}], min(prompt_length, length - 1)
    for message in reversed(messages):
        end = max(0, min(message.get("end", latest), latest))
        placed.append(message | {"end": end})
        latest = end - 1
    return placed[::-1]


def record(
    store: Store, geometry: Geometry, turn: Turn, old: Session | None, ids: list[int], messages: list[Message]
) -> None:
    assert turn.session is not None
    thinking = {} if turn.thinking is None else {"thinking": turn.thinking}
    store.save(
        geometry,
        ids,
        None,
        session=turn.session.name,
        user=turn.user,
        messages=messages,
        metadata=(old.metadata if old else {}) | thinking,
        if_revision=old.revision if old else 0,
    )
