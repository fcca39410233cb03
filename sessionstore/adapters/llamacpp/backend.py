"""llama.cpp's server as a back end for turns, with the store in front of its slots."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from sessionstore import Geometry, InvalidInput, Session, Store
from sessionstore.adapters.llamacpp import embedding, flags, media, probing, prompts, template
from sessionstore.adapters.llamacpp.endpoint import Attached, Endpoint
from sessionstore.adapters.llamacpp.generation import LlamaGeneration
from sessionstore.adapters.llamacpp.slots import LlamaSlot
from sessionstore.conversation.events import Emit
from sessionstore.conversation.history import History
from sessionstore.conversation.messages import Media
from sessionstore.conversation.prompts import Prompt, Settings, require_tokenisable, texts_in
from sessionstore.runtime.backend import Embeddings
from sessionstore.runtime.pool import SlotPool
from sessionstore.runtime.requests import Request
from sessionstore.store import pictures, tokens
from sessionstore.store.foreign import IMPORTED_ROLE

log = logging.getLogger(__name__)

MAX_OPTIONS_CHARS = 2**21


class LlamaBackend:
    kind = "llama.cpp"

    def __init__(self, endpoint: Endpoint, store: Store | None) -> None:
        self.endpoint, self.store = endpoint, store
        self._probing = threading.Lock()
        try:
            self._loaded = probing.facts_of(endpoint)
            self._take_up(self._loaded)
        except BaseException:
            endpoint.close()
            raise

    @property
    def name(self) -> str:
        return self.probed.facts.name

    @property
    def context(self) -> int:
        return self.probed.facts.context

    @property
    def geometry(self) -> Geometry:
        return self.probed.geometry

    @property
    def caches(self) -> bool:
        return self.probed.files is not None

    @property
    def takes_checkpoints(self) -> bool:
        return self.geometry.checkpointed

    @property
    def takes_pictures(self) -> bool:
        return "vision" in self.probed.facts.modalities

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        return self.probed.facts.sampling

    @property
    def session_metadata(self) -> Mapping[str, Any]:
        return {
            "model": str(self.endpoint.model_file or self.probed.facts.model_path),
            "llama_args": flags.of_model(self.endpoint.flags),
        }

    @property
    def least_state_bytes(self) -> int:
        return self.probed.facts.slots * self.context * self.geometry.bytes_per_token

    def keep_state_within(self, size: int) -> None:
        """llama-server's slots have a fixed size."""

    def refresh(self) -> None:
        """Notices a restart, a swapped model and changed adapters."""
        with self._probing:
            if (facts := probing.facts_of(self.endpoint)) != self.probed.facts:
                self._take_up(facts)

    def still_runs(self, probed: probing.Probed) -> bool:
        """A turn asks before it restores and before it saves. A server that we started need not be asked again."""
        if not self.endpoint.is_in_our_hands or probed.facts.has_changed_files:
            self.refresh()
        with self._probing:
            return self.probed is probed

    def _take_up(self, facts: probing.Facts) -> None:
        if facts.process != self._loaded.process:
            self._loaded = facts
        if facts.has_other_files_than(self._loaded) and self.endpoint.reload():
            facts = self._loaded = probing.facts_of(self.endpoint)
        if isinstance(self.endpoint, Attached):
            probing.require_no_prompt_cache(self.endpoint)
        if self.store is None:
            probed = probing.without_cache(facts, "saving is off")
        elif facts.has_other_files_than(self._loaded):
            # It computes with the old weights, the new ones or a mixture, and no digest describes those.
            probed = probing.without_cache(facts, "the model's file has changed; start llama-server again")
        else:
            probed = probing.probe(self.endpoint, facts)
        slots = [
            LlamaSlot(number, self.endpoint, probed.geometry, probed.files) for number in range(facts.slots)
        ]
        for slot in slots:  # Nobody knows whose rows they hold.
            slot.clear()
        if template.reads_the_clock(facts.template):
            log.info(
                "this chat template reads llama-server's clock, so conversations are computed again after midnight; "
                "they stay warm if --model names the GGUF file in place of --llama-server",
                extra={"notice": True},
            )
        self.abilities = template.abilities_of(self.endpoint, facts.template, facts.end_token)
        self.probed, self.slots = probed, SlotPool(slots, self.store)

    def why_unreadable(self, part: Media) -> str:
        return media.why_unreadable(part, self.probed.facts.modalities)

    def encode(self, text: str) -> list[int]:
        return self.endpoint.tokenize(text, add_special=False)

    def decode(self, ids: list[int]) -> str:
        return self.endpoint.detokenize(ids)

    def render(
        self, request: Request, history: History, settings: Settings, stored: Session | None
    ) -> Prompt:
        # They are encoded twice on their way to llama-server, which multiplies the memory that they take.
        if sum(map(len, texts_in([dict(request.options), dict(settings.others)]))) > MAX_OPTIONS_CHARS:
            raise InvalidInput(
                f"the fields beside the prompt have more than the limit of {MAX_OPTIONS_CHARS:,} characters"
            )
        probed = self.probed
        geometry = probed.geometry
        if isinstance(request.prompt, str):
            require_tokenisable([request.prompt], self.context, self.endpoint.tokenize)
            return Prompt(self.endpoint.tokenize(request.prompt), geometry)
        if request.prompt is not None:
            ids = tokens.unpack(tokens.pack(request.prompt))
            if pictures.is_picture(max(ids, default=0)):
                raise InvalidInput(f"token id {max(ids):,} is outside the vocabulary")
            return Prompt(ids, geometry)
        if any(message.role == IMPORTED_ROLE for message in history.messages):
            raise InvalidInput(
                f"session {history.name!r} begins with imported ids, which only the bundled engine can go on from"
            )
        return prompts.chat_prompt(self.endpoint, probed, self.abilities, request, history, settings)

    def start(self, request: Request, prompt: Prompt, emit: Emit) -> LlamaGeneration:
        return LlamaGeneration(request, prompt, emit, self)

    def embed(
        self, inputs: Sequence[str | list[int]], *, truncates: bool, cancel: threading.Event
    ) -> Embeddings:
        self.refresh()
        return embedding.embed(self.endpoint, self.context, inputs, truncates=truncates, cancel=cancel)

    def health(self) -> dict[str, Any]:
        self.refresh()
        probed = self.probed
        self.endpoint.call("/health")
        facts = {"slots": probed.facts.slots, "memory": {"conversations": len(self.slots.in_use)}}
        if probed.files:
            return facts | {"slot_version": probed.files.layout.version}
        return facts | {"detail": probed.why_no_cache}

    def close(self) -> None:
        self.endpoint.close()
