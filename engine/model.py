"""A loaded model: its decoder, its tokenizer and template, and the identity under which its state is stored."""

import json
import os
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from sessionstore.common import checks
from sessionstore.engine.kernels import best_kernels
from sessionstore.engine.kernels.compiled import CompiledKernels
from sessionstore.engine.kernels.reference import Floats, Kernels
from sessionstore.engine.kernels.workers import MAX_THREADS, default_threads
from sessionstore.engine.models import family_of, require_unquantised
from sessionstore.engine.models.batch import Chunk
from sessionstore.engine.models.decoder import Decoder, Family
from sessionstore.engine.models.state import KV_TYPES
from sessionstore.engine.models.weights import Weights
from sessionstore.engine.sources import packing
from sessionstore.engine.sources.folder import Folder
from sessionstore.engine.sources.source import Source
from sessionstore.engine.text.tokenizer import Tokenizer
from sessionstore.errors import InvalidInput, ModelError
from sessionstore.runtime import ggufs
from sessionstore.runtime.loading import GGUF_MARK

if TYPE_CHECKING:
    from sessionstore.engine.text.constraints import Vocabulary
    from sessionstore.engine.text.template import ChatTemplate

WEIGHT_BITS = {"original": None, "int8": 8, "int4": 4}


def find_source(model: str, *, write_caches: bool = False) -> Source:
    if ggufs.is_one(model):
        from sessionstore.engine.sources.gguf.source import Gguf

        return Gguf(ggufs.locate(model), write_caches=write_caches)
    return Folder(model, write_caches=write_caches)


def read_family(source: Source, *, to_run: bool = True) -> Family:
    """From the config alone. A folder that comes quantised cannot be run, but its state has the same size."""
    with source.declining():
        if to_run:
            require_unquantised(source.config)
        return family_of(source.config)


def _label_of(name: str) -> str:
    return (Path(name).name if os.path.isabs(name) else name)[: checks.MAX_NAME_CHARS] or name


class Model:
    def __init__(
        self,
        source: Source,
        *,
        weights: str,
        kv_type: str,
        threads: int | None,
        keep_kernels: bool,
        beside: "Model | None" = None,
    ) -> None:
        """`keep_kernels` keeps the compiled code for the next run.

        A model `beside` another shares its threads, which would otherwise spin on the cores that it needs.
        """
        for setting, value, known in (("weights", weights, [*WEIGHT_BITS]), ("kv_type", kv_type, KV_TYPES)):
            if value not in known:
                raise InvalidInput(
                    f"{setting} must be {', '.join(known[:-1])} or {known[-1]}, not {value!r:.40}"
                )
        if source.comes_quantised and WEIGHT_BITS[weights]:
            raise InvalidInput(
                f"weights must be original for {source.name}: a GGUF file is used as it was quantised"
            )
        self.source, self.name, self.weights, self.kv_type = source, source.name, weights, kv_type
        self.threads = (
            default_threads()
            if threads is None
            else checks.integer(threads, "threads", low=1, high=MAX_THREADS)
        )
        self.family = read_family(source)
        with source.declining():
            self.checkpoint = source.checkpoint()
            self._tokenizer, self.end_tokens = source.tokenizer, source.end_tokens
        self.suppressed_tokens = source.suppressed_tokens(self.family.vocabulary)
        self.has_tokenizer = self._tokenizer is not None
        self.kernels: Kernels = (
            beside.kernels.for_another_model()
            if beside
            else best_kernels(self.threads, write_cache=keep_kernels)
        )
        tensors = Weights(self.checkpoint, self.kernels, WEIGHT_BITS[weights])
        with source.declining():
            self._decoder = Decoder(self.family, tensors)
        self.resident_bytes = tensors.footprint.always_used
        """The weights that every token reads."""
        if isinstance(self.kernels, CompiledKernels):
            packing.pack(self.kernels, self.checkpoint)
        self._one_pass_at_a_time: threading.Lock = beside._one_pass_at_a_time if beside else threading.Lock()
        settings = xxhash.xxh3_64_hexdigest(json.dumps(self.family.config.used, sort_keys=True).encode())
        identity = f"weights={self.checkpoint.digest} settings={settings} kernels={self.kernels.version}"
        if source.comes_quantised:
            identity += GGUF_MARK
        if tensors.bits:
            identity += f" quantised={weights}"
        if kv_type == "int8":
            identity += f" rows={kv_type}"
        self.geometry = self.family.geometry(identity, kv_type, _label_of(self.name))

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ModelError(f"{self.name} has no tokenizer, so it takes only ids")
        return self._tokenizer

    @cached_property
    def template(self) -> "ChatTemplate":
        from sessionstore.engine.text.template import ChatTemplate

        return ChatTemplate(self.name, self.tokenizer, self.end_tokens)

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from sessionstore.engine.text.constraints import Vocabulary

        return Vocabulary(self.tokenizer, self.family.vocabulary, self.end_tokens)

    @property
    def session_metadata(self) -> dict[str, str | int]:
        """What a session remembers of the model."""
        return {
            "model": self.name,
            "vocabulary": self.family.vocabulary,
            "weights": self.weights,
            "kv_type": self.kv_type,
        }

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """A pass counts only if the weights' files were the same before it and after it."""
        with self._one_pass_at_a_time:
            self.checkpoint.was_touched()
            while True:
                logits = self._decoder.forward(chunks)
                if not self.checkpoint.was_touched():
                    return logits

    def cut(self, chunk: Chunk, count: int) -> Chunk:
        """What a pass over only the first tokens of this one would have left."""
        if count == len(chunk.tokens):
            return chunk
        with self._one_pass_at_a_time:
            after = {name: replay(count) for name, replay in chunk.replays.items()}
        return Chunk(chunk.tokens[:count], chunk.start, chunk.state, after=after)

    def require_same_weights(self) -> None:
        """Raises ModelError if they were overwritten. It does not wait for a pass, which checks them itself."""
        if self._one_pass_at_a_time.acquire(blocking=False):
            try:
                self.checkpoint.was_touched()
            finally:
                self._one_pass_at_a_time.release()
