"""The public front of the store. It checks arguments, and leaves each job to the module that is named for it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sessionstore.common import checks
from sessionstore.errors import CatalogueDamaged, InvalidInput, StoreError
from sessionstore.remote.remote import Remote
from sessionstore.store import (
    ahead,
    arguments,
    erasure,
    eviction,
    load,
    prefix,
    recent,
    removal,
    save,
    search,
    sessions,
    words,
)
from sessionstore.store import tokens as token_ids
from sessionstore.store.arguments import Arrays
from sessionstore.store.background import BackgroundSaves
from sessionstore.store.catalogue import database, geometries, ledger, reports
from sessionstore.store.catalogue import sessions as session_rows
from sessionstore.store.catalogue.database import Db
from sessionstore.store.catalogue.segments import SHARED
from sessionstore.store.divergence import Divergence
from sessionstore.store.files import disk
from sessionstore.store.files.folder import Folder, explained, has_lost_catalogue
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Geometry
from sessionstore.store.maintenance import backup, compaction, rebuilding, recovery, verification
from sessionstore.store.removal import Tally
from sessionstore.store.results import (
    DEFAULT_USER,
    UNLIMITED,
    Compacted,
    Found,
    Hit,
    Latest,
    Limit,
    Limits,
    Message,
    Progress,
    Removed,
    Report,
    Saved,
    SegmentInfo,
    Session,
    SessionSummary,
    Stats,
    TurnStart,
    Usage,
)
from sessionstore.store.save import SaveRequest
from sessionstore.store.tokens import Tokens
from sessionstore.store.transcript import Transcript, metadata_text

StrPath = str | os.PathLike[str]


class Store:
    """A folder of attention state. One Store serves many threads, and one folder serves many processes.

    It is a context manager. Open it again after a `fork()`.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        max_bytes: Limit = None,
        max_sessions: Limit = None,
        max_tokens: Limit = None,
        create: bool = True,
    ) -> None:
        """Open the store, bring it up to this version, and finish what a crash left undone.

        The limits live in the folder. `None` leaves one as it is, and `UNLIMITED` clears it.

        Args:
            path: The folder, on a local disk.
            max_bytes: The size of all state.
            max_sessions: How many sessions and anonymous entries may have state.
            max_tokens: How many tokens of each may have state.
            create: Whether a missing store is made.

        Raises:
            CatalogueDamaged: The catalogue is lost or corrupt.
            StoreError: The store is missing, is of a newer format, or cannot be read.
        """
        limits = _limit_values(max_bytes=max_bytes, max_sessions=max_sessions, max_tokens=max_tokens)
        self.path = _absolute(path)
        self._background = BackgroundSaves(self._save)
        with explained("open", self.path), contextlib.ExitStack() as on_failure:
            self.folder = Folder(self.path, create=create)
            """For the other parts of this package, such as the keyring. Programs must not rely on it."""
            on_failure.callback(self.folder.close)
            if not self.folder.catalogue.is_read_only:
                with removal.best_effort():
                    recovery.recover(self.folder)
            if limits:
                self._set_limits(limits)
            self.remote = Remote(self.folder)
            """Connects the store to others."""
            on_failure.pop_all()

    @staticmethod
    def exists(path: StrPath) -> bool:
        """Tell whether there is a store in a folder, even a damaged one.

        Args:
            path: The folder.
        """
        root = _absolute(path)
        with explained("open", root):
            return bool(disk.size(root / database.FILE_NAME)) or has_lost_catalogue(root)

    def close(self) -> None:
        """Finish any saves, and close the store. After `remote.start()` it sends for up to ten seconds."""
        if self.folder.pid == os.getpid():
            self._background.close()
            self.remote.close()
            self.folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # State

    def begin_turn(
        self,
        session: str | None = None,
        *,
        user: str = DEFAULT_USER,
        continues: bool = False,
        quotes: str | None = None,
    ) -> TurnStart:
        """Mark the start of a turn, so that its saves neither undo a delete here nor replace another's turn.

        Args:
            session: The name of the session, which need not exist yet.
            continues: Whether a prompt without a session is a later turn of some conversation.
            quotes: Another session whose words the prompt repeats. Deleting that erases the turn's anonymous state.

        Returns:
            The value for the `turn` of this turn's saves. It holds the session as it is now.

        Raises:
            SessionNotFound: The user has no session of the name in `quotes`.
            StoreFull: A session is named, and its user has no more room for transcripts.
        """
        _user_name(user)
        for name in (session, quotes):
            if name is not None:
                self._background.finish(user, _session_name(name))
        self.remote.catch_up()
        with self.folder.reading() as db:
            return sessions.begin_turn(db, user, session, continues=continues, quotes=quotes)

    def save(
        self,
        geometry: Geometry,
        tokens: Tokens,
        state: Arrays | None,
        *,
        session: str | None = None,
        user: str = DEFAULT_USER,
        messages: Sequence[Message] | None = None,
        metadata: dict[str, Any] | None = None,
        start: int = 0,
        stop: int | None = None,
        if_revision: int | None = None,
        shared: bool = False,
        turn: TurnStart | None = None,
        checkpoints: Mapping[int, Arrays] | None = None,
        beside: Geometry | None = None,
        dates: tuple[float, float] | None = None,
    ) -> Saved:
        """Store the rows that are missing, and move a session to these tokens. All of it is on the disk on return.

        Args:
            state: For each plane a row for each token, as an array, a tensor in host memory, or a list of such blocks
                that follow one another. `None` records the session alone.
            session: The name of the session. Without one, the state is anonymous.
            messages: The session's messages, as JSON objects with a `role`. `None` leaves them as they are. A
                message's `end` is the position where it ends. The first one after the system prompt may give the
                `start` of its own words, which tells a delete what belongs to the template.
            metadata: A JSON object that is kept with the session. `None` leaves it as it is.
            start: The position of row 0 of the arrays. If the rows before it are not stored, no state is written.
            stop: The position up to which rows are taken. By default it is the number of tokens.
            if_revision: The revision that the session must have. 0 means that it must not exist.
            shared: Whether the rows serve every user. Where rows are stored already, the first writer's stand.
            turn: What `begin_turn` returned. If someone else has moved the session since then, and there is no
                `if_revision`, the save makes a branch with a name of its own.
            checkpoints: For a checkpointed geometry, the arrays that hold the state after so many tokens, by
                position. Each may be a tensor or a list too.
            beside: For a draft model's state, the main model's geometry, whose state of this turn is saved already.
                It never evicts that, counts as no session, and goes when the turn's session is deleted.
            dates: For a conversation from elsewhere, its `created_at` and `used_at`, in seconds since 1970.

        Returns:
            How far the tokens can now be resumed, and why not further if a limit was met.

        Raises:
            SessionConflict: The session has another revision, or since `turn` began it was deleted here or its user
                was erased.
            StoreFull: The disk has no room, even after evicting.
        """
        request = _save_request(
            geometry,
            tokens,
            state,
            session=session,
            user=user,
            messages=messages,
            metadata=metadata,
            start=start,
            stop=stop,
            if_revision=if_revision,
            shared=shared,
            turn=turn,
            checkpoints=checkpoints,
            beside=beside,
            dates=dates,
        )
        self._background.finish(user)
        return self._save(request)

    def save_in_background(
        self, geometry: Geometry, tokens: Tokens, state: Arrays | None, **options: Any
    ) -> Future[Saved]:
        """Check the arguments as `save` does, and return before anything is written.

        Nothing of the state is copied. So the rows before `stop`, and the checkpoints, must stay as they are until the
        future is done. All else may change at once: later rows, the tokens, the messages and the lists of blocks.

        Such saves are made in order. A call that reads or changes a session, saves, deletes or closes comes after
        the earlier ones that concern it. A load or a listing sees only what is on the disk.

        Args:
            state: As for `save`.
            options: Those of `save`.

        Returns:
            A future that has what `save` returns once all is on the disk, or else what it raises.
        """
        request = _save_request(geometry, tokens, state, **options)
        if request.transcript is not None:
            request.transcript.detach()
        with self.folder.doing("save to"):
            return self._background.add(request)

    def _save(self, request: SaveRequest) -> Saved:
        with self.folder.doing("save to") as folder:
            saved = save.save(folder, request)
        self.remote.note_change()
        return saved

    def match(
        self, geometry: Geometry, tokens: Tokens, *, user: str = DEFAULT_USER, rows_only: bool = False
    ) -> int:
        """Count the leading tokens that can be resumed. It reads no payload, and does not count as use.

        Args:
            rows_only: Count the tokens that have rows, whether or not those end in a checkpoint.
        """
        ids = _request(geometry, tokens, user)
        with self.folder.reading() as db:
            path = prefix.walk(db, geometries.find(db, geometry), user, ids)
            return path.sound().length if rows_only else prefix.resumable(db, path, user, ids)

    def divergence(
        self, geometry: Geometry, tokens: Tokens, position: int, *, user: str = DEFAULT_USER
    ) -> Divergence | None:
        """Find the latest stored prompt that begins as these tokens do, and then goes another way.

        Args:
            position: Where the two part.

        Returns:
            None if there is no such prompt. Do not show a user the ids of one that `is_shared`.
        """
        ids = _request(geometry, tokens, user)
        position = checks.integer(position, "position", high=token_ids.count(ids))
        with self.folder.reading() as db:
            return prefix.divergence_of(db, geometry, ids, position, user)

    def divergences(self, *, user: str | None = None, limit: int = 100) -> list[Divergence]:
        """List the latest prompts that left a stored one. Those whose state was evicted are not known.

        Args:
            limit: The most to return.
        """
        with self.folder.reading() as db:
            return prefix.latest_divergences(db, _optional_user(user), checks.integer(limit, "limit"))

    def geometries(self) -> list[Geometry]:
        """List the geometries that have state, for an engine that learns its planes only by running the model."""
        with self.folder.reading() as db:
            return geometries.with_state(db)

    def load(
        self,
        geometry: Geometry,
        tokens: Tokens,
        *,
        user: str = DEFAULT_USER,
        into: Arrays | None = None,
        start: int = 0,
        fetch: bool = True,
        is_use: bool = True,
        checkpoint_into: Arrays | None = None,
    ) -> Hit:
        """Read the longest stored prefix of these tokens, and verify it.

        For a checkpointed geometry, the prefix ends at its deepest sound checkpoint. Damage is no error, and gives
        a shorter prefix.

        Args:
            into: Arrays, tensors or lists of blocks to fill, which must not overlap. No more is read than they hold.
                By default, new arrays are made.
            start: The position of row 0 of the arrays. Earlier rows are not read.
            fetch: Whether to bring down first what the remote has, if the store has one.
            is_use: False for a load that nobody has asked for yet, which changes neither the counters nor the order of
                eviction.
            checkpoint_into: The same for the checkpoint, whose names, types and shapes they must have. They may hold
                anything after a hit of length 0.

        Returns:
            The length of the prefix, its state, and why it is no longer. Rows past that length are unspecified.
        """
        ids = _request(geometry, tokens, user)
        start = checks.integer(start, "start", high=token_ids.count(ids))
        planes = {} if into is None else arguments.planes(geometry, into, "into")
        taken = (
            {}
            if checkpoint_into is None
            else arguments.checkpoint(geometry, checkpoint_into, "checkpoint_into")
        )
        arguments.require_fillable(planes, taken)
        rows = None if into is None else PlaneRows(geometry, planes.values(), start)
        if fetch:
            self.remote.fetch(geometry, tokens, user=user)
        with self.folder.doing("load from") as folder:
            hit = load.load(folder, geometry, ids, user, start, rows, is_use=is_use, checkpoint_into=taken)
        own: dict[str, Any] = {} if into is None else {"state": {name: into[name] for name in planes}}
        if checkpoint_into and hit.length:
            own["checkpoint"] = dict(checkpoint_into)
        return dataclasses.replace(hit, **own)

    def discard(
        self, geometry: Geometry, tokens: Tokens, *, start: int = 0, user: str = DEFAULT_USER
    ) -> Removed:
        """Drop state that an engine has found bad, and all that is built on it. Shared rows go too.

        Args:
            start: The position of the first bad row.

        Returns:
            What was removed.
        """
        ids, start = _request(geometry, tokens, user), checks.integer(start, "start")
        self._background.finish()  # Another user's may be shared.
        return self._remove(
            user,
            lambda db, tally: erasure.discard(db, geometries.find(db, geometry), user, ids, start, tally),
        )

    # Sessions

    def session(self, name: str, *, user: str = DEFAULT_USER) -> Session:
        """Read a session, with its ids and messages.

        Raises:
            SessionNotFound: The user has no session of that name.
        """
        self._background.finish(user, name)
        with self.folder.reading() as db:
            return sessions.read(db, _session(db, name, user))

    def name_of(self, id: int, *, user: str = DEFAULT_USER) -> str:
        """Find a session's name.

        Args:
            id: The session's `id`, which stays the same when it is renamed.

        Raises:
            SessionNotFound: The user has no session with that id.
        """
        with self.folder.reading() as db:
            return session_rows.require_by_id(db, _user_name(user), checks.integer(id, "id")).name

    def sessions(
        self,
        *,
        user: str | None = None,
        prefix: str = "",
        without_prefix: str = "",
        model: str | None = None,
        pinned: bool = False,
        order: str = "used",
        reverse: bool = False,
        limit: int | None = None,
        after: tuple[int, int] | None = None,
    ) -> list[SessionSummary]:
        """List sessions, without their ids and messages.

        Args:
            prefix: Only those whose name begins with this.
            without_prefix: Only those whose name does not begin with this.
            model: Only those whose model's label holds this text.
            pinned: Only the pinned ones.
            order: "used" for the latest first, "name", "user", or "tokens" for the longest first.
            reverse: Whether to turn the order round.
            limit: The most to return.
            after: For the next page in the order "used": the `last_use` and the `id` of the last session so far.
        """
        if order not in session_rows.ORDERS or (after is not None and (order != "used" or len(after) != 2)):
            raise InvalidInput(
                f"order must be one of {', '.join(session_rows.ORDERS)}, and after is a pair for the first"
            )
        with self.folder.doing("read") as folder:
            with folder.catalogue.read() as db:
                ids = session_rows.listed(
                    db,
                    user=_optional_user(user),
                    prefix=prefix and _session_name(prefix),
                    without_prefix=without_prefix and _session_name(without_prefix),
                    geometries=geometries.labelled(db, model) if model else None,
                    pinned=pinned,
                    order=order,
                    reverse=reverse,
                    limit=_optional(limit, "limit"),
                    after=after and (checks.integer(after[0], "after"), checks.integer(after[1], "after")),
                )
            return sessions.summaries(folder.catalogue, ids)

    def search(self, query: str, *, user: str = DEFAULT_USER, limit: int = 50) -> list[Found]:
        """Find a user's sessions by the words of their names and messages.

        Case and accents do not matter, and a word of three letters or more also finds those that begin with it.

        Args:
            query: Plain text of up to 256 characters. A session must hold all of its words.
            limit: The most to return.

        Returns:
            The latest first, each with an excerpt.
        """
        if not isinstance(query, str) or len(query) > words.MAX_QUERY_CHARS:
            raise InvalidInput(f"a query must be text of at most {words.MAX_QUERY_CHARS} characters")
        user, limit = _user_name(user), checks.integer(limit, "limit")
        with self.folder.doing("read") as folder:
            return search.search(folder, user, query, limit)

    def truncate(self, name: str, length: int, *, user: str = DEFAULT_USER) -> Session:
        """Cut a session back.

        Args:
            length: How many tokens to keep. The messages that end within them stay.

        Returns:
            The session as it is now.

        Raises:
            SessionNotFound: The user has no session of that name.
        """
        self._background.finish(user, name)
        with self.folder.writing(removes=True) as db:
            sessions.truncate(db, _session(db, name, user), checks.integer(length, "length"))
            truncated = sessions.read(db, _session(db, name, user))
        self._keep_limits(user)
        return truncated

    def fork(
        self,
        name: str,
        new_name: str,
        *,
        length: int | None = None,
        user: str = DEFAULT_USER,
        if_revision: int | None = None,
    ) -> Session:
        """Start a session from another. No state is copied.

        Args:
            new_name: The name of the new session.
            length: How many tokens it takes over. By default it takes all.
            if_revision: The revision that the session must have.

        Returns:
            The new session.

        Raises:
            SessionNotFound: The user has no session of that name.
            SessionConflict: The new name is taken, or the session has another revision.
            StoreFull: The user has no more room for transcripts.
        """
        self._background.finish(user)
        with self.folder.writing() as db:
            source = _session(db, name, user)
            session_rows.require_revision(source, name, _optional(if_revision, "if_revision"))
            sessions.fork(db, source, _session_name(new_name), length)
            forked = sessions.read(db, _session(db, new_name, user))
        self._keep_limits(user)
        return forked

    def rename(self, name: str, new_name: str, *, user: str = DEFAULT_USER) -> None:
        """Give a session another name.

        Args:
            new_name: The name that it gets.

        Raises:
            SessionNotFound: The user has no session of that name.
            SessionConflict: The new name is taken.
        """
        self._background.finish(user)
        with self.folder.writing() as db:
            row = _session(db, name, user)
            if _session_name(new_name) != name:
                session_rows.require_free(db, user, new_name)
                session_rows.rename(db, row, new_name, user=user)

    def hand_over(self, name: str, new_user: str, *, user: str = DEFAULT_USER) -> None:
        """Give a session to another user, with its state.

        Args:
            new_user: Who gets it.

        Raises:
            SessionNotFound: The user has no session of that name.
            SessionConflict: The other user has a session of that name.
        """
        self._background.finish()
        user, new_user = _user_name(user), _user_name(new_user)
        with self.folder.doing("change") as folder:
            sessions.hand_over(folder, user, _session_name(name), new_user)

    def pin(self, name: str, *, user: str = DEFAULT_USER) -> None:
        """Exempt a session's state from eviction. It still counts towards the limits.

        Raises:
            SessionNotFound: The user has no session of that name.
            StoreFull: The user's pins would pass `max_user_pinned_bytes`.
        """
        self._background.finish(user, name)
        with self.folder.writing() as db:
            sessions.pin(db, _session(db, name, user))
        self._keep_limits(user)

    def unpin(self, name: str, *, user: str = DEFAULT_USER) -> None:
        """Let a session's state be evicted again.

        Raises:
            SessionNotFound: The user has no session of that name.
        """
        self._background.finish(user, name)
        with self.folder.writing(removes=True) as db:
            session_rows.set_pinned(db, _session(db, name, user).id, False)
        self.prune()

    def touch(self, name: str, *, user: str = DEFAULT_USER) -> None:
        """Count a use of a session, for its place in listings and against its expiry.

        Raises:
            SessionNotFound: The user has no session of that name.
        """
        self._background.finish(user, name)
        with self.folder.doing("change") as folder:
            folder.catalogue.note(
                lambda db: session_rows.touch(db, _session(db, name, user).id, ledger.tick(db))
            )

    def delete(self, name: str, *, user: str = DEFAULT_USER, if_revision: int | None = None) -> Removed:
        """Erase a session's ids, messages and state. Rows that are shared, or that another session holds, stay.

        If another board has added turns that this store has not received, the session comes back with them.

        Args:
            if_revision: The revision that the session must have.

        Returns:
            What was removed.

        Raises:
            SessionNotFound: The user has no session of that name.
            SessionConflict: The session has another revision.
        """
        user, name = _user_name(user), _session_name(name)
        revision = _optional(if_revision, "if_revision")
        return self._remove(user, lambda db, tally: erasure.erase_session(db, user, name, tally, revision))

    def expire(self, name: str, *, user: str = DEFAULT_USER) -> Removed:
        """Erase a session for lack of use. A board that pins it, or has used it more lately, brings it back.

        Returns:
            What was removed.

        Raises:
            SessionNotFound: The user has no session of that name.
        """
        return self._remove(
            user, lambda db, tally: erasure.expire_session(db, _session(db, name, user), tally)
        )

    def delete_user(self, user: str, *, anonymous_only: bool = False, end_users: bool = False) -> Removed:
        """Erase all of a user's sessions and state. On a remote, that covers what other boards hold of theirs.

        Args:
            anonymous_only: Erase only the state that belongs to no session.
            end_users: The user is a gateway, and everyone whose name begins with `USER/` is erased too.

        Returns:
            What was removed.
        """
        self._background.finish()
        _user_name(user)
        with self.folder.doing("change", removes=True) as folder:
            earlier = Tally() if anonymous_only else erasure.erase_most_sessions(folder, user)
        return self._remove(
            user,
            lambda db, tally: erasure.erase_user(
                db, user, tally, anonymous_only=anonymous_only, end_users=end_users
            ),
            earlier,
        )

    def recent_tokens(
        self, geometry: Geometry, *, user: str = DEFAULT_USER, limit: int = recent.DEFAULT_TOKENS
    ) -> list[NDArray[np.int32]]:
        """Read the ids of a user's latest conversations with a model, for an engine that drafts from them.

        They come from sessions and from anonymous state, under any geometry with the same label. Shared state is left
        out. Drop them when `erasures` changes.

        Args:
            limit: The most ids in all.

        Returns:
            Runs of ids, which may overlap. Those of state come first, and the latest first.
        """
        user, limit = _user_name(user), checks.integer(limit, "limit")
        with self.folder.reading() as db:
            return [np.frombuffer(ids, "<i4") for ids in recent.recent_ids(db, geometry.label, user, limit)]

    def latest(self, geometry: Geometry | None = None, *, limit: int = 16) -> list[Latest]:
        """List the conversations that all users have used last, the latest first, so that they can be loaded ahead.

        Args:
            geometry: Only those of this one. It looks among the store's latest thousand.
            limit: The most conversations.
        """
        with self.folder.reading() as db:
            return ahead.latest(db, geometry, checks.integer(limit, "limit"))

    def read_ahead(self, geometry: Geometry, tokens: Tokens, *, user: str = DEFAULT_USER) -> Iterator[int]:
        """Bring the files that `load` would read into the system's page cache.

        Returns:
            An iterator that reads up to 1 MiB at each step, and gives the number of bytes. Stop at any time.
        """
        ids = _request(geometry, tokens, user)
        with self.folder.doing("read ahead in") as folder:
            yield from ahead.read_files(folder, geometry, ids, user)

    def erasures(self) -> int:
        """Count the deletes of all processes. An engine that holds state in memory watches this number."""
        with self.folder.reading() as db:
            return ledger.totals(db).erasures_begun

    # Retention

    def limits(
        self,
        *,
        max_bytes: Limit = None,
        max_sessions: Limit = None,
        max_tokens: Limit = None,
        max_user_bytes: Limit = None,
        max_user_pinned_bytes: Limit = None,
        max_user_transcript_bytes: Limit = None,
        max_daily_write_bytes: Limit = None,
    ) -> Limits:
        """Change some limits, and evict until they hold. `None` leaves one as it is, and `UNLIMITED` clears it.

        Args:
            max_bytes: The size of all state.
            max_sessions: How many sessions and anonymous entries may have state.
            max_tokens: How many tokens of each may have state.
            max_user_bytes: The size of each user's own state.
            max_user_pinned_bytes: The size of the state that each user's pins hold.
            max_user_transcript_bytes: The size of each user's ids, messages and metadata.
            max_daily_write_bytes: How much state is written in a day.

        Returns:
            All of the limits.
        """
        values = _limit_values(
            max_bytes=max_bytes,
            max_sessions=max_sessions,
            max_tokens=max_tokens,
            max_user_bytes=max_user_bytes,
            max_user_pinned_bytes=max_user_pinned_bytes,
            max_user_transcript_bytes=max_user_transcript_bytes,
            max_daily_write_bytes=max_daily_write_bytes,
        )
        return self._set_limits(values)

    def quota(self, user: str, max_bytes: Limit) -> Limits:
        """Give one user a limit in place of `max_user_bytes`.

        Args:
            max_bytes: The size of their own state. `UNLIMITED` takes the quota away again.

        Returns:
            All of the limits.
        """
        _user_name(user)
        if values := _limit_values(max_bytes=max_bytes):
            with self.folder.writing(removes=True) as db:
                ledger.set_quota(db, user, values["max_bytes"])
            self._keep_limits(user)
        return self.limits()

    def prune(
        self,
        *,
        max_bytes: int | None = None,
        keep: int | None = None,
        older_than: float | None = None,
        user: str | None = None,
        dry_run: bool = False,
    ) -> Removed:
        """Evict state down to these bounds, once, and down to the store's limits. Transcripts stay.

        Args:
            max_bytes: How much state may remain.
            keep: How many sessions may keep their state.
            older_than: Evict the state that has not been used for so many seconds.
            dry_run: Only tell what would go.

        Returns:
            What was removed.
        """
        since = None if older_than is None else time.time() - checks.seconds(older_than, "older_than")
        bounds = eviction.Bounds(
            _optional_user(user),
            _optional(max_bytes, "max_bytes"),
            _optional(keep, "keep"),
            since,
            cause="prune",
        )
        self._background.finish()
        with self.folder.doing("prune", removes=not dry_run) as folder:
            if dry_run:
                return eviction.rehearse(folder, bounds)
            # The disk was full when it was opened, so this was left undone.
            if folder.catalogue.is_read_only:
                recovery.recover(folder)
            return eviction.prune(folder, bounds)

    # Looking after it

    def stats(self) -> Stats:
        """Report the store's sizes, limits, hits and evictions."""
        with self.folder.reading() as db:
            return reports.stats(db)

    def usage(self) -> tuple[Usage, ...]:
        """Report the size of the state by user and model. It is quicker than `stats` where there are many sessions."""
        with self.folder.reading() as db:
            return reports.usage(db)

    def segments(self, *, session: str | None = None, user: str | None = None) -> list[SegmentInfo]:
        """List the tree with parents first: all of it, what one user can see, or the path of one session.

        Args:
            session: The name of that session.

        Raises:
            SessionNotFound: The user has no session of that name.
        """
        if session is not None:
            self._background.finish(user or DEFAULT_USER, session)
        with self.folder.reading() as db:
            if session is None:
                return reports.segment_infos(db, user=_optional_user(user))
            return sessions.segments_of(db, _session(db, session, user or DEFAULT_USER))

    def compact(self, *, older_than: float = 86400, progress: Progress | None = None) -> Compacted:
        """Merge runs of small segments, and compress the ones that are not in use.

        Args:
            older_than: Compress those that have not been used for so many seconds.

        Returns:
            What was done, and the sizes before and after.
        """
        age = checks.seconds(older_than, "older_than")
        with self.folder.doing("compact") as folder:
            return compaction.compact(folder, age, progress)

    def verify(self, *, repair: bool = False, progress: Progress | None = None) -> Report:
        """Read every payload, and compare the catalogue with the files both ways.

        Args:
            repair: Whether to drop what is damaged and adopt sound files. A corrupt catalogue is then rebuilt, for
                which no other Store may have the folder open.

        Returns:
            The problems, and whether the store is sound now.
        """
        try:
            with self.folder.doing("verify") as folder:
                return verification.verify(folder, repair=repair, progress=progress)
        except CatalogueDamaged as error:
            if not repair:
                return verification.unreadable(error)
        self.close()
        try:
            return self.rebuild(self.path, progress=progress)
        finally:
            with explained("open", self.path):
                self.folder = Folder(self.path, create=False)
                self.remote, self._background = Remote(self.folder), BackgroundSaves(self._save)

    @classmethod
    def rebuild(
        cls, path: StrPath, *, backup: StrPath | None = None, progress: Progress | None = None
    ) -> Report:
        """Make a new catalogue from what can be read of the old one and of the payloads.

        Args:
            path: The store's folder.
            backup: A file that `backup` wrote, whose sessions are added. If the store has or had a remote, those
                that were deleted since stay deleted.

        Returns:
            What was salvaged, and what was lost.

        Raises:
            StoreError: There is no store, or another process has it open.
        """
        root = _absolute(path)
        with explained("rebuild", root):
            if backup is not None:
                disk.make_folders(root)
            elif not cls.exists(root):
                raise StoreError(f"there is no store at {root}")
            outcome = rebuilding.replace_catalogue(root, None if backup is None else _absolute(backup))
        with cls(root, create=False) as store, store.folder.doing("rebuild") as folder:
            report = verification.verify(folder, repair=True, progress=progress)
        problems = (*outcome, *(problem for problem in report.problems if problem.kind != "orphan"))
        return dataclasses.replace(report, problems=problems, repaired=True)

    def backup(self, path: StrPath, *, overwrite: bool = False) -> int:
        """Write the sessions and settings, without state, to one file.

        Args:
            path: The file, which must lie outside the store.
            overwrite: Whether to replace a file that exists.

        Returns:
            The number of sessions.
        """
        self._background.finish()
        with self.folder.doing(f"write {_absolute(path)} from") as folder:
            return backup.write(folder, _absolute(path), overwrite=overwrite)

    def _remove(
        self, user: str, remove: Callable[[Db, Tally], None], earlier: Tally | None = None
    ) -> Removed:
        self._background.finish(user)
        with self.folder.doing("change", removes=True) as folder:
            tally = erasure.commit(folder, remove) + (earlier or Tally())
        with self.folder.doing("finish erasing from") as folder:
            detail = removal.finish(folder)
            with removal.best_effort():  # A pin that has gone may have held shared rows over a limit.
                eviction.keep_limits(folder, [user])
        self.remote.note_change()
        return tally.result(detail)

    def _set_limits(self, values: dict[str, int | None]) -> Limits:
        with self.folder.reading() as db:
            limits = ledger.limits(db)
        if any(getattr(limits, name) != value for name, value in values.items()):
            with self.folder.writing(removes=True) as db:
                ledger.set_limits(db, values)
                limits = ledger.limits(db)
            self.prune()
        return limits

    def _keep_limits(self, user: str) -> None:
        with self.folder.doing("change") as folder:
            eviction.keep_limits(folder, [user])


def _absolute(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise InvalidInput(f"the store needs the path of a folder, not {path!r:.60}")
    return Path(os.path.abspath(os.path.expanduser(path)))


def _request(geometry: Geometry, tokens: Tokens, user: str) -> bytes:
    if not isinstance(geometry, Geometry):
        raise InvalidInput(f"the first argument must be a Geometry, not {type(geometry).__name__}")
    _user_name(user)
    return token_ids.pack(tokens)


def _save_request(
    geometry: Geometry,
    tokens: Tokens,
    state: Arrays | None,
    *,
    session: str | None = None,
    user: str = DEFAULT_USER,
    messages: Sequence[Message] | None = None,
    metadata: dict[str, Any] | None = None,
    start: int = 0,
    stop: int | None = None,
    if_revision: int | None = None,
    shared: bool = False,
    turn: TurnStart | None = None,
    checkpoints: Mapping[int, Arrays] | None = None,
    beside: Geometry | None = None,
    dates: tuple[float, float] | None = None,
) -> SaveRequest:
    ids = _request(geometry, tokens, user)
    length = token_ids.count(ids)
    stop = length if stop is None else checks.integer(stop, "stop", high=length)
    start = checks.integer(start, "start", high=stop)
    taken = {} if checkpoints is None else arguments.checkpoints(geometry, checkpoints, stop)
    if state is None and taken and not geometry.planes:
        state = {}
    planes = {} if state is None else arguments.planes(geometry, state, "state")
    arguments.require_own_blocks(planes, *taken.values())
    rows = None if state is None else PlaneRows(geometry, planes.values(), start)
    if rows and rows.stop < stop:
        raise InvalidInput(f"state has {rows.stop - start:,} rows, but these tokens need {stop - start:,}")
    if session is None and (messages, metadata, if_revision, dates) != (None,) * 4:
        raise InvalidInput(
            "messages, metadata, dates and if_revision belong to a session; name one with session="
        )
    if beside is not None and (not isinstance(beside, Geometry) or session is not None or shared):
        raise InvalidInput("beside takes a Geometry, and goes with neither session nor shared")
    return SaveRequest(
        geometry,
        ids,
        rows,
        stop,
        user,
        owner=SHARED if shared else user,
        session=None if session is None else _session_name(session),
        transcript=None if messages is None else Transcript(messages, length),
        metadata=None if metadata is None else metadata_text(metadata),
        if_revision=_optional(if_revision, "if_revision"),
        turn=turn,
        checkpoints=taken,
        beside=beside,
        dates=None if dates is None else _dates(dates),
    )


def _dates(dates: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(dates, tuple | list) or len(dates) != 2:
        raise InvalidInput("dates must be a pair of times")
    began, used = (min(checks.seconds(date, "each of dates"), time.time()) for date in dates)
    return began, used


def _user_name(user: str) -> str:
    return checks.name(user, "a user's name")


def _session_name(name: str) -> str:
    return checks.name(name, "a session's name")


def _session(db: Db, name: str, user: str) -> session_rows.Row:
    return session_rows.require(db, _user_name(user), _session_name(name))


def _optional_user(user: str | None) -> str | None:
    return None if user is None else _user_name(user)


def _optional(value: int | None, what: str) -> int | None:
    return None if value is None else checks.integer(value, what)


def _limit_values(**given: Limit) -> dict[str, int | None]:
    return {
        name: None if value is UNLIMITED else checks.integer(value, name)
        for name, value in given.items()
        if value is not None
    }
