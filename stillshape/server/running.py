"""Listening, and stopping without dropping anyone."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple

import uvicorn
import uvicorn.server
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stillshape import system
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.server import limits
from stillshape.server.app import build_app
from stillshape.server.connections import ACCEPTED_AT_ONCE, AcceptFailures, Connection
from stillshape.server.errors import log
from stillshape.server.gate import Access, Gate, is_loopback
from stillshape.server.models import ServiceSettings
from stillshape.server.service import Service

_LAST_WORDS_SECONDS = 2  # after the drain, for the errors to reach their clients


class Backend(NamedTuple):
    app: ASGIApp
    description: str
    give_up: Callable[[], None]  # fail whatever is still running
    close: Callable[[], None]


def one_process(settings: ServiceSettings) -> Backend:
    service = Service(settings)
    return Backend(build_app(service), service.models.describe(), service.give_up, service.close)


def bind(host: str, port: int, access: Access) -> socket.socket:
    """Bound but not listening: a port in use is reported before a slow load, and nobody connects until it is over."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if access.is_local_only and not is_loopback(str(address[0])):
            raise StillshapeError(
                f"With no key, anyone who can reach {host!r} could use the model. Require one with --api-key or "
                "STILLSHAPE_API_KEY, or add --allow-anyone."
            )
        listener = socket.socket(family, kind, protocol)
        system.claim_address(listener)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise StillshapeError(
            f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
        ) from None
    return listener


class Server(uvicorn.Server):
    def __init__(self, backend: Backend, access: Access, drain_seconds: int) -> None:
        app: ASGIApp = Gate(backend.app, access)
        if access.origins:  # outside the gate: a preflight carries no key, and a page must be able to read a refusal
            app = CORSMiddleware(
                app, access.origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
            )
        config = uvicorn.Config(
            app,
            http=Connection,
            backlog=ACCEPTED_AT_ONCE,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # it would show query strings
            server_header=False,
            timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._backend = backend
        self._drain_seconds = drain_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(AcceptFailures())
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(limits.CONNECTIONS)  # asyncio takes `backlog` for the kernel's queue too
            host, port = listener.getsockname()[:2]
            notice(f"serving {self._backend.description} at http://{f'[{host}]' if ':' in host else host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        notice(f"stopping: requests in flight have {self._drain_seconds} seconds to finish")
        asyncio.get_running_loop().call_later(self._drain_seconds, self._backend.give_up)
        await super().shutdown(sockets)


def run(listener: socket.socket, backend: Backend, access: Access, drain_seconds: int) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    start_logging()
    if not access.keys and "*" in access.origins:
        notice("any web page that is opened near this server can use the model. Name an origin, or require a key.")
    for number in uvicorn.server.HANDLED_SIGNALS:
        signal.signal(number, lambda *_: None)  # uvicorn raises them again after draining, and that is a clean exit
    with contextlib.closing(backend):
        Server(backend, access, drain_seconds).run([listener])


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("stillshape: %(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
