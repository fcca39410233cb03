"""Move a slot's rows between a llama-server and the store."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sessionstore import Geometry, Hit, Store, StoreError
from sessionstore.adapters.llamacpp import slotfile
from sessionstore.adapters.llamacpp.endpoint import Endpoint
from sessionstore.adapters.llamacpp.scratch import Scratch, scratch_file
from sessionstore.adapters.llamacpp.slotfile import Contents, Layout
from sessionstore.geometry import State


@dataclass(frozen=True)
class Slots:
    """The caller holds a slot from its restore to its save."""

    endpoint: Endpoint
    in_memory: bool = False

    def compute(self, slot: int, ids: list[int], *, reuse: bool = True) -> int:
        """Fill a slot with these tokens' rows. Returns how many it had already."""
        body = {"prompt": ids, "id_slot": slot, "n_predict": 1, "cache_prompt": reuse}
        return int(self.endpoint.call("/completion", body)["timings"]["cache_n"])

    def erase(self, slot: int) -> None:
        self.endpoint.call(f"/slots/{slot}?action=erase", {})

    @contextlib.contextmanager
    def saved(self, slot: int, expected_size: int) -> Iterator[Contents | None]:
        with self._file(expected_size) as file:
            if not self._move(slot, "save", file)["n_written"]:  # a failed save answers success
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


class _Shorter(Exception):
    pass


@dataclass(frozen=True)
class SlotCache:
    slots: Slots
    store: Store
    layout: Layout
    geometry: Geometry

    def restore(self, slot: int, ids: list[int], user: str, held: int) -> Hit | None:
        """Put the longest stored prefix into the slot, if that is more than the `held` tokens that it has.

        Rows are verified before the slot sees any. The hit has no state; it is None if the slot had as much.
        """
        length, damage = self.store.match(self.geometry, ids, user=user), None
        if length <= held:
            return None if held else self.store.load(self.geometry, ids, user=user)
        while length > held:
            with (
                contextlib.suppress(_Shorter),
                self.slots.restoring(slot, self.layout, ids[:length]) as state,
            ):
                hit = self.store.load(self.geometry, ids, user=user, into=state)
                if hit.length < length:
                    length, damage = hit.length, damage or hit
                    raise _Shorter
                break
        return Hit(length, {}, (damage or hit).reason, (damage or hit).detail)

    def keep(
        self, slot: int, prompt: list[int], most: int, user: str, *, shared: bool = False
    ) -> tuple[list[int], str]:
        """Store the slot's new rows. Returns the ids that it holds, and why not all of them were kept."""
        with self.slots.saved(slot, self.layout.size(most)) as found:
            if found is None:
                return [], ""
            if found.layout != self.layout:
                raise StoreError("llama-server's slot files have changed their form")
            if found.ids[: len(prompt)] != prompt[: len(found.ids)]:
                raise StoreError("the slot holds another prompt; does something else use this llama-server?")
            start = 0 if shared else self.store.match(self.geometry, found.ids, user=user)
            saved = self.store.save(
                self.geometry, found.ids, found.state(start), start=start, user=user, shared=shared
            )
            return found.ids, saved.detail
