"""Who may use the server. Every call reads the catalogue, so a change takes effect at once."""

import hashlib
import secrets
import time

from sessionstore.common import checks
from sessionstore.errors import InvalidInput
from sessionstore.store.catalogue import ledger
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.ledger import Holder
from sessionstore.store.files import folder
from sessionstore.store.store import Store


def space_of(gateway: str, end_user: str) -> str:
    """The user under which a gateway's end user is stored."""
    return f"{gateway}/{end_user}"


class Keyring:
    def __init__(self, store: Store) -> None:
        self._store = store  # Its folder is asked for each time, since a repair opens a new one.

    def required(self) -> bool:
        return folder.needs_keys(self._store.path) or bool(self.holders())

    def holders(self) -> list[Holder]:
        with self._store.folder.reading() as db:
            return ledger.key_holders(db)

    def holder_of(self, key: str) -> Holder | None:
        with self._store.folder.reading() as db:
            return next(iter(ledger.key_holders(db, _digest(key))), None)

    def add(self, user: str, *, gateway: bool = False) -> str:
        new = Holder(checks.name(user, "a user's name"), gateway, time.time())
        with self._store.folder.writing() as db:
            for old in ledger.key_holders(db):
                if old.user == user:
                    raise InvalidInput(f"user {user!r} already has a key; `users rotate` replaces it")
                for outer, inner in ((old, new), (new, old)):
                    if outer.speaks_for(inner.user):
                        raise InvalidInput(
                            f"{inner.user!r} would be an end user of gateway {outer.user!r}; choose another name"
                        )
            return self._issue(db, new)

    def rotate(self, user: str) -> str:
        with self._store.folder.writing(removes=True) as db:
            return self._issue(db, Holder(user, _existing(db, user).gateway, time.time()))

    def remove(self, user: str) -> Holder:
        with self._store.folder.writing(removes=True) as db:
            holder = _existing(db, user)
            folder.require_keys(self._store.path)
            ledger.delete_key(db, user)
        return holder

    def open_up(self) -> None:
        """Serve the default user without a key again."""
        with self._store.folder.writing(removes=True) as db:
            if left := ledger.key_holders(db):
                raise InvalidInput(f"user {left[0].user!r} still has a key; remove every user first")
            folder.stop_requiring_keys(self._store.path)

    def _issue(self, db: Db, holder: Holder) -> str:
        folder.require_keys(self._store.path)
        key = "sk-" + secrets.token_urlsafe(32)
        ledger.put_key(db, holder, _digest(key))
        return key


def _existing(db: Db, user: str) -> Holder:
    holder = next((holder for holder in ledger.key_holders(db) if holder.user == user), None)
    if holder is None:
        raise InvalidInput(f"user {user!r} has no key; `users ls` lists those who have")
    return holder


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
