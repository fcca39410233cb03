"""A disk that loses, keeps or tears whatever was not synced when the power went, folder entries included."""

import random
from collections import defaultdict
from typing import NamedTuple

from tests.faults.seam import Observer

_SECTOR = 512


class Change(NamedTuple):
    target: object
    """A file's number, or a folder's path. A sync of the target makes the change durable."""
    kind: str  # entries, write, truncate or sync
    argument: object
    in_catalogue: bool = False


class VolatileDisk(Observer):
    """Records what happens under `root`. What is there at the start counts as durable."""

    def __init__(self, root):
        self.root = root
        self.log = []
        self._targets = {root: root}
        for path in sorted(root.rglob("*")):
            self._add(path, is_folder=path.is_dir())
            if path.is_file():
                self.log.append(Change(self._targets[path], "write", (0, path.read_bytes())))
        self.log += [Change(target, "sync", "start") for target in self._targets.values()]
        self.start = len(self.log)

    def _add(self, path, *, is_folder):
        self._targets[path] = path if is_folder else len(self.log)
        self.log.append(Change(path.parent, "entries", {path: self._targets[path]}))

    def after(self, call):
        kind, path, argument = call
        if kind in ("mkdir", "create"):
            self._add(path, is_folder=kind == "mkdir")
        elif kind == "unlink":
            self.log.append(Change(path.parent, "entries", {path: None}))
        elif kind == "rename":
            self._targets[argument] = self._targets.pop(path)
            self.log.append(Change(path.parent, "entries", {path: None, argument: self._targets[argument]}))
        else:
            self.log.append(Change(self._targets[path], kind, argument, path.name.startswith("catalogue")))

    def sync_sites(self):
        return {change.argument for change in self.log[self.start :] if change.kind == "sync"}

    def images(self, cut, *, without=None):
        """What the disk may hold if the power goes after `cut` changes, and the syncs of `without` did nothing."""
        log, last_sync = self.log[:cut], {}
        for index, change in enumerate(log):
            if change.kind == "sync" and change.argument != without:
                last_sync[change.target] = index
        unsynced = [
            index
            for index, change in enumerate(log)
            if change.kind != "sync" and index > last_sync.get(change.target, -1)
        ]
        entries = {index for index in unsynced if log[index].kind == "entries"}
        data = set(unsynced) - entries
        catalogue = {index for index in data if log[index].in_catalogue}
        chance = random.Random(cut)
        losses = [
            set(),
            entries | data,
            data,
            entries,
            catalogue,
            data - catalogue,
            (entries | data) - catalogue,
        ]
        losses += [lost for entry in entries for lost in ({entry}, entries - {entry})]
        for lost in set(map(frozenset, losses)):
            yield self._image(log, lost, set(), chance)
        yield self._image(log, set(), data, chance)
        yield self._image(log, {index for index in unsynced if chance.random() < 0.3}, set(), chance)

    def _image(self, log, lost, torn, chance):
        """Each path under the root with its bytes, or None for a folder."""
        names, contents = {}, defaultdict(bytearray)
        for index, change in enumerate(log):
            if index in lost:
                continue
            if change.kind == "entries":
                names |= change.argument
            elif change.kind == "truncate":
                del contents[change.target][change.argument :]
            elif change.kind == "write":
                (offset, data), file = change.argument, contents[change.target]
                file.extend(bytes(max(0, offset + len(data) - len(file))))
                step = _SECTOR if index in torn else len(data) or 1
                for at in range(0, len(data), step):
                    if index not in torn or chance.random() < 0.8:
                        file[offset + at : offset + min(at + step, len(data))] = data[at : at + step]
        image, folders = [], {self.root}
        for path, target in sorted(names.items()):
            if target is not None and path.parent in folders:
                folders.add(target)
                image.append(
                    (path.relative_to(self.root), None if target == path else bytes(contents[target]))
                )
        return tuple(image)


def write_image(image, root):
    root.mkdir()
    for path, data in image:
        (root / path).mkdir() if data is None else (root / path).write_bytes(data)
