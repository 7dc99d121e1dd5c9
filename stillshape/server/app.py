"""The routes. An ApiError passes out of the app, and the gate sends it: as a response, or as a stream's last event."""

import functools
from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stillshape.server import embeddings, ollama
from stillshape.server.bodies import GeneratingBody, Question
from stillshape.server.completions import ChatBody, CompletionBody
from stillshape.server.errors import ApiError, json_response
from stillshape.server.infill import InfillBody
from stillshape.server.messages import CountBody, MessagesBody
from stillshape.server.responses import ResponsesBody
from stillshape.server.service import Service
from stillshape.server.tokens import DetokenizeBody, TokenizeBody

_GENERATING: dict[str, type[GeneratingBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/api/chat": ollama.ChatBody,
    "/api/generate": ollama.GenerateBody,
    "/infill": InfillBody,
}
_ENCODING: dict[str, type[embeddings.EncodingBody]] = {
    "/v1/embeddings": embeddings.EmbeddingsBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), embeddings.RerankBody),
    "/api/embed": embeddings.OllamaEmbedBody,
    "/api/embeddings": embeddings.OllamaEmbeddingsBody,
}
_QUESTIONS: dict[str, type[Question]] = {
    "/v1/messages/count_tokens": CountBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/api/show": ollama.ShowBody,
}
_PAGE_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


class _Deferred(Response):
    """A response that is worked out while it is sent."""

    def __init__(self, respond: ASGIApp) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


def build_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    def add_post(path: str, respond: Callable[..., Awaitable[None]]) -> None:
        @app.post(path)
        async def post(request: Request) -> Response:
            return _Deferred(functools.partial(respond, await request.body()))

    for path, generating in _GENERATING.items():
        add_post(path, functools.partial(service.generate, generating))
    for path, encoding in _ENCODING.items():
        add_post(path, functools.partial(service.encode, encoding))
    for path, question in _QUESTIONS.items():
        add_post(path, functools.partial(service.answer, question))
    _add_ollama_lists(app, service)

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [service.model_card(name) for served in service.models for name in served.names]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.model_card(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        if service.is_full:
            raise ApiError(503, "The queue is full.", code="queue_full")
        return await health()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def try_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.scope['path']}. The APIs' routes are under /v1."
        return ApiError(error.status_code, message, headers=error.headers).response(request.scope["path"])

    @app.exception_handler(Exception)
    async def leave_to_gate(request: Request, error: Exception) -> Response:
        raise error  # or Starlette would send a plain 500 first

    return app


def _add_ollama_lists(app: FastAPI, service: Service) -> None:
    @app.api_route("/api/tags", methods=["GET", "HEAD"])
    async def listed() -> Response:
        return json_response(ollama.list_models(service.models, service.started))

    @app.get("/api/ps")
    async def opened() -> Response:
        return json_response(ollama.list_models((each for each in service.models if each.loaded), service.started))

    @app.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return json_response(ollama.VERSION)

    async def refuse(request: Request) -> Response:
        remedy = ollama.MANAGEMENT[request.scope["path"].split("/")[2]]
        raise ApiError(400, f"Models are not managed through this API. {remedy}")

    for action in ollama.MANAGEMENT:
        app.add_api_route(
            f"/api/{action}" + "/{digest}" * (action == "blobs"), refuse, methods=["POST", "DELETE", "HEAD"]
        )
