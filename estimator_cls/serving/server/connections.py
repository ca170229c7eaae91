"""Accepts REST connections, and drops those that send no request or that crowd others out."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

__all__ = ["HEADER_SECONDS", "Connections", "most_connections"]

# For a connection's first request to arrive, and for each later one.
HEADER_SECONDS, _KEEP_ALIVE_SECONDS = 30.0, 75.0
_MOST_CONNECTIONS = 4096
_PAUSE_SECONDS = 0.05

_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def most_connections() -> int:
    """How many each port keeps open, so that descriptors are left for loading models."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_CONNECTIONS if limit < 0 else min(limit * 3 // 8, _MOST_CONNECTIONS)


class Connections:
    """The open connections of one port. aiohttp has no limit on their number or their headers."""

    def __init__(self, handler: _Handler) -> None:
        self._handler, self._most = handler, most_connections()
        # When each has to have sent a request. It is None while one is answered.
        self._deadlines: dict[asyncio.BaseTransport, float | None] = {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer a request, and stop its connection's clock meanwhile."""
        if transport := request.transport:
            self._deadlines[transport] = None
        try:
            return await self._handler(request)
        finally:
            if transport:
                self._deadlines[transport] = time.monotonic() + _KEEP_ALIVE_SECONDS

    async def serve(self, listener: socket.socket, server: web.Server) -> None:
        """Hand the listener's connections to `server` until cancelled, and then close it."""
        listener.setblocking(False)
        with listener:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._accept(listener, server))
                tasks.create_task(self._sweep())

    async def _accept(self, listener: socket.socket, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                with contextlib.ExitStack() as until_served:
                    until_served.enter_context(connection)
                    while not self._make_room():
                        await asyncio.sleep(_PAUSE_SECONDS)
                    transport, _ = await loop.connect_accepted_socket(server, connection)
                    until_served.pop_all()
            except OSError:  # The client has left, or something else took the descriptors.
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                self._deadlines.setdefault(transport, time.monotonic() + HEADER_SECONDS)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(min(HEADER_SECONDS, 1))
            self._drop(time.monotonic())

    def _drop(self, due: float) -> None:
        for transport, deadline in list(self._deadlines.items()):
            if (
                deadline is not None
                and deadline <= due
                and isinstance(transport, asyncio.Transport)
            ):
                transport.abort()
            if transport.is_closing():
                del self._deadlines[transport]

    def _make_room(self) -> bool:
        """Drop closed connections and, if that is not enough, the waiting one that is due first."""
        if len(self._deadlines) >= self._most:
            self._drop(0)
        if len(self._deadlines) >= self._most:
            self._drop(min(filter(None, self._deadlines.values()), default=0))
        return len(self._deadlines) < self._most
