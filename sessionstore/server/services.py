"""What routes work with, and who is asking."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response

from sessionstore import InvalidInput, SessionSummary, Store
from sessionstore.conversation.messages import Message
from sessionstore.runtime import requests
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.registry import OfferedModel, Registry
from sessionstore.runtime.requests import Sampling
from sessionstore.server import replies
from sessionstore.server.access import Gate
from sessionstore.server.bodies import BodyReader
from sessionstore.server.dispatcher import Dispatcher, RunningTurn, StatedSampling
from sessionstore.server.errors import Refusal
from sessionstore.server.metrics import Metrics
from sessionstore.server.replies import Dialect, Framing, TurnResponse

Outcome = TypeVar("Outcome")

LONGEST_KEEP_SECONDS = 3600.0
"""Among several users, one may keep a model loaded for this long, or for the operator's own time if that is longer."""
_USUAL_TOP_LOGPROBS, _MOST_LOGPROBS = 20, 200_000  # A whole answer is held in memory.


@dataclass(frozen=True)
class Services:
    registry: Registry
    store: Store | None
    """None with --no-save."""
    gate: Gate
    bodies: BodyReader
    metrics: Metrics
    dispatcher: Dispatcher
    policy: requests.Policy
    model: OfferedModel
    """The one that a request has chosen with `on`."""
    keep_seconds: float | None = None

    def on(
        self, name: object, *, embeds: bool | None = False, keep_seconds: float | None = None
    ) -> "Services":
        """For a request that names this model, and needs one that `embeds`, one that does not, or either."""
        model, idle = self.registry.find(name, embeds=bool(embeds)), self.registry.budget.idle_seconds
        if embeds not in (None, model.offer.description.embeds) and model.offer.options.llama_server is None:
            cause = (
                "does not support embeddings"
                if embeds
                else "makes only embeddings, and does not support chat"
            )
            raise Refusal(400, "wrong_kind_of_model", f"{model.name} {cause}", "model")
        if keep_seconds is not None and idle is not None and self.gate.needs_key():
            keep_seconds = min(keep_seconds, max(idle, LONGEST_KEEP_SECONDS))
        return replace(self, model=model, keep_seconds=keep_seconds)

    def on_session(self, session: SessionSummary | None, name: object) -> "Services":
        """A session goes on with its own model, unless the request names another."""
        return self.on(self.registry.for_session(session).name if session and not name else name)

    def sampling(self, usual: Mapping[str, Any] = {"temperature": 1.0}, /, **given: Any) -> Sampling:
        """What a request leaves out is the model's own default, or else the `usual` one of its API."""
        stated = {name: value for name, value in given.items() if value not in (None, (), [])}
        return StatedSampling(usual=usual, stated=stated).under(self.model.sampling_defaults)

    def with_system(self, request: requests.Request) -> requests.Request:
        """The model's own system prompt goes before a conversation that brings none."""
        session, system = request.session, self.model.offer.system
        is_whole = session is None or (session.history is not None and not session.history.messages)
        if system and is_whole and request.messages and request.messages[0].role != "system":
            return replace(request, messages=[Message.of("system", system), *request.messages])
        return request

    def answer(
        self, http: Request, request: requests.Request, dialect: Dialect, framing: Framing = replies.EVENTS
    ) -> Response:
        rivals, tokens = request.logprobs or 0, request.sampling.max_tokens
        if (
            rivals > _USUAL_TOP_LOGPROBS
            and rivals * (self.model.context if tokens is None else tokens) > _MOST_LOGPROBS
        ):
            raise InvalidInput(
                f"with top_logprobs over {_USUAL_TOP_LOGPROBS}, it times max_tokens must be at most {_MOST_LOGPROBS:,}"
            )
        request = replace(
            self.with_system(request), served_as=self.model.name if self.registry.has_several else None
        )
        return TurnResponse(self._start(http, request), dialect, framing)

    async def call(
        self, http: Request, user: str, job: Callable[[Backend, threading.Event], Outcome]
    ) -> Outcome:
        """Run a job on the model within the limits of a turn. Its event is set if the client goes away."""
        request = requests.Request(sampling=Sampling(), user=user)
        outcome: Outcome = await replies.outcome_of(
            self._start(http, request, lambda backend: job(backend, request.cancel)), http.receive
        )
        return outcome

    async def ask(self, http: Request, user: str, job: Callable[[Backend], Outcome]) -> Outcome:
        """A job that computes nothing needs a place in the queue only if its model must be loaded, or is to go."""
        found = await asyncio.to_thread(
            self.registry.run_if_loaded, self.model, lambda backend: [job(backend)], gives_way=True
        )
        return found[0] if found else await self.call(http, user, lambda backend, _: job(backend))

    def _start(
        self, http: Request, request: requests.Request, job: Callable[[Backend], Any] | None = None
    ) -> RunningTurn:
        return self.dispatcher.start(
            RunningTurn(request, self.gate.recheck(http.headers), self.model, self.keep_seconds, job)
        )


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Served = Annotated[Services, Depends(_services)]


async def _user(request: Request, services: Served) -> str:
    return services.gate.user(request.headers)


User = Annotated[str, Depends(_user)]


async def kept_store(services: Served, _: User) -> Store:
    if services.store is None:
        raise Refusal(400, "saving_off", "this server runs with --no-save, so it keeps no sessions")
    return services.store


Kept = Annotated[Store, Depends(kept_store)]
