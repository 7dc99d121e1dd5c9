"""Refusals and failures, in the shape of the API whose route they answer."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import PlainTextResponse, Response

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.prompts import PromptTooLong

log = logging.getLogger("stillshape.server")

_LONGEST_MESSAGE = 1000  # a message may quote the client's own value
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {**_TYPES, 404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._headers = headers or ({"Retry-After": "1"} if status in (429, 503) else None)
        self._message, self._param, self._code = message[:_LONGEST_MESSAGE], param, code
        self.events_before = 0  # in the stream that it ends

    def response(self, path: str) -> Response:
        if path == "/":  # a person reads it
            return PlainTextResponse(self._message, self.status, self._headers)
        return json_response(self._body(path), self.status, self._headers)

    def event(self, path: str) -> bytes:
        """The last of a stream."""
        if _is_ollama(path):
            return f"{json.dumps(self._body(path))}\n".encode()
        body, name = self._body(path), "event: error\n" if _is_anthropic(path) or path == "/v1/responses" else ""
        if path == "/v1/responses":  # its clients read these beside `error`, on which they raise
            body |= {**body["error"], "type": "error", "sequence_number": self.events_before}
        return f"{name}data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()

    def _body(self, path: str) -> dict[str, Any]:
        # Where there is no field for it, the message names the parameter.
        message = self._message if (self._param or "") in self._message else f"{self._param}: {self._message}"
        if _is_ollama(path):
            return {"error": message}
        if _is_anthropic(path):
            kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": message}}
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self._message, "type": kind, "param": self._param, "code": self._code}}


class _Overflow(ApiError):
    """Agents shorten their history only on their own API's wording."""

    def __init__(self, error: PromptTooLong, param: str | None) -> None:
        message = (
            f"This model's maximum context length is {error.limit} tokens, and your input exceeds the context window."
        )
        super().__init__(400, f"{message} {error}", param, "context_length_exceeded")
        self._as_anthropic = f"prompt is too long: {error.needed} tokens > {error.limit} maximum"

    def _body(self, path: str) -> dict[str, Any]:
        body = super()._body(path)
        if _is_anthropic(path):
            body["error"]["message"] = self._as_anthropic
        return body


def _is_anthropic(path: str) -> bool:
    return path == "/v1/messages" or path.startswith("/v1/messages/")


def _is_ollama(path: str) -> bool:
    return path.startswith("/api/")


class ClientGone(Exception):
    """It has left, or has stopped reading. Nothing more is sent."""


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def queue_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")


def refusal(error: StillshapeError, spellings: Mapping[str, str]) -> ApiError:
    """The library's refusal of a request, as a 400 that names the parameter as its API spells it."""
    param = error.option and spellings.get(error.option, error.option)
    return _Overflow(error, param) if isinstance(error, PromptTooLong) else ApiError(400, str(error), param)


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, StillshapeError) and error.option:
        return refusal(error, {})
    if isinstance(error, StillshapeError):  # the engine's own words
        log.error("%s", error)
        return ApiError(500, str(error))
    # Where it happened, but not what it says: that could quote a prompt.
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(500, "The server failed on this request. Its log says where.")
