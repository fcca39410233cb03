"""What routes work with, and who is asking."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from sessionstore import Store
from sessionstore.server.api.access import Gate
from sessionstore.server.api.answers import Answer
from sessionstore.server.api.bodies import Options
from sessionstore.server.dispatcher import Dispatcher
from sessionstore.server.errors import unsupported
from sessionstore.server.metrics import Metrics
from sessionstore.server.turn import Backend, Turn


@dataclass(frozen=True)
class Services:
    backend: Backend
    store: Store | None
    gate: Gate
    metrics: Metrics
    dispatcher: Dispatcher

    def answer(
        self, request: Request, user: str, options: Options, fields: dict[str, Any], **subject: Any
    ) -> Answer:
        """Start a turn on `messages`, a `prompt` or a `session`."""
        for name in ("n", "best_of", "n_cmpl"):
            if fields.get(name, 1) != 1:
                raise unsupported(name, "a request gets one reply")
        turn = Turn(
            user,
            options.sampling(),
            fields,
            thinking=options.thinking(),
            save=options.save,
            is_allowed=self.gate.recheck(request.headers),
            **subject,
        )
        self.dispatcher.start(turn)
        return Answer(turn, options, self.backend.name)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Served = Annotated[Services, Depends(_services)]


async def _user(request: Request, services: Served) -> str:
    return services.gate.user(request.headers)


User = Annotated[str, Depends(_user)]
