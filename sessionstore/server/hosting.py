"""Run the app on a socket until SIGTERM or Ctrl-C."""

import ipaddress
import signal
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from sessionstore import StoreError
from sessionstore.server.connections import ACCEPTED_AT_ONCE, Connections

_SECONDS_FOR_SLOW_CLIENTS = 2


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is told at once. It listens only when the server is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host.strip("[]"), port, proto=socket.IPPROTO_TCP
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise StoreError(f"cannot listen on {host}, port {port}: {error}") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(app: FastAPI, listener: socket.socket, announce: Callable[[str], object]) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            listener.listen(socket.SOMAXCONN)  # asyncio takes its one number for the kernel's queue too.
            host, port = listener.getsockname()[:2]
            announce(f"http://{f'[{host}]' if ':' in host else host}:{port}")

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await app.state.services.dispatcher.finish()
            await super().shutdown(sockets)

    # uvicorn raises the signal again once it has shut down, which would skip the caller's clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    connections = Connections()
    config = uvicorn.Config(
        connections.around(app),
        http=connections.protocol(),
        ws="none",
        backlog=ACCEPTED_AT_ONCE,
        proxy_headers=False,
        log_level="error",  # It would warn of each malformed request.
        access_log=False,  # Paths hold the names of sessions.
        server_header=False,
        timeout_graceful_shutdown=_SECONDS_FOR_SLOW_CLIENTS,
    )
    Server(config).run([listener])
