"""One loaded model, and what it does for each route."""

import asyncio
import contextlib
import functools
import itertools
import time
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import Field
from starlette.types import Receive, Scope, Send

from stillshape.console import format_bytes
from stillshape.errors import StillshapeError, blaming
from stillshape.pipelines.chat.request import read_chat
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.scheduling.loop import Job
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request
from stillshape.pipelines.text.long_text import added_around
from stillshape.pipelines.text.tokenizer import Pieces
from stillshape.server import limits
from stillshape.server.bodies import Body, GeneratingBody
from stillshape.server.completions import TEMPLATE_KEYWORDS, Messages, chat_messages
from stillshape.server.errors import ApiError, ClientGone, as_api_error, log, queue_full, refusal
from stillshape.server.messages import CountBody
from stillshape.server.metrics import Metrics, Progress
from stillshape.server.replies import Json, Reply, gather, send_json

Result = TypeVar("Result")
AnyBody = TypeVar("AnyBody", bound=Body)

_HELPER_THREADS = 3
_CLIENT_LEFT = 499
_STREAM_BACKLOG = 64  # unsent tokens at which a stream pauses, and its slot may go to another request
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
    cache_memory: int | None = None  # bytes


class TokenizeBody(Body):
    library_keywords = TEMPLATE_KEYWORDS

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)


class Service:
    """Its coroutines all run on one event loop."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.model = model = LoadedModel(
            settings.model,
            settings.engine,
            settings.sequence_length,
            settings.precision,
            settings.threads,
            settings.slots,
            None if settings.cache_memory is None else {"cache_memory": settings.cache_memory},
            {"deterministic": False},  # as in the APIs
            draft_model=settings.draft_model,
            adapter=settings.adapter,
        )
        if settings.identity and settings.identity != model.identity():
            raise StillshapeError(f"{settings.model} has changed since this server started. Start the server again.")
        model.tokenizer.most_uncut_bytes = limits.UNCUT_TEXT_BYTES
        self.names = list(settings.names or [model.manifest.source])
        self._accepted_names = {*self.names, *settings.aliases, model.manifest.source}
        self._created = int(time.time())
        self._warm_up()
        self.metrics = Metrics(model.loop)
        self._places, self._taken = model.capacity.slots + settings.queue, 0  # for sequences that run or wait
        self._jobs: set[Job] = set()
        self._has_given_up = False
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "stillshape-text")
        self._grammar_helper = ThreadPoolExecutor(1, "stillshape-grammar")  # so that no plain request waits for one
        self._large_helper = ThreadPoolExecutor(1, "stillshape-large")  # so that large bodies wait only for each other

    def _warm_up(self) -> None:
        """Show a model that cannot run, before any client depends on it."""
        options = {"max_new_tokens": 1, "reuse_prefix": False, "deterministic": True}
        with Job(self.model.loop, self.model.prepare([[0]], options)) as job:
            job.wait()

    def describe(self) -> str:
        model, capacity = self.model, self.model.capacity
        files = sum(held.bytes for held in model.held)
        cache = sum(engine.capacity.cache_bytes for engine in model.loop.engines)
        draft = f"drafts from {model.draft_folder.manifest.source}, " if model.draft_folder else ""
        return (
            f"{self.names[0]} ({model.manifest.precision}, {model.settings.threads} threads), {draft}"
            f"{capacity.slots} slots of {capacity.sequence_length} tokens, "
            f"memory at most {format_bytes(files + cache)} "
            f"({format_bytes(files)} of model and {format_bytes(cache)} of cache)"
        )

    def close(self) -> None:
        for helpers in self._helpers, self._large_helper, self._grammar_helper:
            helpers.shutdown(cancel_futures=True)
        self.model.close()

    def give_up(self) -> None:
        """The time for draining is over."""
        self._has_given_up = True
        for job in self._jobs:
            job.fail(_shutting_down())

    @property
    def is_full(self) -> bool:
        return self._taken >= self._places

    def check_health(self) -> None:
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
        def encode(body: TokenizeBody) -> Json:
            tokenizer = self.model.tokenizer
            if (body.prompt is None) == (body.messages is None):
                raise ApiError(400, "Give either prompt or messages.", "prompt")
            if body.prompt is not None and any(body.keywords.values()):
                raise ApiError(400, "Tools and template settings go with messages.", "prompt")
            with blaming("messages" if body.messages else "prompt"):
                if body.messages:
                    before, after = added_around(tokenizer.require_backend()) if body.add_special_tokens else ([], [])
                    pieces: Pieces = itertools.chain(
                        [before], self._render(chat_messages(body.messages), body.keywords), [after]
                    )
                else:
                    pieces = tokenizer.encode_in_pieces(body.prompt or "", body.add_special_tokens is not False)
                tokens = array("i", itertools.chain.from_iterable(pieces))
            return {"tokens": tokens, "count": len(tokens), "max_model_len": self.model.capacity.sequence_length}

        await self._answer(TokenizeBody, data, encode, send)

    async def count_tokens(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        def count(body: CountBody) -> Json:
            call = body.decode()
            with blaming("messages"):
                return {"input_tokens": sum(map(len, self._render(call.prompts[0], call.keywords)))}

        await self._answer(CountBody, data, count, send)

    async def detokenize(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        def decode(body: DetokenizeBody) -> Json:
            with blaming("tokens"):
                return {"prompt": self.model.tokenizer.decode(body.tokens)}

        await self._answer(DetokenizeBody, data, decode, send)

    async def generate(
        self, api: type[GeneratingBody], data: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Sends the reply itself, so that one block spans the request's whole time in the queue."""
        status, arrived, reply = _CLIENT_LEFT, time.perf_counter(), Reply()
        progress: dict[Request, Progress] = {}
        try:
            with self._holding_places(1, self._places):
                requests, reply, streams = await self._read(api, data, self._prepare)
                progress = {request: Progress(self.metrics, request, arrived) for request in requests}
                job = Job(self.model.loop, requests, streams=streams, on_progress=lambda each: progress[each].record())
                # A request that finds any room enters whole, so that large ones are not starved.
                with self._holding_places(len(requests) - 1, self._places + limits.SEQUENCES - 1), self._running(job):
                    if streams:
                        await self._stream(job, reply, send)
                    else:
                        await job.wait_async()
                        await send_json(reply.whole(), send, self._aside)
            status = 200
        except ClientGone:
            raise
        except Exception as error:
            failure = as_api_error(error)
            status, failure.events_before = failure.status, reply.events_sent
            raise failure from None
        finally:
            self.metrics.requests.labels(scope["path"], status).inc()
            tokens, seconds = sum(each.new_tokens for each in progress.values()), time.perf_counter() - arrived
            log.info("%s %d, %d tokens in %.2f s", scope["path"], status, tokens, seconds)

    def _prepare(self, body: GeneratingBody) -> tuple[list[GenerationRequest], Reply, bool]:
        call, backlog = body.decode(), _STREAM_BACKLOG if body.stream else None
        requests = self.model.prepare(
            call.prompts, call.keywords, as_chat=call.is_chat, copies=call.copies, backlog=backlog, client=body.client
        )
        return requests, body.reply(self.model, self.model_card(body.model)["id"], requests), body.stream

    def _render(self, messages: list[Json], keywords: Mapping[str, Any]) -> Pieces:
        return self.model.tokenizer.renderer.render(read_chat(messages, keywords)).pieces

    @contextlib.contextmanager
    def _holding_places(self, count: int, most: int) -> Iterator[None]:
        if self._taken + count > most:
            raise queue_full()
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    @contextlib.contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        if self._has_given_up:
            raise _shutting_down()
        self._jobs.add(job)
        try:
            with job:
                yield
        finally:
            self._jobs.remove(job)

    async def _stream(self, job: Job, reply: Reply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        pieces, due = reply.sign_of_life(), 0.0
        while True:
            take = functools.partial(gather, pieces)
            while events := await self._aside(take) if reply.has_logprobs else take():
                await send({"type": "http.response.body", "body": events, "more_body": True})
                due = asyncio.get_running_loop().time() + limits.SILENT_SECONDS
            if job.drained:
                break
            try:
                async with asyncio.timeout_at(due):
                    await job.wait_async()
                pieces = reply.events(job.drain())
            except TimeoutError:
                pieces = reply.sign_of_life()
        await send({"type": "http.response.body", "body": reply.last_bytes})

    async def _answer(self, api: type[AnyBody], data: bytes, work: Callable[[AnyBody], Json], send: Send) -> None:
        with self._holding_places(1, self._places):
            await send_json(await self._read(api, data, work), send, self._aside)

    async def _read(self, api: type[AnyBody], data: bytes, work: Callable[[AnyBody], Result]) -> Result:
        """Parsing, tokenizing and compiling are too slow for the event loop."""

        def parse_and_work(may_be_slow: bool) -> list[Result]:
            self.model_card((body := api.parse(data)).model)
            try:
                return [work(body)] if may_be_slow or not body.has_schemas else []
            except StillshapeError as error:
                raise refusal(error, api.spellings) from None

        # One with schemas is parsed again when its turn comes, since as objects it may be many times its size.
        done = await self._aside(functools.partial(parse_and_work, False), data)
        return (done or await asyncio.get_running_loop().run_in_executor(self._grammar_helper, parse_and_work, True))[0]

    async def _aside(self, work: Callable[[], Result], body: bytes = b"") -> Result:
        helpers = self._large_helper if len(body) > limits.LARGE_BODY_BYTES else self._helpers
        return await asyncio.get_running_loop().run_in_executor(helpers, work)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")
