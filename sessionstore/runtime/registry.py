"""The models of one server: which are loaded, within one budget of memory, and whose turn it is.

A request for a loaded model goes in at once. One for another model waits until enough of the loaded ones are idle.
Those keep taking requests for a while, and their clients get a moment to ask again, so that two clients do not swap at
every request. After that the waiting request goes first.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sessionstore import SessionSummary, Store, StoreError
from sessionstore.common import large_inputs
from sessionstore.common.paths import is_gone
from sessionstore.common.units import format_size
from sessionstore.conversation.history import has_no_model
from sessionstore.errors import LoadCancelled, LoadFailed, ModelNotFound
from sessionstore.runtime import loading
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.offers import Offer, key_of
from sessionstore.runtime.requests import SERVED_AS

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")

PATIENCE_SECONDS = 10.0
"""How long a loaded model goes on taking requests while another waits, or three times its own load if that is more."""
LINGER_SECONDS = 1.0
RETRY_SECONDS = 30.0
"""A model that has failed to load is refused for so long, since each try may unload others."""
_LEAST_REQUESTS_A_LOAD = 2
_CHECK_SECONDS = 0.05


@dataclass(frozen=True)
class Budget:
    memory: int | None = None
    """With one model it bounds the conversations, and with several the weights too. None is the free memory."""
    max_models: int | None = None
    idle_seconds: float | None = None


@dataclass(eq=False)
class OfferedModel:
    offer: Offer
    name: str
    context: int
    sampling_defaults: Mapping[str, Any]
    takes_pictures: bool
    least_bytes: int
    """Its weights and one whole context. Like the four before it, this is an estimate until it has been loaded."""
    backend: Backend | None = None
    is_loading: bool = False
    loads: int = 0
    load_seconds: float = 0.0
    loaded_at: float = 0.0
    failure: str = ""
    failed_at: float = -math.inf
    users: int = 0
    """The jobs that are running on it."""
    chores: int = 0
    """Those of them that are no request, and soon end or give way."""
    served: int = 0
    """Requests since it was loaded."""
    used_at: float = 0.0
    wanted_until: dict[str, float] = field(default_factory=dict)
    """By user. It stays for the longest of these wishes, unless its room is needed."""

    @property
    def is_busy(self) -> bool:
        return self.users > self.chores

    @property
    def expires_at(self) -> float:
        return max(self.wanted_until.values(), default=0.0)

    @property
    def state(self) -> str:
        if self.backend:
            return "loaded"
        return "loading" if self.is_loading else "failed" if self.failure else "unloaded"


@dataclass(eq=False)
class _Wait:
    model: OfferedModel
    since: float


class Registry:
    def __init__(
        self,
        offers: Sequence[Offer],
        store: Store | None,
        budget: Budget,
        on_first_load: Callable[[OfferedModel, Backend], object] = lambda *_: None,
    ) -> None:
        self.models = [_unloaded(offer) for offer in offers]
        self.has_several = len(offers) > 1
        self.budget, self._store, self._on_first_load = budget, store, on_first_load
        self.memory = loading.free_memory() if budget.memory is None else budget.memory
        self._waits: list[_Wait] = []
        self._is_changing = self._is_closed = False
        self._changed = threading.Condition()

    # Finding a model

    def find(self, name: object, *, embeds: bool | None = False) -> OfferedModel:
        """With one model, any name is answered. With several, no name means the first of the wanted kind."""
        if not self.has_several:
            return self.models[0]
        if name is None or (isinstance(name, str) and not name.strip()):
            return next(
                (each for each in self.models if each.offer.description.embeds == embeds), self.models[0]
            )
        if model := self.named(name):
            return model
        raise ModelNotFound(f"model {name!r:.100} not found; this server offers {self.names}")

    def named(self, name: object) -> OfferedModel | None:
        return next(
            (each for each in self.models if isinstance(name, str) and key_of(each.name) == key_of(name)),
            None,
        )

    def of_session(self, session: SessionSummary) -> OfferedModel | None:
        """Several offers may share one file."""
        if has_no_model(session):
            return self.find(None)
        same = [each for each in self.models if each.offer.options.model == session.metadata.get("model")]
        named = [each for each in self.models if each.name == session.metadata.get(SERVED_AS)]
        return next(iter([each for each in same if each in named] or same or named), None)

    def for_session(self, session: SessionSummary) -> OfferedModel:
        if model := self.of_session(session) if self.has_several else self.models[0]:
            return model
        raise ModelNotFound(
            f"session {session.name!r} was last run with {session.model}, which is not offered here; "
            f"to move it, name one of {self.names}"
        )

    @property
    def names(self) -> str:
        return ", ".join(model.name for model in self.models)

    # Using one

    def run(
        self,
        model: OfferedModel,
        job: Callable[[Backend], Outcome],
        *,
        user: str = "",
        cancel: threading.Event | None = None,
        keep_seconds: float | None = None,
    ) -> Outcome:
        """Wait until the model is loaded, and keep it so while the job runs, and for `keep_seconds` after."""
        self._admit(model, cancel or threading.Event())
        try:
            assert model.backend
            return job(model.backend)
        finally:
            with self._changed:
                model.used_at = time.monotonic()
                self.keep(model, user, keep_seconds)
                self._release(model)

    def load_unasked(self, model: OfferedModel, cancel: threading.Event) -> None:
        """It has no client yet, for whom another model would have to wait."""
        self._admit(model, cancel)
        with self._changed:
            model.served -= 1
            self._release(model)

    def run_if_loaded(
        self, model: OfferedModel, job: Callable[[Backend], Outcome], *, gives_way: bool = False
    ) -> Outcome | None:
        """For chores, which count as no use of it. One that `gives_way` is not run while the model's room is wanted."""
        with self._changed:
            first = self._next_to_load() if gives_way else None
            if model.backend is None or (first and model in self._in_the_way_of(first.model)):
                return None
            model.users, model.chores = model.users + 1, model.chores + 1
        try:
            return job(model.backend)
        finally:
            with self._changed:
                model.chores -= 1
                self._release(model)

    def keep(self, model: OfferedModel, user: str, seconds: float | None) -> None:
        """Each user's wish replaces only their own."""
        seconds = self.budget.idle_seconds if seconds is None else seconds
        with self._changed:
            now = time.monotonic()
            others = {other: until for other, until in model.wanted_until.items() if other and until > now}
            model.wanted_until = others | {user: now + (math.inf if seconds is None else seconds)}

    def _release(self, model: OfferedModel) -> None:
        model.users -= 1
        self._changed.notify_all()

    def _admit(self, model: OfferedModel, cancel: threading.Event) -> None:
        with self._changed:
            if not model.backend:  # This comes before any other model is unloaded for it.
                self._require_loadable(model)
            wait = _Wait(model, time.monotonic())
            self._waits.append(wait)
            try:
                while not (model.backend and self._may_enter(wait)):
                    if not model.backend and model.failed_at > wait.since - RETRY_SECONDS:
                        raise LoadFailed(model.failure)
                    if cancel.is_set() or self._is_closed:
                        raise LoadCancelled(f"the request ended while it waited for {model.name}")
                    if wait is self._next_to_load() and not self._is_changing:
                        self._swap_if_ready(wait)
                    self._changed.wait(_CHECK_SECONDS)
                model.users, model.served = model.users + 1, model.served + 1
            finally:
                self._waits.remove(wait)
                self._changed.notify_all()

    # Taking turns

    def _next_to_load(self) -> _Wait | None:
        return next(
            (wait for wait in self._waits if not wait.model.backend and not wait.model.is_loading), None
        )

    def _may_enter(self, wait: _Wait) -> bool:
        """Whoever has waited for this load goes in."""
        first = self._next_to_load()
        is_later = first is not None and max(first.since, wait.model.loaded_at) < wait.since
        return not (first and is_later and self._must_give_way(wait.model, first))

    def _must_give_way(self, model: OfferedModel, wait: _Wait) -> bool:
        if wait is not self._next_to_load() or model not in self._in_the_way_of(wait.model):
            return False
        waited = time.monotonic() - max(wait.since, model.loaded_at)
        return model.served >= _LEAST_REQUESTS_A_LOAD and waited > max(
            PATIENCE_SECONDS, 3 * model.load_seconds
        )

    def _in_the_way_of(self, wanted: OfferedModel) -> list[OfferedModel]:
        """The least recently used idle ones go first, and then the busy ones that were loaded first."""
        staying = sorted(
            self._loaded, key=lambda each: (each.is_busy, each.loaded_at if each.is_busy else each.used_at)
        )
        going: list[OfferedModel] = []
        while staying and not self._fit([*staying, wanted]):
            going.append(staying.pop(0))
        for model in going[-2::-1]:  # A large one that had to go may have left room for these.
            if self._fit([*staying, model, wanted]):
                staying.append(model)
                going.remove(model)
        return going

    def _fit(self, models: Sequence[OfferedModel]) -> bool:
        is_few_enough = self.budget.max_models is None or len(models) <= self.budget.max_models
        return is_few_enough and sum(model.least_bytes for model in models) <= self.memory

    def _can_go(self, model: OfferedModel, wait: _Wait) -> bool:
        if model.users or any(other.model is model and self._may_enter(other) for other in self._waits):
            return False
        # If it was still at work when this request came, it has a client of its own, who may be about to ask again.
        lingers = model.served and wait.since < model.used_at > time.monotonic() - LINGER_SECONDS
        return not lingers or self._must_give_way(model, wait)

    @property
    def _loaded(self) -> list[OfferedModel]:
        return [model for model in self.models if model.backend]

    # Loading and unloading

    def _require_loadable(self, model: OfferedModel) -> None:
        about, memory, place = model.offer.description, self.budget.memory, model.offer.options.model or ""
        if self.has_several and memory is not None and about.weights_bytes >= memory:
            cause = (
                f"its weights take {format_size(about.weights_bytes)}, and --memory is {format_size(memory)}"
            )
        elif is_gone(place):
            cause = f"{place} is gone"
        else:
            return
        model.failure = f"{model.name} did not load: {cause}"
        raise LoadFailed(model.failure)

    def _swap_if_ready(self, wait: _Wait) -> None:
        """It happens on a thread of its own, so that the request can still be cancelled."""
        going = self._in_the_way_of(wait.model)
        if all(self._can_go(model, wait) for model in going):
            self._is_changing = wait.model.is_loading = True
            arguments = self._taken_from(going), wait.model
            threading.Thread(target=self._change, args=arguments, name="sessionstore-models").start()

    def unload_idle(self) -> None:
        with self._changed:
            wanted, now = {wait.model for wait in self._waits}, time.monotonic()
            going = [
                each
                for each in self._loaded
                if not each.users and each not in wanted and each.expires_at <= now
            ]
            if self._is_changing or not going:
                return
            self._is_changing, backends = True, self._taken_from(going)
        self._change(backends, None)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(
                lambda: not self._is_changing and not any(each.users for each in self.models)
            )
            backends = self._taken_from(self._loaded)
        for backend in backends:
            backend.close()

    def _taken_from(self, models: Sequence[OfferedModel]) -> list[Backend]:
        backends = [model.backend for model in models if model.backend]
        for model in models:
            log.info("unloading %s", model.name)
            model.backend = None
        return backends

    def _change(self, going: list[Backend], coming: OfferedModel | None) -> None:
        try:
            if going:
                while going:  # Nothing may refer to them by the time of the collection.
                    with contextlib.suppress(StoreError, OSError):
                        going.pop().close()
                large_inputs.release_memory()
            if coming:
                self.load(coming)
        except Exception as error:  # Whatever it is, it must not harm the other models.
            if coming:
                log.warning("%s did not load: %s", coming.name, error, extra={"notice": True})
                coming.failure, coming.failed_at = f"{coming.name} did not load: {error}", time.monotonic()
        finally:
            self._share_memory()
            with self._changed:
                self._is_changing = False
                if coming:
                    coming.is_loading = False
                self._changed.notify_all()

    def load(self, model: OfferedModel) -> None:
        """Others may call it only before anything is served."""
        began, offer, memory = time.monotonic(), model.offer, self.budget.memory
        if self.has_several and memory is not None:
            memory -= offer.description.weights_bytes
        self._share_memory(model)
        backend = offer.options.start(
            None if offer.description.embeds else self._store, serves=True, memory=memory
        )
        model.name, model.context, model.failure = offer.name or backend.name, backend.context, ""
        model.sampling_defaults = {**backend.sampling_defaults, **offer.sampling}
        model.takes_pictures = backend.takes_pictures
        model.least_bytes = offer.description.weights_bytes + backend.least_state_bytes
        if not model.loads:
            with contextlib.suppress(StoreError):  # Its first request meets the same error.
                self._on_first_load(model, backend)
        with self._changed:
            model.loaded_at = model.used_at = time.monotonic()
            model.load_seconds, model.loads, model.served = model.loaded_at - began, model.loads + 1, 0
            model.backend, model.wanted_until = backend, {}
            self.keep(model, "", None)

    def _share_memory(self, coming: OfferedModel | None = None) -> None:
        """What the budget has left goes in equal parts to the conversations of the loaded models."""
        models = [*self._loaded, *filter(None, [coming])]
        spare = max(0, self.memory - sum(model.least_bytes for model in models))
        for model in models if self.has_several else ():
            if backend := model.backend:
                backend.keep_state_within(backend.least_state_bytes + spare // len(models))


def _unloaded(offer: Offer) -> OfferedModel:
    about = offer.description
    context = offer.options.context or about.context
    sampling, least = {**about.sampling, **offer.sampling}, about.weights_bytes + context * about.token_bytes
    return OfferedModel(
        offer,
        offer.name or "llama.cpp",
        context,
        sampling,
        "--mmproj" in (offer.options.llama_args or ""),
        least,
    )
