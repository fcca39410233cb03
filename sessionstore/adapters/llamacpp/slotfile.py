"""llama.cpp's slot files, versions 2 and 4, seen as planes and a checkpoint. See docs/format.md for the layout.

The model's state opens with rows that can be cut at any token. Whatever follows them, such as a window or a recurrent
state, is valid at this position only, and is kept as it is. A draft model's state divides in the same way.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sessionstore import Plane
from sessionstore.adapters.llamacpp import blocks, token_list
from sessionstore.adapters.llamacpp.blocks import Block, Cells, Cursor, Unreadable
from sessionstore.adapters.llamacpp.token_list import TokenList
from sessionstore.store.geometry import State

MAGIC = 0x67677371
VERSIONS = (2, 4)
_CONTEXT_MAGIC = 0xAF143CD8  # It opens a context's state in an appendix, and the slot's number follows.
_CONTEXT_HEAD = struct.Struct("<Ii")

# Newer builds append their own checkpoints and the draft's state. Each begins with its name and the version 1.
_OWN_CHECKPOINTS, _DRAFT = b"SCKP\1\0\0\0", b"SDFT\1\0\0\0"
# These name a checkpoint's arrays: what follows the model's rows and the draft's, and the state of the drafting.
_REST, _DRAFT_REST, _DRAFTING = "rest", "draft.rest", "drafting"
_NOTHING = np.empty(0, np.uint8)

_Part = bytes | memoryview | Block


@dataclass(frozen=True)
class Layout:
    """All that a server's slot files have in common."""

    version: int
    is_packed: bool
    block: Block | None
    """None for a purely recurrent model."""
    draft_block: Block | None
    has_draft: bool
    is_checkpointed: bool
    keeps_media: bool

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (self.block, self.draft_block) if block]

    @property
    def planes(self) -> list[Plane]:
        media = [token_list.PLANE] if self.keeps_media else []
        return [plane for block in self.blocks for plane in block.planes] + media

    @property
    def meaning(self) -> str:
        """What decides how the state is read. The number of slots matters only to a checkpoint."""
        facts: list[object] = [self.version]
        for block in self.blocks:
            facts += [block.settings, [section.ggml_type for section in block.sections]]
            if self.is_checkpointed:
                facts.append(block.streams)
        return repr(tuple(facts))

    def rows_size(self, tokens: int) -> int:
        return sum(block.size(tokens) for block in self.blocks)

    def finite_rows(self, state: State, length: int) -> int:
        sections = self.block.sections if self.block else ()
        return min(
            (section.finite_rows(state[section.name][:length]) for section in sections), default=length
        )

    def is_finite(self, checkpoint: State) -> bool:
        """The model's own part of it, which is a window, a recurrent state, or one and then the other."""
        rest, found = checkpoint.get(_REST, _NOTHING).data.cast("B"), []
        cursor = Cursor(rest)
        with contextlib.suppress(Unreadable):
            window = blocks.read(
                trial := Cursor(rest), "", self.version, has_pictures=self.keeps_media, is_window=True
            )
            found, cursor = (
                [(section, window.planes[section.name]) for section in window.block.sections],
                trial,
            )
        with contextlib.suppress(Unreadable):
            found += blocks.recurrent_sections(cursor)
        return all(section.finite_rows(rows) == len(rows) for section, rows in found)


@dataclass(frozen=True)
class Contents:
    """Its arrays are views of the file."""

    layout: Layout
    token_list: TokenList
    checkpoint: State
    """Empty for a model that needs none."""
    size: int
    own_checkpoints: dict[int, State]
    """Those that llama-server has taken by itself, by their position. Older builds save none."""
    _cells: Cells | None
    _draft_cells: Cells | None

    @property
    def length(self) -> int:
        return len(self.token_list.tokens)

    def state(self, start: int) -> State:
        """From position `start`."""
        state = self._cells.state(start, self.length) if self._cells else {}
        if self._draft_cells:
            # A draft may lag behind. Rows of zeros only make its guesses worse, and the model checks each guess.
            for name, rows in self._draft_cells.state(start, self.length).items():
                lacking = self.length - start - len(rows)
                state[name] = np.pad(rows, ((0, lacking), (0, 0))) if lacking else rows
        if self.layout.keeps_media:
            positions = self._cells.positions if self._cells else range(self.length)
            state[token_list.PLANE.name] = self.token_list.to_plane(positions)[start:]
        return state


def read(buffer: Any, *, keeps_media: bool = False) -> Contents | None:
    """None for an empty slot. `keeps_media` holds only if the file can."""
    cursor = Cursor(buffer)
    magic, version = cursor.numbers("2I")
    if magic != MAGIC or version not in VERSIONS:
        raise Unreadable(
            f"slot files of version {version} are unknown" if magic == MAGIC else "this is no slot file"
        )
    listed = TokenList.read(cursor)
    if not listed.tokens:
        return None
    cells = _cells_if_any(cursor, "", version, listed, count=len(listed.tokens))
    end, own, draft, drafting = _appendices(cursor)
    checkpoint = {_REST: cursor.view(end - cursor.offset), _DRAFTING: drafting}
    draft_cells = None
    if len(draft):
        inner = Cursor(draft)
        if inner.numbers("Ii")[0] != _CONTEXT_MAGIC:
            raise Unreadable("the draft model's state has an unknown form")
        draft_cells = _cells_if_any(inner, "draft.", version, listed, count=None)
        checkpoint[_DRAFT_REST] = inner.view(inner.left)
    checkpoint = {name: array for name, array in checkpoint.items() if len(array)}
    if cells is None and _REST not in checkpoint:
        raise Unreadable("the slot file ends early")
    layout = Layout(
        version,
        listed.is_packed,
        cells.block if cells else None,
        draft_cells.block if draft_cells else None,
        has_draft=bool(len(draft)),
        is_checkpointed=bool(checkpoint),
        keeps_media=keeps_media and listed.is_packed,
    )
    return Contents(layout, listed, checkpoint, len(buffer), own, cells, draft_cells)


def _cells_if_any(
    cursor: Cursor, prefix: str, version: int, listed: TokenList, count: int | None
) -> Cells | None:
    trial = Cursor(cursor.buffer, cursor.offset)
    with contextlib.suppress(Unreadable):
        cells = blocks.read(trial, prefix, version, has_pictures=bool(listed.media))
        if count in (None, len(cells.order)):
            cursor.offset = trial.offset
            return cells
    return None


class _Appendices(NamedTuple):
    start: int
    own_checkpoints: dict[int, State]
    draft: NDArray[np.uint8] = _NOTHING
    drafting: NDArray[np.uint8] = _NOTHING


def _appendices(cursor: Cursor) -> _Appendices:
    """The file does not say where the model's state ends. They begin where their sizes lead exactly to the end."""
    for name in (_OWN_CHECKPOINTS, _DRAFT):
        for start in _occurrences(cursor, name):
            with contextlib.suppress(Unreadable):
                trial, own = Cursor(cursor.buffer, start), {}
                if name == _OWN_CHECKPOINTS:
                    for _ in range(trial.numbers("8sI")[1]):
                        length = trial.numbers("qii")[0]
                        own[length] = {_REST: _blobs(trial, 3)[0][_CONTEXT_HEAD.size :]}
                found = _Appendices(start, own)
                if trial.left and trial.view(len(_DRAFT)).tobytes() == _DRAFT:
                    found = _Appendices(start, own, *_blobs(trial, 2))
                if not trial.left:
                    return found
    return _Appendices(len(cursor.buffer), {})


def _occurrences(cursor: Cursor, name: bytes) -> Iterator[int]:
    at = cursor.offset - 1
    while (at := cursor.buffer.find(name, at + 1)) >= 0:
        yield at


def _blobs(cursor: Cursor, count: int) -> list[NDArray[np.uint8]]:
    return [cursor.view(*cursor.numbers("Q")) for _ in range(count)]


def lay_out(
    allocate: Callable[[int], Any],
    layout: Layout,
    listed: TokenList,
    slot: int,
    *,
    checkpoint: State | None = None,
    positions: NDArray[np.integer] | None = None,
) -> State:
    """Write a file but for its rows, into as many bytes as it takes. Returns the arrays that the rows belong in."""
    count = len(listed.tokens)
    rest, draft_rest, drafting = (
        (checkpoint or {}).get(name, _NOTHING).data.cast("B") for name in (_REST, _DRAFT_REST, _DRAFTING)
    )
    opening = struct.pack("<2I", MAGIC, layout.version) + listed.to_bytes()
    parts: list[_Part] = [opening, layout.block or b"", rest]

    def size_of(some: list[_Part]) -> int:
        return sum(part.size(count) if isinstance(part, Block) else len(part) for part in some)

    context_head = _CONTEXT_HEAD.pack(_CONTEXT_MAGIC, slot)
    if layout.version >= 4 and _is_unfilled_window(rest, layout.version, listed):
        # These builds go on from a window that is not yet full only by way of a checkpoint of their own.
        own = struct.pack("<IqiiQ", 1, count, 0, count, len(context_head) + len(rest))
        parts += [_OWN_CHECKPOINTS + own + context_head, rest, bytes(16)]
    if layout.has_draft or drafting:
        draft: list[_Part] = [context_head, layout.draft_block or b"", draft_rest] if layout.has_draft else []
        parts += [
            _DRAFT + struct.pack("<Q", size_of(draft)),
            *draft,
            struct.pack("<Q", len(drafting)),
            drafting,
        ]
    cursor = Cursor(allocate(size_of(parts)))
    planes: State = {}
    for part in parts:
        if isinstance(part, Block):
            planes |= part.lay_out(cursor, np.arange(count) if positions is None else positions, slot)
        else:
            cursor.put(part)
    return planes


def _is_unfilled_window(rest: memoryview, version: int, listed: TokenList) -> bool:
    cursor = Cursor(rest)
    return (
        _cells_if_any(cursor, "", version, listed, count=len(listed.tokens)) is not None and not cursor.left
    )
