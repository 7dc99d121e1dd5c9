"""One loaded model, and what it does for each route."""

import asyncio
import functools
import time
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.text.tokenizer import Pieces
from stillshape.server import limits
from stillshape.server.block_reply import BlockReply
from stillshape.server.bodies import DetokenizeBody, TokenizeBody
from stillshape.server.errors import ApiError, ClientGone, as_api_error, blaming, log
from stillshape.server.inner import ChatRequest
from stillshape.server.messages_body import CountBody
from stillshape.server.metrics import Metrics
from stillshape.server.preparing import chat_settings
from stillshape.server.replies import Reply
from stillshape.server.routes import Route, Served, chat_request
from stillshape.server.sending import gather, send_json
from stillshape.server.worker import Job, Worker

Result = TypeVar("Result")

_HELPER_THREADS = 3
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
    adapter: str | None = None
    identity: str | None = None  # of the model that other replicas run
    split_reasoning: bool = False
    cache_memory: int | None = None  # bytes


class Service:
    def __init__(self, settings: ServiceSettings) -> None:
        self.model = model = LoadedModel(
            settings.model,
            settings.engine,
            settings.sequence_length,
            settings.precision,
            settings.threads,
            settings.slots,
            None if settings.cache_memory is None else {"cache_memory": settings.cache_memory},
            draft_model=settings.draft_model,
            adapter=settings.adapter,
        )
        if settings.identity and settings.identity != model.identity():
            raise StillshapeError(f"{settings.model} has changed since this server started. Start the server again.")
        model.tokenizer.most_uncut_bytes = limits.UNCUT_TEXT_BYTES
        self.names = list(settings.names or [model.manifest.source])
        self._accepted_names = {*self.names, *settings.aliases, model.manifest.source}
        self._created = int(time.time())
        self._served = Served(model, lambda name: self.model_card(name)["id"], settings.split_reasoning)
        self._warm_up()
        self.metrics = Metrics()
        self.worker = Worker(model.loop, settings.queue, self.metrics)
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "stillshape-text")
        self._large_helper = ThreadPoolExecutor(1, "stillshape-large")  # so that large bodies wait only for each other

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
        files = sum(held.bytes for held in model.held)
        cache = sum(engine.capacity.cache_bytes for engine in model.loop.engines)
        draft = f"drafts from {model.draft_folder.manifest.source}, " if model.draft_folder else ""
        return (
            f"{self.names[0]} ({model.manifest.precision}, {model.settings.threads} threads), {draft}"
            f"{capacity.slots} slots of {capacity.sequence_length} tokens, "
            f"memory fixed at {format_bytes(files + cache)} "
            f"({format_bytes(files)} of model and {format_bytes(cache)} of cache)"
        )

    def close(self) -> None:
        for helpers in self._helpers, self._large_helper:
            helpers.shutdown(cancel_futures=True)
        self.worker.close()
        self.model.close()

    def check_health(self) -> None:
        if not self.worker.alive:
            raise ApiError(503, "The generation thread has stopped.")
        if any(held.overwritten for held in self.model.held):
            raise ApiError(503, "The model's weights were overwritten while in use. Start the server again.")

    def model_card(self, name: str | None) -> dict[str, Any]:
        if name and name not in self._accepted_names:
            message = (
                f"This server runs one model, {self.names[0]!r}, and cannot load {name[:200]!r}. Ask for "
                f"{self.names[0]!r}. If the client's name for it cannot be changed, start the server with that name as "
                "--model-name: the same model will answer to it."
            )
            raise ApiError(404, message, "model", "model_not_found")
        card = {"id": name if name in self.names else self.names[0], "object": "model", "created": self._created}
        return {**card, "owned_by": "stillshape", "max_model_len": self.model.capacity.sequence_length}

    async def tokenize(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        tokenizer, tokens = self.model.tokenizer, array("i")

        def encode() -> None:
            self.model_card((body := TokenizeBody.parse(data)).model)
            if (body.prompt is None) == (body.messages is None):
                raise ApiError(400, "Give either prompt or messages.", "prompt")
            if body.prompt is not None and (body.tools or body.chat_template_kwargs or body.continue_final_message):
                raise ApiError(400, "Tools and template settings go with messages.", "prompt")
            with blaming("messages" if body.messages else "prompt"):
                if body.messages:
                    text, pieces = self._render(chat_request(body))
                    pieces = tokenizer.encode_in_pieces(text, True) if body.add_special_tokens else pieces
                else:
                    pieces = tokenizer.encode_in_pieces(body.prompt or "", body.add_special_tokens is not False)
                for piece in pieces:
                    tokens.extend(piece)

        with self.worker.job():
            await self._aside(encode, data)
            content = {"tokens": tokens, "count": len(tokens), "max_model_len": self.model.capacity.sequence_length}
            await send_json(content, send, self._aside)

    async def count_tokens(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        def count() -> int:
            self.model_card((body := CountBody.parse(data)).model)
            with blaming("messages"):
                return sum(map(len, self._render(body.translate())[1]))

        with self.worker.job():
            await send_json({"input_tokens": await self._aside(count, data)}, send, self._aside)

    def _render(self, asked: ChatRequest) -> tuple[str, Pieces]:
        return self.model.chats.render(asked.messages, chat_settings(self.model, asked))[:2]

    async def detokenize(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        def decode() -> str:
            self.model_card((body := DetokenizeBody.parse(data)).model)
            with blaming("tokens"):
                return self.model.tokenizer.decode(body.tokens)

        with self.worker.job():
            await send_json({"prompt": await self._aside(decode, data)}, send, self._aside)

    async def generate(self, route: Route, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the reply itself, so that one block spans the request's whole time in the queue."""
        status, job, reply = _CLIENT_LEFT, Job(), None
        try:
            with self.worker.job() as job:
                choices, reply, streams = await self._aside(lambda: route(self._served, data), data)
                self.worker.start(job, [choice.request for choice in choices], streams=streams)
                if streams:
                    await self._stream(job, reply, send)
                else:
                    await job.wait()
                    await send_json(reply.whole(), send, self._aside)
            status = 200
        except ClientGone:
            raise
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            failure.events_before = reply.events_sent if isinstance(reply, BlockReply) else 0
            raise failure from None
        finally:
            self.metrics.requests.labels(scope["path"], status).inc()
            tokens, seconds = sum(each.new_tokens for each in job.progress), time.perf_counter() - job.arrived
            log.info("%s %d, %d tokens in %.2f s", scope["path"], status, tokens, seconds)

    async def _stream(self, job: Job, reply: Reply | BlockReply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while not reply.complete:
            await job.wait()
            take = functools.partial(gather, reply.events())
            while events := await self._aside(take) if reply.has_logprobs else take():
                self.worker.wake()  # it may have paused while those tokens lay unread
                await send({"type": "http.response.body", "body": events, "more_body": True})
            self.worker.wake()
        await send({"type": "http.response.body", "body": reply.last_bytes})

    async def _aside(self, work: Callable[[], Result], body: bytes = b"") -> Result:
        helpers = self._large_helper if len(body) > limits.LARGE_BODY_BYTES else self._helpers
        return await asyncio.get_running_loop().run_in_executor(helpers, work)
