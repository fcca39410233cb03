"""What routes work with, and who is asking."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from sessionstore.chat.backend import Backend
from sessionstore.server.api.access import Gate
from sessionstore.server.api.bodies import BodyReader
from sessionstore.server.dispatcher import Dispatcher
from sessionstore.server.metrics import Metrics


@dataclass(frozen=True)
class Services:
    backend: Backend
    gate: Gate
    bodies: BodyReader
    metrics: Metrics
    dispatcher: Dispatcher


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Served = Annotated[Services, Depends(_services)]


async def _user(request: Request, services: Served) -> str:
    return services.gate.user(request.headers)


User = Annotated[str, Depends(_user)]
