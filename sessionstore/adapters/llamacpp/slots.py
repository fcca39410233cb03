"""Move a slot's state between a llama-server and the store."""

import contextlib
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from sessionstore import Geometry, Hit, Reason, Store, StoreError
from sessionstore.adapters.llamacpp import slotfile, token_list
from sessionstore.adapters.llamacpp.endpoint import Endpoint, Rejected, Unreachable
from sessionstore.adapters.llamacpp.slotfile import Contents, Layout
from sessionstore.adapters.llamacpp.token_list import TokenList
from sessionstore.runtime.slots import Slot, discard_bad_rows
from sessionstore.store import pictures
from sessionstore.store.geometry import State

OWN_CHECKPOINT_DISTANCE = 4
"""llama-server takes a checkpoint of its own so far before the end of a request."""

_NAME = re.compile(r"sessionstore-(\d+)-[0-9a-f]+\.slot")


class Scratch:
    """The file through which a slot's state passes. It lives in memory where it can, and never outlives its use."""

    def __init__(self, descriptor: int, name: str, *, is_in_memory: bool) -> None:
        self._descriptor, self._is_in_memory = descriptor, is_in_memory
        self.name = name

    def map_new(self, size: int) -> mmap.mmap:
        """Memory is left to the threads that fill it, which get its pages sooner than one call here would."""
        os.ftruncate(self._descriptor, size)
        if not self._is_in_memory and hasattr(
            os, "posix_fallocate"
        ):  # A full disk would cause a SIGBUS later.
            os.posix_fallocate(self._descriptor, 0, size)
        return mmap.mmap(self._descriptor, size, mmap.MAP_SHARED)

    def map_written(self) -> mmap.mmap | bytes:
        return (
            mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            if os.fstat(self._descriptor).st_size
            else b""
        )


@contextlib.contextmanager
def scratch_file(folder: Path, size: int, *, in_memory: bool) -> Iterator[Scratch]:
    """With `in_memory` and room for `size`, the name in `folder` is a link to anonymous memory of this process."""
    path = folder / f"sessionstore-{os.getpid()}-{os.urandom(8).hex()}.slot"
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(path.unlink, missing_ok=True)
        if in_memory and hasattr(os, "memfd_create") and 2 * size < psutil.virtual_memory().available:
            descriptor = os.memfd_create("slot")
            cleanup.callback(os.close, descriptor)
            path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
        else:
            # The folder's group may be how a server under another account gets at it.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            cleanup.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o660 if folder.stat().st_mode & 0o2000 else 0o600)
        yield Scratch(descriptor, path.name, is_in_memory=path.is_symlink())


def remove_leftovers(folder: Path) -> None:
    """Those of processes that were killed."""
    for path in folder.iterdir():
        if (found := _NAME.fullmatch(path.name)) and not psutil.pid_exists(int(found[1])):
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class SlotApi:
    """llama-server's calls on its slots."""

    endpoint: Endpoint
    in_memory: bool = False
    keeps_media: bool = False

    def compute(self, slot: int, ids: list[int], *, reuse: bool = True) -> int:
        """Fill a slot with these tokens' state. Returns how many it had already."""
        body = {"prompt": ids, "id_slot": slot, "cache_prompt": reuse, **self.endpoint.without_reply()}
        return int(self.endpoint.call("/completion", body)["timings"]["cache_n"])

    @contextlib.contextmanager
    def saved(self, slot: int, expected_size: int) -> Iterator[Contents | None]:
        with self._file(expected_size) as file:
            if not self._move(slot, "save", file)["n_written"]:  # A failed save answers with success.
                raise StoreError(
                    "llama-server could not write its slot file; is the folder full, or another than its own?"
                )
            yield slotfile.read(file.map_written(), keeps_media=self.keeps_media)

    @contextlib.contextmanager
    def restoring(self, slot: int, layout: Layout, listed: TokenList, **beside_rows: Any) -> Iterator[State]:
        """Fill the arrays, and they enter the slot if the block succeeds."""
        with self._file(layout.rows_size(len(listed.tokens))) as file:
            yield slotfile.lay_out(file.map_new, layout, listed, slot, **beside_rows)
            if self._move(slot, "restore", file)["n_restored"] != len(listed.tokens):
                raise StoreError("llama-server restored only part of a slot file")

    def restore(
        self, slot: int, layout: Layout, ids: list[int], state: State, checkpoint: State | None
    ) -> None:
        """Put a copy of these tokens' state into a slot."""
        listed, positions = TokenList(ids, layout.is_packed), None
        if layout.keeps_media:
            rows = state[token_list.PLANE.name][: len(ids)]
            listed, positions = TokenList.from_plane(rows), token_list.positions_in(rows)
        with self.restoring(slot, layout, listed, checkpoint=checkpoint, positions=positions) as target:
            for name, rows in target.items():
                rows[...] = state[name][: len(ids)]

    def _file(self, size: int) -> contextlib.AbstractContextManager[Scratch]:
        assert self.endpoint.slot_dir is not None
        return scratch_file(self.endpoint.slot_dir, size, in_memory=self.in_memory)

    def _move(self, slot: int, action: str, file: Scratch) -> Any:
        return self.endpoint.call(f"/slots/{slot}?action={action}", {"filename": file.name})


@dataclass(frozen=True)
class SlotFiles:
    """A way to a server's slot files that has been tried, and their layout."""

    api: SlotApi
    layout: Layout
    lends_checkpoints: bool = False
    """Whether they hold the checkpoints that llama-server takes by itself, in a form that can be restored as ours."""


class _Shorter(Exception):
    """The store gave fewer sound rows than the slot file was laid out for."""


class LlamaSlot(Slot):
    def __init__(self, number: int, endpoint: Endpoint, geometry: Geometry, files: SlotFiles | None) -> None:
        super().__init__(geometry)
        self.number, self.files, self._endpoint = number, files, endpoint
        self.restored_to = 0
        """The length of its last restore. llama-server has no checkpoint of its own before that."""
        self._bytes_beside_rows = 0

    def clear(self) -> None:
        self.ids, self.has_unlisted_rows, self.restored_to = [], False, 0
        # If this fails, the slot's next request still reuses nothing: it turns `cache_prompt` off.
        with contextlib.suppress(Rejected, Unreachable):
            self._endpoint.call(f"/slots/{self.number}?action=erase", {})

    def lose_track(self) -> None:
        """What it holds is unknown until it is saved, restored or cleared."""
        self.ids, self.has_unlisted_rows = [], True

    def rewind(self, length: int) -> int:
        """With checkpoints, only the slot's end is sure to serve."""
        is_lost = self.geometry.checkpointed and length < len(self.ids)
        self.has_unlisted_rows |= length < len(self.ids)
        return super().rewind(0 if is_lost else pictures.outside_pictures(self.ids, length))

    def load(self, store: Store, ids: list[int]) -> Hit:
        """The state is verified before the slot sees any."""
        assert self.files is not None
        held, had_unlisted_rows = self.ids, self.has_unlisted_rows
        self.lose_track()  # A restore that fails may have emptied the slot.
        if self.files.layout.is_checkpointed or self.files.layout.keeps_media:
            hit = self._load_a_copy(self.files, store, ids, len(held))
        else:
            hit = self._load_in_place(self.files, store, ids, len(held))
        self.ids, self.has_unlisted_rows = held, had_unlisted_rows and hit.length <= len(held)
        return hit

    def _load_in_place(self, files: SlotFiles, store: Store, ids: list[int], held: int) -> Hit:
        """The file's size follows from the number of tokens, so the rows are read straight into it."""
        hit = Hit(store.match(self.geometry, ids, user=self.user), {}, Reason.NOT_STORED, "")
        if not hit.length:
            hit = replace(
                store.load(self.geometry, ids, fetch=False, user=self.user, is_use=not self.is_ahead),
                length=0,
            )
        while (length := hit.length) > held:
            listed = TokenList(ids[:length], files.layout.is_packed)
            with (
                contextlib.suppress(_Shorter),
                files.api.restoring(self.number, files.layout, listed) as state,
            ):
                loaded = self._load_sound_rows(files.layout, store, ids, state)
                first = hit if hit.detail else loaded
                hit = Hit(loaded.length, {}, first.reason, first.detail)
                if hit.length < length:
                    raise _Shorter
                break
        return hit

    def _load_a_copy(self, files: SlotFiles, store: Store, ids: list[int], held: int) -> Hit:
        hit = self._load_sound_rows(files.layout, store, ids, None)
        length = pictures.outside_pictures(ids, hit.length)
        if files.layout.is_checkpointed and (length < hit.length or not hit.checkpoint):
            length = 0
        if length > held:
            try:
                files.api.restore(self.number, files.layout, ids[:length], hit.state, hit.checkpoint)
            except (Rejected, Unreachable) as error:
                self.clear()
                if hit.checkpoint:  # It would be refused again.
                    store.discard(self.geometry, ids, start=length - 1, user=self.user)
                raise StoreError(f"the state at token {length:,} could not be restored: {error}") from None
            self.restored_to = length
        return Hit(
            length, {}, hit.reason, hit.detail, matched=hit.matched if self.geometry.checkpointed else 0
        )

    def _load_sound_rows(self, layout: Layout, store: Store, ids: list[int], into: State | None) -> Hit:
        hit = store.load(self.geometry, ids, fetch=False, user=self.user, into=into, is_use=not self.is_ahead)
        sound = layout.finite_rows(hit.state, hit.length)
        if hit.checkpoint and not layout.is_finite(hit.checkpoint):
            sound = min(sound, hit.length - 1)
        if sound == hit.length:
            return hit
        return Hit(
            sound, hit.state, Reason.DAMAGED, discard_bad_rows(store, self.geometry, ids, sound, self.user)
        )

    @contextlib.contextmanager
    def saved(self, prompt: list[int], most: int) -> Iterator[Contents | None]:
        """What the slot holds during or after a reply to this prompt, which is at most `most` tokens."""
        assert self.files is not None
        layout = self.files.layout
        with self.files.api.saved(self.number, layout.rows_size(most) + self._bytes_beside_rows) as found:
            self.lose_track()
            if found:
                if found.layout != layout:
                    raise StoreError("llama-server's slot files have changed their form")
                self._bytes_beside_rows = max(0, found.size - layout.rows_size(found.length))
                self.ids, self.has_unlisted_rows = _as_in_the_store(found.token_list.tokens, prompt), False
            yield found


def _as_in_the_store(tokens: list[int], prompt: list[int]) -> list[int]:
    if any(
        ours != theirs and not pictures.is_picture(ours) for ours, theirs in zip(prompt, tokens, strict=False)
    ):
        raise StoreError("the slot holds another prompt; does something else use this llama-server?")
    return prompt[: len(tokens)] + tokens[len(prompt) :]


def copied(views: State) -> State:
    """For arrays that must outlive their slot file."""
    return {name: array.copy() for name, array in views.items()}
