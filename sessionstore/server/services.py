"""What routes work with, and who is asking."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from sessionstore import InvalidInput, Store
from sessionstore.runtime import requests
from sessionstore.runtime.backend import Backend
from sessionstore.runtime.requests import Sampling
from sessionstore.server.access import Gate
from sessionstore.server.bodies import BodyReader
from sessionstore.server.dispatcher import Dispatcher
from sessionstore.server.errors import Refusal
from sessionstore.server.metrics import Metrics
from sessionstore.server.replies import Dialect, TurnResponse

_USUAL_TOP_LOGPROBS, _MOST_LOGPROBS = 20, 200_000  # A whole answer is held in memory.


@dataclass(frozen=True)
class Services:
    backend: Backend
    store: Store | None
    """None with --no-save."""
    gate: Gate
    bodies: BodyReader
    metrics: Metrics
    dispatcher: Dispatcher
    policy: requests.Policy

    def sampling(self, **given: Any) -> Sampling:
        """What a request leaves out is the model's own default, or else the APIs'."""
        stated = {name: value for name, value in given.items() if value is not None}
        return Sampling(**{"temperature": 1.0, **self.backend.sampling_defaults, **stated})

    def answer(self, http: Request, request: requests.Request, dialect: Dialect) -> Response:
        rivals, tokens = request.logprobs or 0, request.sampling.max_tokens
        if (
            rivals > _USUAL_TOP_LOGPROBS
            and rivals * (self.backend.context if tokens is None else tokens) > _MOST_LOGPROBS
        ):
            raise InvalidInput(
                f"with top_logprobs over {_USUAL_TOP_LOGPROBS}, it times max_tokens must be at most {_MOST_LOGPROBS:,}"
            )
        return TurnResponse(self.dispatcher.start(request, self.gate.recheck(http.headers)), dialect)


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
