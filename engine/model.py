"""A loaded model: its decoder, and the identity under which its state is stored."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import xxhash

from sessionstore import checks
from sessionstore.engine import hub
from sessionstore.engine.checkpoint import Checkpoint
from sessionstore.engine.kernels.reference import Floats, Kernels
from sessionstore.engine.models import family_of
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.models.decoder import Decoder, Family
from sessionstore.engine.models.weights import Weights
from sessionstore.geometry import Geometry


def read_family(name: str) -> Family:
    """From the config alone, so that a model is declined before its weights are downloaded."""
    return family_of(hub.read_json(hub.locate(name, config_only=True) / "config.json"))


def label_of(name: str) -> str:
    return (Path(name).name if os.path.isabs(name) else name)[: checks.MAX_NAME_CHARS] or name


class Model:
    def __init__(self, name: str, *, write_caches: bool) -> None:
        self.name = name
        self.family = read_family(name)
        self.checkpoint = Checkpoint(hub.locate(name), write_caches=write_caches)
        self.kernels = Kernels()
        self._decoder = Decoder(self.family, Weights(self.checkpoint, self.kernels))

    @property
    def resident_bytes(self) -> int:
        """The weights that every token reads."""
        return self.checkpoint.always_used_bytes

    @property
    def session_metadata(self) -> dict[str, str | int]:
        """What a session remembers of the model."""
        return {"model": self.name, "vocabulary": self.family.vocabulary}

    @cached_property
    def geometry(self) -> Geometry:
        settings = xxhash.xxh3_64_hexdigest(json.dumps(self.family.config.used, sort_keys=True).encode())
        identity = f"weights={self.checkpoint.digest} settings={settings} kernels={self.kernels.version}"
        return self.family.geometry(identity, "float32", label_of(self.name))

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        return self._decoder.forward(chunks)
