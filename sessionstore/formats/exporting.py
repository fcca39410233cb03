"""Write a session to a file, which appears whole or not at all."""

import enum
import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sessionstore import Session, Store
from sessionstore.conversation.messages import Document, Media, Message, Part, Thinking, ToolCall, ToolResult
from sessionstore.errors import InvalidInput, StoreError
from sessionstore.formats import colibri, kestrel, own
from sessionstore.formats.source import Chunks, chunk_tokens, write_at
from sessionstore.store import foreign, load, tokens
from sessionstore.store.files import atomic
from sessionstore.store.files.rows import PlaneRows
from sessionstore.store.geometry import Shapes, State, shapes_of
from sessionstore.store.results import DEFAULT_USER, Progress


class Format(enum.StrEnum):
    """The formats of an export."""

    KESTREL = "kestrel"
    COLIBRI = "colibri"
    SAFETENSORS = "safetensors"
    JSON = "json"
    KESTREL_2 = "kestrel2"
    MARKDOWN = "markdown"


# The first suffix of a format is the one that a new file gets.
_FORMATS_BY_SUFFIX = {
    ".kv": Format.KESTREL,
    ".coli_kv": Format.COLIBRI,
    ".safetensors": Format.SAFETENSORS,
    ".json": Format.JSON,
    ".md": Format.MARKDOWN,
    ".markdown": Format.MARKDOWN,
    ".txt": Format.MARKDOWN,
}
_KESTREL_VERSIONS = {Format.KESTREL: 1, Format.KESTREL_2: 2}
WITHOUT_STATE = (Format.JSON, Format.MARKDOWN)


@dataclass(frozen=True)
class Exported:
    """What `export_session` has written."""

    path: str
    format: Format
    length: int
    """The session's tokens."""
    cached_tokens: int
    """Those whose state is in the file."""
    size: int


def export_session(
    store: Store,
    session: str,
    path: str | os.PathLike[str],
    *,
    format: Format | str | None = None,
    user: str = DEFAULT_USER,
    overwrite: bool = False,
    block: int | None = None,
    vocabulary: int | None = None,
    progress: Progress | None = None,
) -> Exported:
    """Write a session to a file, which appears whole or not at all.

    Args:
        session: The session's name.
        path: The file, or a folder that gets a file named for the session.
        format: By default it is what the name's suffix says, or else safetensors.
        overwrite: Whether to replace a file that exists.
        block: Kestrel's block size. By default it is the one that the session came with.
        vocabulary: The size of the vocabulary for Colibrì, with the same default.

    Returns:
        The path, the format and the sizes.

    Raises:
        SessionNotFound: The user has no session of that name.
    """
    found, target = store.session(session, user=user), Path(path)
    kind, notes = _format(format, target), found.metadata
    if block is not None and kind not in _KESTREL_VERSIONS:
        raise InvalidInput(f"a block size is only for Kestrel's formats, and this export is {kind}")
    if vocabulary is not None and kind is not Format.COLIBRI:
        raise InvalidInput(f"a vocabulary is only for Colibrì's format, and this export is {kind}")
    ids, is_foreign = found.tokens[: found.cached_tokens], kind in (*_KESTREL_VERSIONS, Format.COLIBRI)
    if is_foreign and not ids:
        raise InvalidInput(f"session {session!r} has no state in the store; its next turn computes it again")
    if target.is_dir() or os.fspath(path).endswith("/"):
        target /= kestrel.file_name(ids) if kind in _KESTREL_VERSIONS else _file_name(found.name, kind)
    atomic.refuse_inside(store.path, target, "an export")
    chunks = _chunks(store, found, is_foreign and bool(notes.get("adjacent_pairs")), progress)
    try:
        with atomic.new_file(target, overwrite=overwrite) as file:
            if kind in _KESTREL_VERSIONS:
                block = notes.get("kestrel_block", kestrel.DEFAULT_BLOCK) if block is None else block
                kestrel.write(file, found.geometry, ids, chunks, block, _KESTREL_VERSIONS[kind])
            elif kind is Format.COLIBRI:
                vocabulary = notes.get("vocabulary") if vocabulary is None else vocabulary
                colibri.write(
                    file, found.geometry, ids, chunks, vocabulary, notes.get("colibri_index_width", 0)
                )
            elif kind is Format.SAFETENSORS:
                read = functools.partial(_checkpoint, store, found)
                own.write_session(file, found, chunks, _checkpoint_shapes(store, found), read)
            elif kind is Format.MARKDOWN:
                _write_markdown(file, found)
            else:
                own.write_transcript(file, found)
    except OSError as error:
        raise StoreError(f"cannot write {target}: {error.strerror}") from error
    return Exported(
        str(target), kind, found.length, 0 if kind in WITHOUT_STATE else len(ids), target.stat().st_size
    )


def _file_name(session: str, kind: Format) -> str:
    plain = re.sub(r"[^\w.-]+", "_", session).strip(".")[:60] or "session"
    return plain + next(suffix for suffix, its_kind in _FORMATS_BY_SUFFIX.items() if its_kind is kind)


def _format(given: Format | str | None, path: Path) -> Format:
    if given is None:
        last_first = Path(f"x{path.name.lower()}").suffixes[::-1]  # Colibrì numbers its files: .coli_kv.2
        return next(filter(None, map(_FORMATS_BY_SUFFIX.get, last_first)), Format.SAFETENSORS)
    try:
        return Format(str(given).strip().lower())
    except ValueError:
        raise InvalidInput(f"the format must be one of {', '.join(Format)}, not {given!r:.40}") from None


def _chunks(store: Store, session: Session, adjacent_pairs: bool, progress: Progress | None) -> Chunks:
    total, step = session.cached_tokens, chunk_tokens(session.geometry)
    buffers = session.geometry.allocate(min(step, total))
    for start in range(0, total, step):
        stop = min(start + step, total)
        state = {name: rows[: stop - start] for name, rows in buffers.items()}
        ids, into = (
            tokens.pack(session.tokens[:stop]),
            PlaneRows(session.geometry, list(state.values()), start),
        )
        with store.folder.doing("load from") as folder:
            hit = load.load(folder, session.geometry, ids, session.user, start, into, rows_only=True)
        if hit.length < stop:
            raise StoreError(f"the export was given up, since {hit.detail}")
        if adjacent_pairs:  # The pairs go back into the order in which they were imported.
            foreign.reorder_pairs(state, to_halves=False)
        yield start, stop, state
        if progress:
            progress(stop, total)


def _checkpoint_shapes(store: Store, session: Session) -> dict[int, Shapes]:
    """The header comes first and needs them. Each is read again to be written, so only one is ever in memory."""
    shapes, position = {}, session.cached_tokens if session.geometry.checkpointed else 0
    while position:
        shapes[position] = shapes_of(_checkpoint(store, session, position))
        before = session.tokens[: position - 1]
        position = store.load(session.geometry, before, user=session.user, start=len(before)).length
    return dict(sorted(shapes.items()))


def _checkpoint(store: Store, session: Session, position: int) -> State:
    hit = store.load(session.geometry, session.tokens[:position], user=session.user, start=position)
    if hit.length < position or hit.checkpoint is None:
        raise StoreError(f"the export was given up, since {hit.detail}")
    return hit.checkpoint


def _write_markdown(descriptor: int, session: Session) -> None:
    """The messages, for people to read. It cannot be imported again."""
    blocks = [f"# {session.name}", f"Model: {session.model}"]
    for stored in session.messages:
        blocks.append(f"## {' '.join(stored['role'].split()).capitalize()}")
        try:
            blocks += filter(None, map(_markdown_block, Message.from_json(stored).parts))
        except InvalidInput:  # Another program stored it in a form of its own.
            blocks.append(_fenced(json.dumps(stored.get("content"), ensure_ascii=False, indent=2)))
    write_at(descriptor, 0, ("\n\n".join(blocks) + "\n").encode())


def _markdown_block(part: Part) -> str:
    if isinstance(part, Thinking):
        return "\n".join(f"> {line}".rstrip() for line in ["*Thinking*", "", *part.text.strip().split("\n")])
    if isinstance(part, ToolCall):
        return _fenced(f"{part.name}({part.arguments})")
    if isinstance(part, ToolResult):
        return _fenced(part.text)
    if isinstance(part, Document):
        return f"*{part.name or 'A document'}*\n\n{_fenced(part.text)}"
    return f"*({part.kind})*" if isinstance(part, Media) else part.text.strip()


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
