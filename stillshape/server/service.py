"""What the server does for each route that uses a model."""

import asyncio
import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from stillshape.errors import StillshapeError
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder
from stillshape.pipelines.encoding.loop import EncodingRequest
from stillshape.pipelines.opening.loaded_model import Client, LoadedModel
from stillshape.pipelines.scheduling.loop import Job
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request
from stillshape.server import limits
from stillshape.server.bodies import Body, GeneratingBody, Question
from stillshape.server.embeddings import Answer, EncodingBody
from stillshape.server.errors import ApiError, ClientGone, as_api_error, log, queue_full, refusal
from stillshape.server.keys import Key, Shares
from stillshape.server.metrics import Metrics, Progress
from stillshape.server.models import ModelSet, ServedModel, ServiceSettings
from stillshape.server.replies import Json, Reply, gather, send_json

Result = TypeVar("Result")
AnyBody = TypeVar("AnyBody", bound=Body)

_HELPER_THREADS = 3
_CLIENT_LEFT = 499
_STREAM_BACKLOG = 64  # unsent tokens at which a stream pauses, and its slot may go to another request
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the tokens back
]


class Service:
    """Its coroutines all run on one event loop."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.models = ModelSet(settings)
        self.metrics = Metrics(self.models, settings.key_names)
        self.started = int(time.time())
        self.requests = Shares(len(settings.key_names))  # that are being read, wait or run
        self._jobs: set[Job] = set()
        self._has_given_up = False
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "stillshape-text")
        self._grammar_lane = _Lane("stillshape-grammar")  # so that no plain request waits for a grammar
        self._large_lane = _Lane("stillshape-large")  # so that large bodies wait only for each other

    def close(self) -> None:
        for helpers in self._helpers, self._large_lane.thread, self._grammar_lane.thread:
            helpers.shutdown(cancel_futures=True)
        self.models.close()

    def give_up(self) -> None:
        """The time for draining is over."""
        self._has_given_up = True
        for job in self._jobs:
            job.fail(_shutting_down())

    @property
    def is_full(self) -> bool:
        return self.requests.total >= self._places or all(each.sequences.total >= each.places for each in self.models)

    def check_health(self) -> None:
        """It is healthy while any of its models is."""
        if all(faults := [model.fault for model in self.models]):
            raise ApiError(503, str(faults[0]))

    def model_card(self, name: str | None) -> Json:
        served = self.models.find(name)
        card = {"id": served.listed_name(name), "object": "model", "created": self.started, "owned_by": "stillshape"}
        return card | ({"max_model_len": served.loaded.capacity.sequence_length} if served.loaded else {})

    async def generate(
        self, api: type[GeneratingBody], data: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Sends the reply itself, so that one block spans the request's whole time in the queue."""
        reply, key = Reply(), Key.of(scope)
        progress: dict[Request, Progress] = {}
        with self._visit(scope) as visit:
            try:
                served, requests, reply, streams = await self._read(api, data, key, functools.partial(_prepare, key))
                visit.model, loop = served.names[0], (await served.open()).loop
                progress = {
                    each: Progress(self.metrics, visit.model, key.name, each, visit.arrived) for each in requests
                }
                job = Job(loop, requests, streams=streams, on_progress=lambda each: progress[each].record())
                # A request that finds any room enters whole, so that large ones are not starved.
                with _holding(served.sequences, key, len(requests), served.places), self._running(job):
                    if streams:
                        await self._stream(job, reply, send)
                    else:
                        await job.wait_async()
                        await send_json(reply.whole(), send, self._aside)
            finally:
                for each in progress.values():
                    each.record()
                visit.events_sent = reply.events_sent
                visit.prompt_tokens = sum(each.prompt_tokens for each in progress.values())
                visit.new_tokens = sum(each.new_tokens for each in progress.values())

    async def encode(self, api: type[EncodingBody], data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """For an embedder or a reranker. Its texts share steps with other requests'."""
        key = Key.of(scope)

        def prepare(
            body: EncodingBody, served: ServedModel, model: LoadedEncoder
        ) -> tuple[ServedModel, str, EncodingRequest, Answer]:
            return served, served.listed_name(body.model), *body.prepare(model, key.digest)

        with self._visit(scope) as visit:
            served, name, request, answer = await self._read(api, data, key, prepare)
            visit.model, job = served.names[0], Job((await served.open()).loop, [request] if request.texts else [])
            try:
                with _holding(served.sequences, key, 1, served.places), self._running(job):
                    await job.wait_async()
                    await send_json(answer(name), send, self._aside)
            finally:
                visit.prompt_tokens = request.tokens_read
                self.metrics.prompt_tokens.labels(visit.model, key.name).inc(visit.prompt_tokens)

    @contextlib.contextmanager
    def _visit(self, scope: Scope) -> Iterator["_Visit"]:
        """Holds a place for a request that runs a model. However it ends, it is counted and logged."""
        status, key, visit = _CLIENT_LEFT, Key.of(scope), _Visit(time.perf_counter())
        try:
            with _holding(self.requests, key, 1, self._places):
                yield visit
            status = 200
        except ClientGone:
            raise
        except Exception as error:
            failure = as_api_error(error)
            status, failure.events_before = failure.status, visit.events_sent
            raise failure from None
        finally:
            self.metrics.requests.labels(scope["path"], status, visit.model, key.name).inc()
            who = "".join(f", {role} {value}" for role, value in (("model", visit.model), ("key", key.name)) if value)
            counts = visit.new_tokens, time.perf_counter() - visit.arrived, visit.prompt_tokens
            log.info("%s %d, %d tokens in %.2f s, %d of prompt%s", scope["path"], status, *counts, who)

    async def answer(self, api: type[Question], data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """For a route that runs no step."""
        with _holding(self.requests, key := Key.of(scope), 1, self._places):
            content = await self._read(api, data, key, lambda body, served, model: body.answer(model))
            await send_json(content, send, self._aside)

    @property
    def _places(self) -> int:
        return sum(model.places for model in self.models)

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
        headers = [(b"content-type", reply.stream_type), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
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

    async def _read(
        self, api: type[AnyBody], data: bytes, key: Key, work: Callable[[AnyBody, ServedModel, Any], Result]
    ) -> Result:
        """Parsing, tokenizing and compiling are too slow for the event loop.

        A body that has to wait is parsed again when its turn comes, since as objects it may be many times its size.
        """

        def attempt(may_be_slow: bool) -> tuple[ServedModel, list[Result]]:
            served = self.models.find((body := api.parse(data)).model)
            served.require_task(api.task)
            try:
                is_ready = may_be_slow or not body.has_schemas
                return served, [work(body, served, served.loaded)] if served.loaded and is_ready else []
            except StillshapeError as error:
                raise refusal(error, api.spellings) from None

        async def quickly() -> tuple[ServedModel, list[Result]]:
            quick = functools.partial(attempt, False)
            return await (
                self._large_lane.run(key, quick) if len(data) > limits.LARGE_BODY_BYTES else self._aside(quick)
            )

        served, done = await quickly()
        if not (done or served.loaded):
            await served.open()
            served, done = await quickly()
        return (done or (await self._grammar_lane.run(key, functools.partial(attempt, True)))[1])[0]

    async def _aside(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._helpers, work)


@dataclass
class _Visit:
    arrived: float
    model: str = ""
    prompt_tokens: int = 0
    new_tokens: int = 0
    events_sent: int = 0


class _Lane:
    """One thread, for which keys take turns."""

    def __init__(self, name: str) -> None:
        self.thread = ThreadPoolExecutor(1, name)
        self._turns: defaultdict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, key: Key, work: Callable[[], Result]) -> Result:
        async with self._turns[key]:
            return await asyncio.get_running_loop().run_in_executor(self.thread, work)


def _prepare(
    key: Key, body: GeneratingBody, served: ServedModel, model: LoadedModel
) -> tuple[ServedModel, list[GenerationRequest], Reply, bool]:
    call, client = body.decode_for(model), Client(key.digest, body.client)
    backlog = _STREAM_BACKLOG if body.stream else None
    requests = model.prepare(
        call.prompts, call.keywords, as_chat=call.is_chat, copies=call.copies, backlog=backlog, client=client
    )
    return served, requests, body.reply(model, served.listed_name(body.model), requests), body.stream


def _holding(shares: Shares, key: Key, count: int, limit: int) -> contextlib.AbstractContextManager[None]:
    if not shares.has_room(key, limit):
        raise queue_full()
    return shares.holding(key, count)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")
