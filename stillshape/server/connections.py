"""Bounds on connections that ask for nothing: how long they stay, and how many there are."""

import asyncio
import math
import time
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from stillshape import system
from stillshape.server import limits
from stillshape.server.errors import log

# Connections are accepted this many at a time, so that those past the limit are closed before descriptors run out.
ACCEPTED_AT_ONCE = 8
_SPARE_DESCRIPTORS = 128
_SECONDS_BETWEEN_WARNINGS = 60


class Connection(H11Protocol):
    """uvicorn times only the silence after a reply, and any byte stops that clock."""

    _idle_since = math.inf
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = time.monotonic()
        self._check_in(limits.HEADER_SECONDS)
        if len(self.connections) > _most_connections():
            idle = (each for each in self.connections if isinstance(each, Connection) and each._is_idle())
            min(idle, key=lambda each: each._idle_since)._drop()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        self._check_in(limits.KEEP_ALIVE_SECONDS + limits.HEADER_SECONDS)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _check_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._drop_if_idle)

    def _drop_if_idle(self) -> None:
        if self._is_idle() or self.transport.is_closing():  # closing waits for ever for a client that does not read
            self._drop()
        else:
            self._check_in(limits.STALL_SECONDS)

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _drop(self) -> None:
        self.connections.discard(self)
        self.transport.abort()


def _most_connections() -> int:
    if (allowed := system.most_descriptors()) is None:
        return limits.CONNECTIONS
    return min(limits.CONNECTIONS, max(allowed - _SPARE_DESCRIPTORS, allowed // 4))


class AcceptFailures:
    """An event loop's exception handler. asyncio's own logs a traceback for each connection that it cannot take."""

    def __init__(self) -> None:
        self._warned_at = -math.inf

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "socket" not in context or not isinstance(error := context.get("exception"), OSError):
            loop.default_exception_handler(context)
        elif time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("cannot accept connections for now: %s. `ulimit -n` raises the limit", error.strerror)
