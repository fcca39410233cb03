"""OpenAI's stored responses. Each is a session with its whole conversation, and is erased like any other."""

import contextlib
import logging
import os
from dataclasses import replace
from typing import Any

from sessionstore import Session, SessionNotFound, Store, StoreError
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Message
from sessionstore.server.errors import Refusal

log = logging.getLogger(__name__)

RESPONSE_PREFIX = "resp_api_"
MAX_STORED_RESPONSES = 200
"""Of one user."""

_FIELDS = "response"
_EXPIRED_AT_ONCE = 20  # Every erasure empties the catalogue's log, which costs a few syncs.


def new_id() -> str:
    return RESPONSE_PREFIX + os.urandom(16).hex()


def find(store: Store | None, user: str, response_id: str, param: str) -> Session:
    """Reading a response or going on from it counts as a use."""
    with contextlib.suppress(SessionNotFound):
        if store and response_id.startswith(RESPONSE_PREFIX):
            store.remote.catch_up()  # Another board may have made or deleted it a moment ago.
            session = store.session(response_id, user=user)
            if isinstance(session.metadata.get(_FIELDS), dict) and "cache" in [{}, *session.messages][-1]:
                store.touch(response_id, user=user)
                return session
    raise not_found(store, response_id, param)


def not_found(store: Store | None, response_id: str, param: str) -> Refusal:
    kept = (
        f"only the {MAX_STORED_RESPONSES} that a user has used last are kept"
        if store
        else "this server runs with --no-save"
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "response_not_found"
    return Refusal(404, code, f"there is no response {response_id!r:.80}; {kept}", param)


def fields_of(session: Session) -> dict[str, Any]:
    """Those that were known before its reply was made."""
    return dict(session.metadata[_FIELDS]) | {"id": session.name}


def history_for(fields: dict[str, Any], previous: Session | None) -> History:
    """The conversation before a new response's input. Its instructions replace those of the previous one."""
    history = History(fields["id"])
    opening = (Message.of("system", fields["instructions"]),) if fields["instructions"] else ()
    earlier: tuple[Message, ...] = ()
    if previous:
        earlier = tuple(map(Message.from_json, previous.messages))
        if fields_of(previous).get("instructions") == fields["instructions"]:
            opening = ()
        elif fields_of(previous).get("instructions"):
            earlier = earlier[1:]
        history = replace(history, ids=previous.tokens, metadata=history.metadata | previous.metadata)
    return replace(history, messages=opening + earlier, metadata=history.metadata | {_FIELDS: fields})


def make_room(store: Store, user: str, previous: Session | None) -> None:
    """Erase the user's least recently used responses, so that one more fits the limit. Pinned ones do not count."""
    try:
        found = store.sessions(user=user, prefix=RESPONSE_PREFIX)
        stored = [each for each in found if isinstance(each.metadata.get(_FIELDS), dict) and not each.pinned]
        if len(stored) < MAX_STORED_RESPONSES:
            return
        # A follow-up may have been made on another board, and is then all that tells of that use.
        uses = {each.metadata[_FIELDS].get("previous_response_id"): each.last_use for each in stored[::-1]}
        stored.sort(key=lambda each: -max(each.last_use, uses.get(each.name, 0)))
        for old in stored[MAX_STORED_RESPONSES - _EXPIRED_AT_ONCE :]:
            if not (previous and old.id == previous.id):
                with contextlib.suppress(SessionNotFound):
                    store.expire(old.name, user=user)
    except StoreError as error:  # The turn's own save reports what lasts.
        log.warning("%s", error)
