"""Move a slot's rows between a llama-server and the store."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sessionstore import Geometry, Hit, Reason, Store, StoreError
from sessionstore.adapters.llamacpp import slotfile
from sessionstore.adapters.llamacpp.endpoint import Endpoint, Rejected, Unreachable
from sessionstore.adapters.llamacpp.scratch import Scratch, scratch_file
from sessionstore.adapters.llamacpp.slotfile import Contents, Layout
from sessionstore.chat.slots import Slot, discard_bad_rows
from sessionstore.geometry import State


@dataclass(frozen=True)
class SlotApi:
    """llama-server's calls on its slots."""

    endpoint: Endpoint
    in_memory: bool = False

    def compute(self, slot: int, ids: list[int], *, reuse: bool = True) -> int:
        """Fill a slot with these tokens' rows. Returns how many it had already."""
        body = {"prompt": ids, "id_slot": slot, "n_predict": 1, "cache_prompt": reuse}
        return int(self.endpoint.call("/completion", body)["timings"]["cache_n"])

    @contextlib.contextmanager
    def saved(self, slot: int, expected_size: int) -> Iterator[Contents | None]:
        with self._file(expected_size) as file:
            if not self._move(slot, "save", file)["n_written"]:  # A failed save answers with success.
                raise StoreError(
                    "llama-server could not write its slot file; is the folder full, or another than its own?"
                )
            yield slotfile.read(file.map_written())

    @contextlib.contextmanager
    def restoring(self, slot: int, layout: Layout, ids: list[int]) -> Iterator[State]:
        """Fill the arrays, and they enter the slot if the block succeeds."""
        with self._file(layout.size(len(ids))) as file:
            yield slotfile.lay_out(file.map_new(layout.size(len(ids))), layout, ids, slot)
            if self._move(slot, "restore", file)["n_restored"] != len(ids):
                raise StoreError("llama-server restored only part of a slot file")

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


class _Shorter(Exception):
    """The store gave fewer sound rows than the slot file was laid out for."""


class LlamaSlot(Slot):
    def __init__(self, number: int, endpoint: Endpoint, geometry: Geometry, files: SlotFiles | None) -> None:
        super().__init__(geometry)
        self.number, self.files, self._endpoint = number, files, endpoint

    def clear(self) -> None:
        self.ids = []
        # If this fails, the slot's next request still reuses nothing: it turns `cache_prompt` off.
        with contextlib.suppress(Rejected, Unreachable):
            self._endpoint.call(f"/slots/{self.number}?action=erase", {})

    def load(self, store: Store, ids: list[int]) -> Hit:
        """Rows are verified before the slot sees any."""
        assert self.files is not None
        held, self.ids = self.ids, []  # A restore that fails may have emptied the slot.
        hit = Hit(store.match(self.geometry, ids, user=self.user), {}, Reason.NOT_STORED, "")
        if not hit.length:
            hit = replace(store.load(self.geometry, ids, user=self.user), length=0)
        while (length := hit.length) > len(held):
            with (
                contextlib.suppress(_Shorter),
                self.files.api.restoring(self.number, self.files.layout, ids[:length]) as state,
            ):
                loaded = self._load_sound_rows(store, ids, state)
                hit = replace(hit if hit.detail else loaded, length=loaded.length, state={})
                if hit.length < length:
                    raise _Shorter
                break
        self.ids = held
        return hit

    def _load_sound_rows(self, store: Store, ids: list[int], state: State) -> Hit:
        assert self.files is not None
        hit = store.load(self.geometry, ids, user=self.user, into=state)
        if (sound := self.files.layout.finite_rows(state, hit.length)) == hit.length:
            return hit
        return Hit(sound, {}, Reason.DAMAGED, discard_bad_rows(store, self.geometry, ids, sound, self.user))

    @contextlib.contextmanager
    def saved(self, prompt: list[int], most: int) -> Iterator[Contents | None]:
        """What the slot holds after a reply to this prompt, which is at most `most` tokens."""
        assert self.files is not None
        with self.files.api.saved(self.number, self.files.layout.size(most)) as found:
            if found and found.layout != self.files.layout:
                raise StoreError("llama-server's slot files have changed their form")
            if found and found.ids[: len(prompt)] != prompt[: len(found.ids)]:
                raise StoreError("the slot holds another prompt; does something else use this llama-server?")
            self.ids = found.ids if found else []
            yield found
