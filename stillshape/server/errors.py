"""Refusals and failures, in OpenAI's shape."""

import contextlib
import json
import logging
import traceback
from collections.abc import Iterator, Mapping

from starlette.responses import Response

from stillshape.errors import StillshapeError
from stillshape.pipelines.sampling.response_format import GrammarError
from stillshape.pipelines.text.prompts import PromptTooLong

log = logging.getLogger("stillshape.server")

_LONGEST_MESSAGE = 1000  # a message may quote the client's own value
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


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
        kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message[:_LONGEST_MESSAGE], "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


class ClientGone(Exception):
    """It has left, or has stopped reading. Nothing more is sent."""


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def queue_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turn the library's refusals into a 400 that names a parameter."""
    try:
        yield
    except StillshapeError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, str(error), param, code) from None


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, GrammarError):
        return ApiError(400, str(error), "response_format")
    if isinstance(error, StillshapeError):  # the engine's own words
        log.error("%s", error)
        return ApiError(500, str(error))
    # Where it happened, but not what it says: that could quote a prompt.
    log.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(500, "The server failed on this request. Its log says where.")
