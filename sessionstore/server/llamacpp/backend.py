"""The back end that puts the store in front of llama.cpp's server."""

import asyncio
import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx

from sessionstore import Geometry, Plane, Reason, Store, StoreError, tokens
from sessionstore.adapters.llamacpp import probing, prompts
from sessionstore.adapters.llamacpp.endpoint import (
    TIMEOUT,
    Endpoint,
    Rejected,
    Unreachable,
    answer_of,
    reaching,
)
from sessionstore.adapters.llamacpp.slots import SlotCache, Slots
from sessionstore.engine import Reuse, Sampling
from sessionstore.results import DEFAULT_USER, Message
from sessionstore.server import thoughts
from sessionstore.server.errors import Refusal
from sessionstore.server.llamacpp import requests, sessions
from sessionstore.server.llamacpp.replies import Reply
from sessionstore.server.llamacpp.requests import LlamaRequest
from sessionstore.server.seating import Seating, continued_tokens
from sessionstore.server.turn import Accepted, Footprint, Outcome, Turn

log = logging.getLogger(__name__)

_STATELESS = Geometry("llama.cpp, without state", [Plane("none", ())])


@dataclass(eq=False)
class _Slot:
    number: int
    user: str | None = None
    ids: list[int] = field(default_factory=list)
    """What the slot is known to hold for that user."""
    busy: bool = False
    erasures: int = 0
    """The store's count when the slot was last known to hold nothing deleted."""


@dataclass
class _Running:
    """One process of llama-server with one model."""

    facts: probing.Facts
    probed: SlotCache | str
    """Its cache, or why it has none."""
    slots: list[_Slot]

    @property
    def cache(self) -> SlotCache | None:
        return None if isinstance(self.probed, str) else self.probed

    @property
    def why_no_cache(self) -> str:
        return self.probed if isinstance(self.probed, str) else ""

    @property
    def geometry(self) -> Geometry:
        return self.cache.geometry if self.cache else _STATELESS


class LlamaBackend:
    def __init__(self, endpoint: Endpoint, store: Store | None) -> None:
        self._endpoint, self._store = endpoint, store
        self._seating: Seating[_Slot] = Seating(lambda slot: setattr(slot, "busy", False))
        self._client = httpx.AsyncClient(
            headers=endpoint.headers | {"Connection": "close"}, timeout=TIMEOUT, trust_env=False
        )
        self._probing = threading.Lock()
        try:
            self._running = self._probe(probing.facts_of(endpoint))
        except BaseException:
            endpoint.close()
            raise

    @property
    def name(self) -> str:
        return self._running.facts.name

    @property
    def context(self) -> int:
        return self._running.facts.context

    @property
    def geometry(self) -> Geometry | None:
        return self._running.cache.geometry if self._running.cache else None

    async def run(self, turn: Turn) -> Outcome:
        with _as_refusals():
            running = await asyncio.to_thread(self._current)
            request = await asyncio.to_thread(
                requests.prepare, self._endpoint, self._store, turn, self.context
            )
            turn.footprint = Footprint(running.geometry, request.ids, had_session=request.session is not None)
            turn.emit(Accepted())
            async with self._seating.seat(turn, partial(self._free_slot, turn.user, request.ids)) as slot:
                if slot is None:
                    return Outcome.never_ran(len(request.ids))
                running, reuse = await asyncio.to_thread(self._restore, running, slot, turn.user, request)
                reply = Reply()
                body = request.body | {"id_slot": slot.number, "cache_prompt": reuse.tokens > 0}
                relay = asyncio.ensure_future(
                    reply.relay(self._client, self._endpoint.url + request.path, body, turn)
                )
                await turn.unless_cancelled(relay)
                relay.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await relay
                return await asyncio.to_thread(self._save, running, slot, turn, request, reuse, reply)

    async def prompt_ids(self, messages: list[Message]) -> list[int]:
        return prompts.chat_ids(self._endpoint, {"messages": prompts.guarded(self._endpoint, messages)})

    async def share(self, ids: list[int], on_prefill: Callable[[int, int], object]) -> None:
        assert self._running.cache is not None
        on_prefill(0, len(ids))
        Slots(self._endpoint).compute(0, ids, reuse=False)
        self._running.cache.keep(0, ids, len(ids), DEFAULT_USER, shared=True)

    async def forget_erased(self) -> None:
        for slot in self._running.slots:
            if self._store and slot.user and not slot.busy and slot.erasures != self._store.erasures():
                async with self._seating.seat(Turn(slot.user, Sampling()), partial(_claim, slot)):
                    with contextlib.suppress(Unreachable):  # its slots died with it
                        await asyncio.to_thread(self._erase_if_deleted, self._running, slot)

    async def health(self) -> dict[str, Any]:
        try:
            running = await asyncio.to_thread(self._current)
            with reaching(self._endpoint.url):  # through the client that relays replies, which this warms
                answer_of(await self._client.get(f"{self._endpoint.url}/health"))
        except StoreError as error:
            return {"status": "down", "backend": "llama.cpp", "caching": False, "detail": str(error)}
        facts = {
            "model": self.name,
            "backend": "llama.cpp",
            "slots": running.facts.slots,
            "caching": running.cache is not None,
        }
        return facts | (
            {"slot_version": running.cache.layout.version}
            if running.cache
            else {"detail": running.why_no_cache}
        )

    def close(self) -> None:
        self._endpoint.close()

    def _current(self) -> _Running:
        """Notices a restart, a swapped model and changed adapters.

        A turn asks before it tokenises, after it has waited for a slot, and before it saves.
        """
        with self._probing:
            if (facts := probing.facts_of(self._endpoint)) != self._running.facts:
                self._running = self._probe(facts)
            return self._running

    def _probe(self, facts: probing.Facts) -> _Running:
        found = probing.probe(self._endpoint, facts, self._store) if self._store else "saving is off"
        slots = [_Slot(number) for number in range(facts.slots)]
        for slot in slots:  # nobody knows whose rows they hold
            self._erase(slot)
        return _Running(facts, found, slots)

    def _free_slot(self, user: str, ids: list[int]) -> _Slot | None:
        """The one that holds most of this prompt, else the one that was used longest ago."""
        slots, wanted = self._running.slots, tokens.pack(ids)

        def merit(slot: _Slot) -> int:
            return continued_tokens(slot.ids, wanted) if slot.user == user else 0

        best = max((slot for slot in slots if not slot.busy), key=merit, default=None)
        if best:
            self._running.slots = sorted(slots, key=lambda slot: slot is best)
        return best and _claim(best)

    def _erase_if_deleted(self, running: _Running, slot: _Slot) -> None:
        if self._store and slot.user and (erasures := self._store.erasures()) != slot.erasures:
            cache = running.cache
            if (
                not cache
                or not slot.ids
                or self._store.match(cache.geometry, slot.ids, user=slot.user) < len(slot.ids)
            ):
                self._erase(slot)
            slot.erasures = erasures

    def _erase(self, slot: _Slot) -> None:
        slot.user, slot.ids = None, []
        if self._store:
            with contextlib.suppress(Rejected):  # it has no slot folder; its next prompt then reuses nothing
                Slots(self._endpoint).erase(slot.number)

    def _restore(
        self, before: _Running, slot: _Slot, user: str, request: LlamaRequest
    ) -> tuple[_Running, Reuse]:
        began, running = time.perf_counter(), self._current()
        if slot not in running.slots or running.facts.model_path != before.facts.model_path:
            raise Unreachable("llama-server was restarted while the request waited; send it again")
        self._erase_if_deleted(running, slot)
        if slot.user is not None and (slot.user != user or request.bypass):
            self._erase(slot)
        held = tokens.common_length(slot.ids, request.ids[:-1])
        diverged = held < min(len(slot.ids), len(request.ids) - 1)
        reuse = Reuse(
            held,
            "memory" if held else "none",
            0,
            Reason.NOT_STORED,
            request.bypass or running.why_no_cache or "the rest is new",
        )
        if diverged:
            reuse = dataclasses.replace(
                reuse,
                reason=Reason.DIVERGED,
                detail=f"the conversation differs from the slot's at position {held:,}",
            )
        slot.user, slot.ids = user, []  # unknown until it is saved
        if running.cache and not request.bypass:
            try:
                slot.erasures = running.cache.store.erasures()
                if hit := running.cache.restore(slot.number, request.ids[:-1], user, held):
                    source = "disk" if hit.length > held else reuse.source
                    reuse = Reuse(
                        max(held, hit.length), source, time.perf_counter() - began, hit.reason, hit.detail
                    )
            except Unreachable:
                raise
            except (StoreError, OSError) as error:  # a failing cache slows a reply down; it does not stop it
                log.warning("%s", error)
                reuse = Reuse(0, "none", 0, Reason.DAMAGED, str(error))
        return running, reuse

    def _save(
        self, running: _Running, slot: _Slot, turn: Turn, request: LlamaRequest, reuse: Reuse, reply: Reply
    ) -> Outcome:
        usage, timings = reply.last.get("usage", {}), reply.last.get("timings", {})
        prompt_tokens = usage.get("prompt_tokens", len(request.ids))
        cached = timings.get("cache_n", reply.last.get("prompt_progress", {}).get("cache", reuse.tokens))
        reuse = dataclasses.replace(reuse, tokens=cached, source=reuse.source if cached else "none")
        warning = request.bypass or (running.why_no_cache if self._store else "")
        if request.bypass:
            # A slot drops its rows when its adapters change, so they change back before the next restore.
            Slots(self._endpoint).compute(slot.number, request.ids[:1])
            self._erase(slot)
        elif running.cache and turn.save:
            try:
                if self._current() is not running:
                    raise StoreError("llama-server's model or adapters changed during the reply")
                most = len(request.ids) + usage.get("completion_tokens", request.body["max_tokens"])
                slot.ids, warning = running.cache.keep(slot.number, request.ids, most, turn.user)
            except (StoreError, OSError) as error:
                log.warning("%s", error)
                warning = str(error)
        elif usage:
            slot.ids = request.ids
        if self._store and turn.session and any(reply.message.values()) and turn.is_allowed():
            message = {"role": "assistant", "cache": turn.cache_report(prompt_tokens, reuse)} | reply.message
            ids = max(slot.ids, request.ids, key=len)
            message |= thoughts.mark(reply.message["content"], begun=False)
            messages = sessions.with_ends(request.messages, len(request.ids), message, len(ids))
            sessions.record(self._store, running.geometry, turn, request.session, ids, messages)
        extra = {"timings": timings} if timings else {}
        return Outcome(
            reply.finish_reason, prompt_tokens, usage.get("completion_tokens", 0), reuse, warning, extra
        )


def _claim(slot: _Slot) -> _Slot | None:
    if slot.busy:
        return None
    slot.busy = True
    return slot


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Refusal(502, "backend_unreachable", str(error)) from None
    except Rejected as error:  # a 401 there is about our key, not the client's
        raise Refusal(400 if error.status == 400 else 502, "backend_error", str(error)) from None
