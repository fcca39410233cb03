"""`Store.remote`, the entry to replication. The code that talks to a remote is loaded only by a store that has one."""

import contextlib
import logging
import os
import threading
from typing import TYPE_CHECKING

from sessionstore.common import checks
from sessionstore.common.paths import expanded
from sessionstore.errors import InvalidInput, RemoteError, StoreError, needing
from sessionstore.store import tokens as token_ids
from sessionstore.store.catalogue import remote_log
from sessionstore.store.files.folder import Folder
from sessionstore.store.geometry import Geometry
from sessionstore.store.results import DEFAULT_USER, RemoteStatus, Removed
from sessionstore.store.tokens import Tokens

if TYPE_CHECKING:
    from sessionstore.remote.sync import Background, Syncer


log = logging.getLogger(__name__)

BOARD_TOKENS_A_SECOND = 20.0
"""The speed of a prefill that is assumed until one has been measured."""
FAREWELL_SECONDS = 10.0


class Remote:
    """The bucket or folder through which a store shares its sessions and state. It is `store.remote`."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._changing = folder, threading.RLock()
        self._syncer: Syncer | None = None
        self._background: Background | None = None
        self._wants_background = False
        self._last_warning = ""
        self._settings = self._stored_settings()

    def connect(self, url: str, key_file: str | os.PathLike[str]) -> bool:
        """Tie the store to a remote. Nothing is exchanged until `sync` or `start`.

        Args:
            url: `s3://BUCKET/PREFIX` or `file:///FOLDER`. Credentials and the endpoint come from `AWS_` variables.
            key_file: The remote's key. If both are new, it is made. Without it, nothing on the remote can be read.

        Returns:
            Whether the key was made.

        Raises:
            RemoteError: The remote cannot be reached or written, or the key is not its own.
            InvalidInput: The URL or the key file is malformed, or the store has another remote.
        """
        with needing("a remote"):
            from sessionstore.remote import connecting

        with self._folder.doing("connect") as folder:
            made_key = connecting.connect(folder, url, expanded(key_file).absolute())
        self.refresh()
        return made_key

    def disconnect(self) -> None:
        """Stop sharing. The store keeps its sessions, and the remote keeps what was sent."""
        with self._changing:
            self._stop(0)
            with self._folder.writing(removes=True) as db:
                remote_log.disconnect(db)
            self._settings = None

    def sync(self) -> RemoteStatus:
        """Receive the other stores' changes, and send all that waits.

        Raises:
            RemoteError: With the cause. What was not sent goes on waiting, and nothing is lost.
        """
        with self._folder.doing("sync"):
            self._current_syncer().sync()
        return self.status() or RemoteStatus("", "")

    def status(self) -> RemoteStatus | None:
        """What waits, and what the remote held at the last sync. It is None without a remote, and sends no request."""
        with self._folder.reading() as db:
            return remote_log.status(db)

    def prune(
        self, *, max_bytes: int | None = None, older_than: float | None = None, unreadable: bool = False
    ) -> Removed:
        """Remove the remote's oldest state, and the objects that a board left behind when it died. Transcripts stay.

        Args:
            max_bytes: How much state may remain.
            older_than: Remove the state to which nothing has been added for so many seconds.
            unreadable: Give up the damaged objects that no board has sent again.

        Raises:
            RemoteError: The remote cannot be reached, or refuses.
        """
        most = None if max_bytes is None else checks.integer(max_bytes, "max_bytes")
        age = None if older_than is None else checks.seconds(older_than, "older_than")
        with self._folder.doing("prune"):
            return self._current_syncer().prune(most, age, unreadable=unreadable)

    def start(self) -> None:
        """Send and receive in the background whenever the store has a remote, until the store is closed.

        It waits two seconds at most for the first news. Closing the store then sends for ten seconds at most.
        """
        self._wants_background = True
        self.refresh()

    def fetch(
        self,
        geometry: Geometry,
        tokens: Tokens,
        *,
        user: str = DEFAULT_USER,
        tokens_a_second: float | None = None,
    ) -> int:
        """Bring down the state of these tokens, unless computing it is quicker. A remote that fails gives nothing.

        Args:
            tokens_a_second: How fast the caller's engine computes a prompt. By default it is taken to be 20.

        Returns:
            How many more of the tokens can now be resumed from the store.
        """
        if self._settings is None:
            return 0
        speed = (
            BOARD_TOKENS_A_SECOND
            if tokens_a_second is None
            else checks.seconds(tokens_a_second, "tokens_a_second")
        )
        ids, user = token_ids.pack(tokens), checks.name(user, "a user's name")
        try:
            with self._folder.doing("fetch into"):
                return self._current_syncer().fetch(geometry, ids, user, max(speed, 1e-6))
        except StoreError as error:
            self._warn(error)
            return 0

    # The rest is for the other parts of this package.

    def refresh(self) -> None:
        """Notice that another process has connected or disconnected the store."""
        settings = self._stored_settings()
        if settings == self._settings and (self._background or not (settings and self._wants_background)):
            return
        with self._changing:
            if settings != self._settings:
                self._stop(0)
                self._settings = settings
            if settings and self._wants_background and not self._background:
                try:
                    with needing("a remote"):
                        from sessionstore.remote.sync import Background

                    self._background = Background(self._folder, self._get_syncer())
                except StoreError as error:
                    self._warn(error)

    def catch_up(self) -> None:
        if background := self._background:
            background.catch_up()

    def note_change(self) -> None:
        if background := self._background:
            background.note_change()

    def close(self) -> None:
        with self._changing:
            self._wants_background = False
            self._stop(FAREWELL_SECONDS)

    def _stored_settings(self) -> remote_log.Settings | None:
        # A damaged store must open for its repair.
        with contextlib.suppress(StoreError), self._folder.reading() as db:
            return remote_log.settings(db)
        return None

    def _current_syncer(self) -> "Syncer":
        self.refresh()
        return self._get_syncer()

    def _get_syncer(self) -> "Syncer":
        with self._changing:
            if self._settings is None:
                raise InvalidInput("this store has no remote; `sessionstore remote connect` gives it one")
            if self._syncer is None:
                with needing("a remote"):
                    from sessionstore.remote.sync import Syncer

                try:
                    self._syncer = Syncer(self._folder, self._settings)
                except (RemoteError, InvalidInput) as error:
                    cause = str(error)
                    self._folder.catalogue.note(lambda db: remote_log.set_error(db, cause))
                    raise
            return self._syncer

    def _stop(self, seconds: float) -> None:
        if self._background:
            self._background.stop(seconds)
        if self._syncer:
            self._syncer.close()
        self._background = self._syncer = None

    def _warn(self, error: StoreError) -> None:
        if str(error) != self._last_warning:
            log.warning("%s", error)
        self._last_warning = str(error)
