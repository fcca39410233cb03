"""The ways to keep state in files: ours and the peers'. Each has save() and load(), and a folder of its own."""

import contextlib
import io
import os
import shutil

import llama_cpp
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.llama_peer import load_llama, load_slot, save_slot, write_random_slot
from sessionstore import UNLIMITED, Store


class Keeper:
    def __init__(self, folder, geometry, ids, state):
        self.folder, self.geometry, self.ids, self.state = folder, geometry, ids, state
        self.file = folder / "state"

    def empty(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        os.sync()


class Ours(Keeper):
    name, syncs, checks = "sessionstore", True, True
    store = None

    def empty(self):
        if self.store:
            self.store.close()
        super().empty()
        self.store = Store(self.folder, max_bytes=UNLIMITED)
        self.store.save(self.geometry, [1], self.state)  # a store's first save also sets its reserve aside

    def save(self):
        self.store.save(self.geometry, self.ids, self.state, session="s")

    def load(self):
        assert self.store.load(self.geometry, self.ids, into=self.state).length == len(self.ids)


class Plain(Keeper):
    name, syncs, checks = "plain file", True, False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # On a page boundary: at NumPy's usual offset, the kernel's copy is several times slower on some CPUs.
        memory = np.empty(sum(rows.nbytes for rows in self.state.values()) + 4096, np.uint8)
        self._bytes = memory[-memory.ctypes.data % 4096 :][: -4096 + -memory.ctypes.data % 4096]
        np.concatenate([rows.ravel() for rows in self.state.values()], out=self._bytes.view(np.float32))

    def save(self):
        with open(self.file, "wb") as file:
            file.write(self._bytes)
            file.flush()
            os.fsync(file.fileno())

    def load(self):
        with open(self.file, "rb") as file:
            assert file.readinto(self._bytes) == len(self._bytes)


class Snapshot(Keeper):
    name, syncs, checks = "safetensors", False, False

    def save(self):
        save_file(self.state, self.file)

    def load(self):
        load_file(self.file)


class SyncedSnapshot(Snapshot):
    name, syncs = "safetensors, synced", True

    def save(self):
        super().save()
        with open(self.file, "rb") as file:
            os.fsync(file.fileno())


def filled_llama(model, ids, path):
    """A context with float32 state for these ids."""
    # Flash attention stays on. Without it the values are transposed, and a slot file is slower to save and load.
    llama = load_llama(model, len(ids), type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32)
    write_random_slot(llama, ids, path)
    load_slot(llama, path)
    path.unlink()
    return llama


class SlotFile(Keeper):
    name, syncs, checks = "llama.cpp slot file", False, False

    def save(self):
        save_slot(self.state, self.file)

    def load(self):
        load_slot(self.state, self.file)


class DiskCache(Keeper):
    name, syncs, checks = "LlamaDiskCache", False, False

    def empty(self):
        super().empty()
        self._cache = llama_cpp.LlamaDiskCache(str(self.folder), capacity_bytes=2**40)
        self._cache.cache.reset("size_limit", 2**40)  # or it drops the larger states at once

    def save(self):
        with contextlib.redirect_stderr(io.StringIO()):  # it prints each step
            self._cache[self.ids] = self.state.save_state()

    def load(self):
        # Its own lookup removes the entry that it reads, so this reads past that.
        self.state.load_state(self._cache.cache[tuple(self.ids)])
