"""Decide who is asking. The key decides; nothing in a request's body can."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from sessionstore import InvalidInput, Store, StoreError
from sessionstore.common import checks
from sessionstore.server.errors import Refusal
from sessionstore.store.keyring import Keyring, space_of
from sessionstore.store.results import DEFAULT_USER

END_USER_HEADERS = ("X-Sessionstore-User", "X-OpenWebUI-User-Id")


class Gate:
    def __init__(self, store: Store | None, *, is_public: bool, origins: Sequence[str] = ()) -> None:
        """The pages of `origins` may call the API from a browser."""
        self.origins = origins
        self._keyring = Keyring(store) if store else None
        if is_public and not (self._keyring and self._keyring.required()):
            raise StoreError(
                "without keys the server binds only to loopback; make one with `sessionstore users add NAME`"
            )
        self._is_public = is_public

    def needs_key(self) -> bool:
        return self._is_public or bool(self._keyring and self._keyring.required())

    def check_origin(self, headers: Headers) -> None:
        """With no key to ask for, make sure that the request is not some web page's, or a proxy's."""
        host, origin = headers.get("host", ""), headers.get("origin")
        is_own = origin in (None, f"http://{host}", *self.origins) and "x-forwarded-for" not in headers
        if not (is_own and _is_loopback_name(host)) and not self.needs_key():
            raise Refusal(
                403,
                "foreign_origin",
                "without keys, only this machine and the server's own page may ask; see `sessionstore users add`",
            )

    def recheck(self, headers: Headers) -> Callable[[], bool]:
        """Tells whether a request that is let in now may go on later. One that needs no key always may."""
        needed_key = self.needs_key()

        def still_admitted() -> bool:
            try:
                if needed_key:
                    self.user(headers)
            except StoreError as error:  # A failing catalogue says nothing about the key.
                return not isinstance(error, Refusal)
            return True

        return still_admitted

    def user(self, headers: Headers, *, end_user_needed: bool = True) -> str:
        if not self.needs_key():
            return DEFAULT_USER
        scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
        keys = {
            bearer.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", "").strip(),
        } - {""}
        # A client may send a placeholder in one header and the key in the other.
        holders = {self._keyring.holder_of(key) for key in keys if self._keyring} - {None}
        if len(holders) != 1 or (holder := holders.pop()) is None:
            cause = "a key is needed, as `Authorization: Bearer KEY` or in `x-api-key`"
            if keys or bearer:
                cause = "the request has the keys of two users" if holders else "this key is not valid"
            raise Refusal(401, "invalid_api_key", cause)
        if not holder.gateway or not end_user_needed:
            return holder.user
        # A front end that forgot the header would put a whole household into one space.
        named = {value.strip() for header in END_USER_HEADERS for value in headers.getlist(header)}
        if len(named) != 1 or "" in named:
            raise Refusal(
                400,
                "end_user_needed",
                f"a gateway's key needs one end user, in {' or '.join(END_USER_HEADERS)}",
            )
        end_user = named.pop().encode("latin-1").decode(errors="surrogateescape")
        return checks.name(space_of(holder.user, end_user), "the end user's name")


def checked_origin(text: str) -> str:
    """In the form in which a browser sends it."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
        raise InvalidInput(
            f"{text!r:.80} is no origin; give a scheme and a host, such as https://chat.example.org"
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _is_loopback_name(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
