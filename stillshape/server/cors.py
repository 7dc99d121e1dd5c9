"""Letting pages from other origins call the server."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from stillshape.errors import StillshapeError

_USUAL_PORTS = {"http": ":80", "https": ":443"}


def read_origin(given: str) -> str:
    """As a browser would send it, since the two are compared as text."""
    if given == "*":
        return given
    try:
        parts = urlsplit(given.lower())
        is_origin = parts.scheme and parts.hostname and parts.port != 0 and parts.path in ("", "/")
    except ValueError:
        is_origin = False
    if not is_origin or not given.isascii() or any(sign in given for sign in "*@?#, "):
        raise StillshapeError(f"--cors takes an origin such as http://localhost:3000, or *, and not {given!r}.")
    return f"{parts.scheme}://{parts.netloc.removesuffix(_USUAL_PORTS.get(parts.scheme, ''))}"


def allowing(origins: Sequence[str], app: ASGIApp) -> ASGIApp:
    """It goes outside the gate: a preflight carries no key, and a page must be able to read a refusal."""
    if not origins:
        return app
    return CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"])
