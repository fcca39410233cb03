"""Run the app on a socket until SIGTERM or Ctrl-C, with a bound on its connections and on their waits."""

import asyncio
import ipaddress
import resource
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from sessionstore import StoreError

MAX_CONNECTIONS = 192
HEADER_SECONDS = 10
UNREAD_ANSWER_SECONDS = 60
ACCEPTED_AT_ONCE = 8

_FILES_FOR_THE_STORE = 128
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


class Connections:
    """At the limit, a new connection replaces the one that has kept the server waiting longest for a request.

    So silent connections and stalled uploads never lock anyone out.
    """

    def __init__(self) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = MAX_CONNECTIONS
        if files != resource.RLIM_INFINITY:
            self._limit = min(MAX_CONNECTIONS, max(files // 4, files - 2 * _FILES_FOR_THE_STORE))
        self._transports: dict[object, asyncio.Transport] = {}
        self._awaited: dict[object, None] = {}  # The clients whose request has not all arrived, oldest first.
        self._deadlines: dict[object, asyncio.TimerHandle] = {}

    def protocol(self) -> type[asyncio.Protocol]:
        """uvicorn's HTTP, which tells this of each connection through asyncio's own callbacks."""
        connections = self

        class Protocol(H11Protocol):
            def connection_made(self, transport: Any) -> None:
                super().connection_made(transport)
                self.peer = (transport.get_extra_info("peername") or (id(self),))[:2]
                connections._opened(self.peer, transport)

            def connection_lost(self, exc: Exception | None) -> None:
                connections._closed(self.peer)
                super().connection_lost(exc)

            def pause_writing(self) -> None:
                super().pause_writing()
                connections._set_deadline(self.peer, UNREAD_ANSWER_SECONDS)

            def resume_writing(self) -> None:
                super().resume_writing()
                if self.peer not in connections._awaited:
                    connections._set_deadline(self.peer, None)

        return Protocol

    def around(self, app: ASGIApp) -> ASGIApp:
        """The app, which tells this when a request has arrived and when it is answered."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await app(scope, receive, send)
            peer, headers = scope["client"], Headers(scope=scope)

            async def receive_body() -> Message:
                message = await receive()
                if not message.get("more_body"):
                    self._awaited.pop(peer, None)
                return message

            self._set_deadline(peer, None)  # A body has deadlines of its own.
            if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
                self._awaited.pop(peer, None)
            try:
                await app(scope, receive_body, send)
            finally:
                self._await_request(peer, UNREAD_ANSWER_SECONDS)

        return watched

    def _opened(self, peer: object, transport: asyncio.Transport) -> None:
        self._transports[peer] = transport
        self._await_request(peer, HEADER_SECONDS)
        if len(self._transports) > self._limit:
            self._drop(next(iter(self._awaited)))

    def _await_request(self, peer: object, seconds: float) -> None:
        if peer in self._transports:
            self._awaited[peer] = None
            self._set_deadline(peer, seconds)

    def _set_deadline(self, peer: object, seconds: float | None) -> None:
        if earlier := self._deadlines.pop(peer, None):
            earlier.cancel()
        if seconds is not None and peer in self._transports:
            self._deadlines[peer] = asyncio.get_running_loop().call_later(seconds, self._drop, peer)

    def _drop(self, peer: object) -> None:
        self._transports[peer].abort()
        self._closed(peer)

    def _closed(self, peer: object) -> None:
        self._transports.pop(peer, None)
        self._awaited.pop(peer, None)
        self._set_deadline(peer, None)
