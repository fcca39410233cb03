"""Bring a file into the store as a session, a bounded run of tokens at a time."""

import contextlib
import math
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sessionstore import Geometry, SessionConflict, SessionNotFound, Store
from sessionstore.common import checks
from sessionstore.common.units import format_size
from sessionstore.errors import InvalidInput, StoreError, StoreFull
from sessionstore.formats import inspecting
from sessionstore.formats.source import UNNAMED, Source
from sessionstore.runtime import caches
from sessionstore.store import foreign
from sessionstore.store.files import layout
from sessionstore.store.foreign import Binder, Binding
from sessionstore.store.results import DEFAULT_USER, Progress
from sessionstore.store.tokens import ID_BYTES


@dataclass(frozen=True)
class Imported:
    """What `import_session` has stored."""

    session: str
    format: str
    length: int
    cached_tokens: int
    pinned: bool
    """True if no model is known that could compute the state again."""
    error: float | None
    """For a bound import, the worst plane's relative error."""
    warning: str


def import_session(
    store: Store,
    path: str | os.PathLike[str],
    *,
    session: str | None = None,
    user: str = DEFAULT_USER,
    engine: Binder | None = None,
    tolerance: float = foreign.DEFAULT_TOLERANCE,
    progress: Progress | None = None,
) -> Imported:
    """Make a session from a file, whose format is told from its bytes.

    Args:
        path: The file.
        session: The session's name. By default it is named after the file.
        engine: The model to which a foreign file is bound, if their first rows agree.
        tolerance: The relative RMS error within which they must agree.

    Returns:
        The name, the format and the sizes.

    Raises:
        SessionConflict: The name is taken.
        StoreFull: The state cannot fit the limits.
    """
    path = Path(path)
    name = checks.name(name_of(path) if session is None else session, "a session's name")
    if not 0 <= tolerance <= 1:
        raise InvalidInput(f"the tolerance must be from 0 to 1, not {tolerance}")
    with contextlib.suppress(SessionNotFound):
        store.session(name, user=user)
        raise SessionConflict(f"user {user!r} already has a session {name!r}; choose another name")
    with inspecting.open_file(path) as source:
        source.check()
        if source.messages is None and not source.length:
            source.refuse("it holds no complete record")
        binding = _bind(source, engine, tolerance)
        geometry = _geometry(source, binding)
        _require_room(store, geometry, source, user)
        _copy_state(store, geometry, source, binding, user, progress)
    messages, metadata = source.messages, source.metadata
    if binding:
        messages = messages or binding.messages
        metadata = metadata | binding.metadata | ({"adjacent_pairs": True} if binding.adjacent_pairs else {})
    saved = store.save(
        geometry,
        source.tokens,
        None,
        session=name,
        user=user,
        messages=messages,
        metadata=metadata,
        if_revision=0,
    )
    if pinned := foreign.is_unbound(geometry):
        store.pin(name, user=user)
    error, warning = binding.error if binding else None, source.warning
    if engine and not source.length:
        warning = "it holds no state to check, so the session keeps its own model until a chat names another"
    return Imported(
        name, str(source.fields["format"]), len(source.tokens), saved.length, pinned, error, warning
    )


def name_of(path: Path) -> str:
    """`trip.kv` gives `trip`; Colibrì's `trip.coli_kv.2` gives `trip.2`, and a bare `.coli_kv` its folder's name."""
    name = (
        path.stem
        if path.suffix.lower() in (".kv", ".safetensors", ".json")
        else path.name.replace(".coli_kv", "")
    )
    return path.absolute().parent.name + name if name[:1] in ("", ".") else name


def _bind(source: Source, engine: Binder | None, tolerance: float) -> Binding | None:
    if engine is None or not source.length or source.geometry == engine.geometry:
        return None
    if source.geometry.checkpointed or engine.geometry.checkpointed:
        source.refuse("checkpoints cannot be compared with another model's; import it without naming a model")
    _, _, first_rows = next(source.chunks(min(source.length, foreign.CHECKED_TOKENS)))
    try:
        return engine.bind(source.tokens, first_rows, vocabulary=source.vocabulary, tolerance=tolerance)
    except InvalidInput as error:
        source.refuse(str(error))


def _geometry(source: Source, binding: Binding | None) -> Geometry:
    if binding is None and source.geometry.model != UNNAMED:
        return source.geometry
    own = binding.geometry if binding else None
    identity = foreign.identity(caches.digest_of_file(source.path), own)
    return Geometry(
        identity,
        (own or source.geometry).planes,
        label=f"{own.label if own else source.fields['format']} (imported)",
    )


def _require_room(store: Store, geometry: Geometry, source: Source, user: str) -> None:
    """Before anything is evicted for it."""
    if not source.length:
        return
    limits, pinned = store.limits(), store.sessions(pinned=True)
    rows = max(0, source.length - store.match(geometry, source.tokens, user=user, rows_only=True))
    files = math.ceil(rows / layout.segment_tokens(geometry))
    size = rows * (geometry.bytes_per_token + ID_BYTES) + files * layout.overhead(geometry, user)
    resumable = store.match(geometry, source.tokens, user=user)
    size += sum(its_size for position, its_size in source.checkpoint_sizes.items() if position > resumable)
    own_pins = sum(session.cached_bytes for session in pinned if session.user == user)
    whose = f"--user {shlex.quote(user)} " if user in limits.quotas else ""
    for option, limit, needed in (
        ("--max-tokens", limits.max_tokens, source.length),
        ("--max-sessions", limits.max_sessions, len(pinned) + 1),
        ("--max-bytes", limits.max_bytes, size + (store.stats().pinned_bytes if pinned else 0)),
        (f"{whose}--max-user-bytes", limits.quota_of(user), size + own_pins),
        (
            "--max-user-pinned-bytes",
            limits.max_user_pinned_bytes,
            size + own_pins if foreign.is_unbound(geometry) else 0,
        ),
    ):
        if limit is not None and needed > limit:
            raise StoreFull(
                f"{source.path} ({source.length:,} tokens, {format_size(size)}) does not fit the limits beside what "
                f"is pinned; make room with `sessionstore limits {option} {needed}`"
            )


def _copy_state(
    store: Store,
    geometry: Geometry,
    source: Source,
    binding: Binding | None,
    user: str,
    progress: Progress | None,
) -> None:
    """Anonymous until all are in, so that a crash leaves no half session, and a second try goes on from there."""
    had = store.match(geometry, source.tokens, user=user, rows_only=True)
    try:
        for start, stop, state in source.chunks(source.length):
            if binding:
                state = dict(zip((plane.name for plane in geometry.planes), state.values(), strict=True))
                state = {
                    plane.name: state[plane.name].astype(plane.dtype, copy=False) for plane in geometry.planes
                }
                if not all(np.isfinite(rows).all() for rows in state.values()):
                    source.refuse(f"its rows from token {start:,} on hold values that are not finite")
                if binding.adjacent_pairs:
                    foreign.reorder_pairs(state, to_halves=True)
            for end in sorted({stop, *(at for at in source.checkpoint_sizes if start < at <= stop)}):
                taken = {end: source.checkpoint(end)} if end in source.checkpoint_sizes else None
                saved = store.save(
                    geometry, source.tokens[:end], state, start=start, user=user, checkpoints=taken
                )
                if saved.detail:
                    raise StoreFull(f"{source.path} does not fit: {saved.detail}")
            if progress:
                progress(stop, source.length)
    except BaseException:
        with contextlib.suppress(StoreError):
            store.discard(geometry, source.tokens, start=had, user=user)
        raise
