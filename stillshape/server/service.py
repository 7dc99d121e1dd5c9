"""One loaded model, and what it does for each route."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from stillshape.console import format_bytes
from stillshape.folder import folder_bytes
from stillshape.pipelines.loaded_model import LoadedModel
from stillshape.server.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from stillshape.server.errors import ApiError, ClientGone, as_api_error, blaming, event, json_response, log
from stillshape.server.metrics import Metrics
from stillshape.server.preparing import Choice, count_sequences, prepare, template_messages
from stillshape.server.replies import ChatReply, CompletionReply, Reply
from stillshape.server.worker import Job, Worker

Result = TypeVar("Result")

_HELPER_THREADS = 4
_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]


@dataclass(frozen=True)
class ServiceSettings:
    model: str
    engine: str
    precision: str | None
    sequence_length: int | None
    threads: int | None
    slots: int | None
    queue: int
    names: Sequence[str] = ()  # what clients call the model
    aliases: Sequence[str] = ()  # accepted too, but not listed
    draft_model: str | None = None


class Service:
    def __init__(self, settings: ServiceSettings) -> None:
        self.model = model = LoadedModel(
            settings.model,
            settings.engine,
            settings.sequence_length,
            settings.precision,
            settings.threads,
            settings.slots,
            draft_model=settings.draft_model,
        )
        self.names = list(settings.names or [model.manifest.source])
        self._accepted_names = {*self.names, *settings.aliases, model.manifest.source}
        self._created = int(time.time())
        self._warm_up()
        self.metrics = Metrics()
        self.worker = Worker(model.loop, settings.queue, self.metrics)
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "stillshape-text")

    def _warm_up(self) -> None:
        """Take the memory, and show a model that cannot run, before any client depends on it."""
        model = self.model
        model.loop.claim_cache()
        options = model.options_for({"max_new_tokens": 1, "reuse_prefix": False})
        request = model.request(model.prompts.read([0], 1), options)
        model.loop.submit(request)
        model.loop.run_until(lambda: request.finished)
        if request.error:
            raise request.error

    def describe(self) -> str:
        model, capacity = self.model, self.model.capacity
        files = sum(folder_bytes(folder.path) for folder in (model.folder, model.draft_folder) if folder)
        cache = sum(engine.capacity.cache_bytes for engine in model.loop.engines)
        draft = f"drafts from {model.draft_folder.manifest.source}, " if model.draft_folder else ""
        return (
            f"{self.names[0]} ({model.manifest.precision}, {model.settings.threads} threads), {draft}"
            f"{capacity.slots} slots of {capacity.sequence_length} tokens, "
            f"memory fixed at {format_bytes(files + cache)} "
            f"({format_bytes(files)} of model and {format_bytes(cache)} of cache)"
        )

    def close(self) -> None:
        self._helpers.shutdown(cancel_futures=True)
        self.worker.close()

    def model_card(self, name: str | None) -> dict[str, Any]:
        if name and name not in self._accepted_names:
            message = (
                f"This server has the model {self.names[0]!r}, not {name[:200]!r}. --model-name gives it other names."
            )
            raise ApiError(404, message, "model", "model_not_found")
        card = {"id": name if name in self.names else self.names[0], "object": "model", "created": self._created}
        return {**card, "owned_by": "stillshape", "max_model_len": self.model.capacity.sequence_length}

    async def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        tokenizer = self.model.tokenizer

        def encode() -> list[int]:
            if body.prompt is not None and body.messages is None:
                with blaming("prompt"):
                    return tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens is not False)
            if body.prompt is not None or body.messages is None:
                raise ApiError(400, "Give either prompt or messages.", "prompt")
            with blaming("messages"):
                text = tokenizer.render_chat(template_messages(tokenizer, body.messages))
                return tokenizer.encode(text, add_special_tokens=bool(body.add_special_tokens))

        tokens = await self._queued(body, encode)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.model.capacity.sequence_length}

    async def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        with blaming("tokens"):
            return {"prompt": await self._queued(body, lambda: self.model.tokenizer.decode(body.tokens))}

    async def generate(
        self, kind: type[ChatBody | CompletionBody], data: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Sends the reply itself, so that one block spans the request's whole time in the queue."""
        status, job = _CLIENT_LEFT, Job()
        try:
            body = kind.parse(data)
            name = self.model_card(body.model)["id"]
            with self.worker.job(count_sequences(body)) as job:
                choices = await self._aside(lambda: prepare(self.model, body))
                reply = self._reply(name, body, choices)
                self.worker.start(job, [choice.request for choice in choices], streams=body.stream)
                if body.stream:
                    await self._stream(job, reply, send)
                else:
                    await job.wait()
                    response = await self._aside(lambda: json_response(reply.whole()))
                    await response(scope, receive, send)
            status = 200
        except ClientGone:
            raise
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            raise failure from None
        finally:
            self.metrics.requests.labels(scope["path"], status).inc()
            tokens, seconds = sum(each.new_tokens for each in job.progress), time.perf_counter() - job.arrived
            log.info("%s %d, %d tokens in %.2f s", scope["path"], status, tokens, seconds)

    def _reply(self, name: str, body: ChatBody | CompletionBody, choices: list[Choice]) -> Reply:
        if isinstance(body, ChatBody):
            return ChatReply(self.model, name, body, choices)
        return CompletionReply(self.model, name, body, choices)

    async def _stream(self, job: Job, reply: Reply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not reply.complete:
            await job.wait()
            events = b"".join(map(event, reply.chunks()))
            self.worker.wake()  # it may have paused while those tokens lay unread
            await send({"type": "http.response.body", "body": events, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _queued(self, body: Body, work: Callable[[], Result]) -> Result:
        self.model_card(body.model)
        with self.worker.job(1):
            return await self._aside(work)

    async def _aside(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._helpers, work)
