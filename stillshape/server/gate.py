"""What every HTTP request passes first, with one model or with replicas."""

import asyncio
import base64
import ipaddress
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stillshape.errors import StillshapeError
from stillshape.server import limits
from stillshape.server.errors import ApiError, ClientGone, as_api_error
from stillshape.server.keys import SCOPE_FIELD, Key, Shares, digest_of

_OPEN_PATHS = ("/health", "/ready")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Access(NamedTuple):
    """Who may use the server."""

    keys: Sequence[Key] = ()
    origins: Sequence[str] = ()  # of pages other than our own
    allows_anyone: bool = False

    @property
    def is_local_only(self) -> bool:
        return not (self.keys or self.allows_anyone)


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


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host.lower()}".removesuffix(".").endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Gate:
    """Checks the caller and the bodies' sizes, and cancels the app's work as soon as the client leaves or stalls."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._keys = {key.digest: key for key in access.keys}
        self._large_bytes = Shares(len(access.keys))  # of the large bodies of all requests in progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, body, key = _Client(send), bytearray(), Key.of(scope)
        try:
            headers = Headers(scope=scope)
            self._check_page(headers)
            if self._keys and scope["path"] not in _OPEN_PATHS:
                scope[SCOPE_FIELD] = key = self._find_key(scope["path"], headers)
            await self._read_body(body, key, headers, receive)
            work = asyncio.ensure_future(self._app(scope, replay(bytes(body)), client.send))
            departure = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
            try:
                await asyncio.wait((work, departure), return_when=asyncio.FIRST_COMPLETED)
            finally:
                departure.cancel()
                work.cancel()
            if work.done():
                work.result()
        except ClientGone:
            pass
        except Exception as error:
            await client.send_error(as_api_error(error), scope, receive)
        finally:
            self._large_bytes.add(key, -_counted(body))

    async def _read_body(self, body: bytearray, key: Key, headers: Headers, receive: Receive) -> None:
        declared, more = int(headers.get("content-length", 0)), True
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                while max(declared, len(body)) <= limits.BODY_BYTES:
                    if not more:
                        return
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGone
                    self._large_bytes.add(key, -_counted(body))
                    body += message.get("body", b"")
                    has_room = self._large_bytes.has_room(key, limits.LARGE_BODIES_BYTES - len(body))
                    self._large_bytes.add(key, _counted(body))
                    if _counted(body) and not has_room:
                        raise ApiError(429, "The server has too many large requests. Try again.", code="queue_full")
                    more = message.get("more_body", False)
        except TimeoutError:
            raise ApiError(408, "The request's body did not arrive in time.", headers={"Connection": "close"}) from None
        raise ApiError(413, f"The body is past the limit of {limits.BODY_BYTES} bytes.", code="body_too_large")

    def _check_page(self, headers: Headers) -> None:
        """A browser lets any page send to this machine, and a page's own name can be made to lead here."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._access.is_local_only and not is_loopback(name):
            remedy = "To serve under other names, start it with --api-key, or with --allow-anyone."
            raise ApiError(
                403,
                f"With no key, this server answers only as localhost, not as {host!r}. {remedy}",
                code="host_not_allowed",
            )
        ours = [f"{scheme}://{host.removesuffix(port)}" for scheme, port in _USUAL_PORTS.items()]
        if not (origin is None or "*" in self._access.origins or origin.lower() in (*ours, *self._access.origins)):
            remedy = "To allow it, start the server with that origin as --cors."
            raise ApiError(403, f"A page from {origin!r} may not use this server. {remedy}", code="origin_not_allowed")

    def _find_key(self, path: str, headers: Headers) -> Key:
        """Only digests are compared, so the time taken tells nothing of a key."""
        for offered in _offered_key(headers), headers.get("x-api-key", "").encode("latin-1"):
            if key := self._keys.get(digest_of(offered)):
                return key
        challenge, remedy = "Bearer", "Send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`."
        if path == "/":
            challenge = 'Basic realm="The password is the API key"'
            remedy = "Reload this page and give the key as the password, with any user name."
        message = f"The API key is missing or wrong. {remedy}"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": challenge})


def replay(body: bytes) -> Receive:
    """Gives a body that was read already, and then nothing: a departure arrives as a cancellation."""
    messages: asyncio.Queue[Message] = asyncio.Queue()
    messages.put_nowait({"type": "http.request", "body": body})
    return messages.get


class _Client:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._started = False

    async def send(self, message: Message) -> None:
        self._started = True
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                await self._send(message)
        except OSError:  # TimeoutError is one
            raise ClientGone from None

    async def send_error(self, error: ApiError, scope: Scope, receive: Receive) -> None:
        try:
            if self._started:  # a stream. It also makes the unfinished JSON of any other reply invalid, as it should
                await self.send({"type": "http.response.body", "body": error.event(scope["path"])})
            else:
                await error.response(scope["path"])(scope, receive, self.send)
        except ClientGone:
            return


def _offered_key(headers: Headers) -> bytes:
    """A bearer token, or the password that a browser asked for when it opened the page."""
    scheme, _, value = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() != b"basic":
        return value.strip() if scheme.lower() == b"bearer" else b""
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return b""


def _counted(body: bytearray) -> int:
    return len(body) if len(body) > limits.LARGE_BODY_BYTES else 0
