"""What every HTTP request passes first, with one model or with replicas."""

import asyncio
import base64
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stillshape.server import limits
from stillshape.server.errors import ApiError, ClientGone, as_api_error

_OPEN_PATHS = ("/health", "/ready")


class Gate:
    """Checks the key and the bodies' sizes, and cancels the app's work as soon as the client leaves or stalls."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())
        self._large_bytes = 0  # of the large bodies of all requests in progress

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, body = _Client(send), bytearray()
        try:
            headers = Headers(scope=scope)
            self._check_key(scope["path"], headers)
            await self._read_body(body, headers, receive)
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
            self._large_bytes -= _counted(body)

    async def _read_body(self, body: bytearray, headers: Headers, receive: Receive) -> None:
        declared, more = int(headers.get("content-length", 0)), True
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                while max(declared, len(body)) <= limits.BODY_BYTES:
                    if not more:
                        return
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientGone
                    self._large_bytes -= _counted(body)
                    body += message.get("body", b"")
                    self._large_bytes += _counted(body)
                    if _counted(body) and self._large_bytes > limits.LARGE_BODIES_BYTES:
                        raise ApiError(429, "The server has too many large requests. Try again.", code="queue_full")
                    more = message.get("more_body", False)
        except TimeoutError:
            raise ApiError(408, "The request's body did not arrive in time.", headers={"Connection": "close"}) from None
        raise ApiError(413, f"The body is past the limit of {limits.BODY_BYTES} bytes.", code="body_too_large")

    def _check_key(self, path: str, headers: Headers) -> None:
        if self._key_digest is None or path in _OPEN_PATHS:
            return
        # Digests have one length, so the time taken does not tell the key's length either.
        offered = _offered_key(headers), headers.get("x-api-key", "").encode("latin-1")
        if not any(hmac.compare_digest(_digest(key), self._key_digest) for key in offered):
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


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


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
