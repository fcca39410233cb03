"""A bucket and its key: everything that goes in is sealed, and what does not open counts as absent."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import zstandard

from sessionstore.errors import RemoteError
from sessionstore.remote import format_1
from sessionstore.remote.bucket import MAX_OBJECT_BYTES, Bucket, each, outcome
from sessionstore.remote.sealing import OVERHEAD, Key
from sessionstore.store.catalogue.remote_log import Settings

FORMAT = 2
MARKER = "sessionstore"
LOG, SNAPSHOTS, DELETES, TRANSCRIPTS, STATE = "log", "snapshots", "deletes", "transcripts", "state"
MAX_PLAIN_BYTES = MAX_OBJECT_BYTES - OVERHEAD
# An earlier release that is still running cannot open what is sealed with this. So it looks at the marker, and stops.
_DOCUMENT = b"format 2"


def beside(name: str, kind: str) -> str:
    """An entry, its snapshot and the copy of its deletes differ only in their folder."""
    return f"{kind}/{name.partition('/')[2]}"


def packed(document: object) -> bytes:
    return zstandard.compress(json.dumps(document, separators=(",", ":")).encode())


class Vault:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.key = Key(Path(settings.key_file))
        self.bucket = Bucket(settings.url)
        self._format = FORMAT

    def write(self, objects: Mapping[str, bytes]) -> None:
        if self._format < FORMAT:
            outcome(self.bucket.put(MARKER, self.key.seal(MARKER, packed({"format": FORMAT}))))
            self._format = FORMAT
        each(lambda name: self.bucket.put(name, self.key.seal(name, objects[name], _DOCUMENT)), objects)

    def read(self, names: Sequence[str]) -> dict[str, Any]:
        """The documents that are there and sound."""
        documents = {}
        for name, sealed in zip(names, each(self.bucket.get, names), strict=True):
            if plain := sealed and self.key.open(name, sealed, _DOCUMENT):
                documents[name] = json.loads(zstandard.decompress(plain))
            elif plain := sealed and self.key.open(name, sealed):
                documents[name] = format_1.upgraded(name, json.loads(zstandard.decompress(plain)))
        return documents

    def found(self) -> None:
        """Of two boards that both find the place empty, the first one's key holds."""
        sealed = self.key.seal(MARKER, packed({"format": FORMAT}))
        outcome(self.bucket.put(MARKER, sealed, only_if_absent=True))

    def require_ours(self, seconds: float | None = None) -> None:
        """An unmounted folder or an emptied bucket must not pass for a remote that has lost everything."""
        url, sealed = self.settings.url, outcome(self.bucket.get(MARKER), seconds)
        if sealed is None:
            raise RemoteError(
                f"there is no remote at {url}; if it is gone for good, `remote connect` fills it again"
            )
        if (plain := self.key.open(MARKER, sealed)) is None:
            raise RemoteError(f"the key in {self.settings.key_file} does not open the remote {url}")
        if (found := json.loads(zstandard.decompress(plain))["format"]) > FORMAT:
            raise RemoteError(
                f"{url} has format {found}, and this sessionstore reads up to {FORMAT}; upgrade it"
            )
        self._format = found
