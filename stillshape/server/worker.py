"""The thread that runs the generation loop, and the event loop's side of each request in it."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from stillshape.pipelines.scheduling.loop import GenerationLoop
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.server import limits
from stillshape.server.errors import ApiError, as_api_error, queue_full
from stillshape.server.metrics import Metrics, Progress


class Job:
    """The sequences of one HTTP request."""

    def __init__(self) -> None:
        self.arrived = time.perf_counter()
        self.streams = False
        self.requests: Sequence[GenerationRequest] = ()
        self.progress: list[Progress] = []
        self._news = asyncio.Event()

    async def wait(self) -> None:
        """Until it has ended or, if it streams, has something new. Raises the first error."""
        await self._news.wait()
        self._news.clear()
        for request in self.requests:
            if request.error:
                raise request.error

    def check(self) -> None:
        for progress in self.progress:
            progress.record()
        requests = self.requests
        if self.streams:
            has_news = any(request.unread or request.finished for request in requests)
        else:
            has_news = any(request.error for request in requests) or all(request.finished for request in requests)
        if requests and has_news:
            self._news.set()


class Worker:
    """Apart from `_run` and `close`, everything here is called on the event loop's thread."""

    def __init__(self, loop: GenerationLoop, queue: int, metrics: Metrics) -> None:
        self._loop = loop
        self._metrics = metrics
        self._places = loop.capacity.slots + queue
        self._taken = 0
        self._jobs: set[Job] = set()
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._wake = threading.Event()
        self._check_pending = self._closed = False
        self._refusal: str | None = None
        metrics.slots.set(loop.capacity.slots)
        metrics.slots_busy.set_function(lambda: len(loop.scheduler.slots))
        metrics.cache_pages.set(loop.capacity.pages)
        metrics.cache_pages_used.set_function(lambda: sum(each.pool.used for each in loop.engines[:1] if each.pool))
        metrics.queued.set_function(lambda: len(loop.scheduler.waiting))
        self._thread = threading.Thread(target=self._run, name="stillshape-steps", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def full(self) -> bool:
        return self._taken >= self._places

    @contextlib.contextmanager
    def job(self) -> Iterator[Job]:
        """Hold a place in the queue. However the block ends, its sequences leave before the next step."""
        if self.full:  # a request that finds any room enters whole, so that large ones are not starved
            raise queue_full()
        job = Job()
        self._taken += 1
        self._jobs.add(job)
        try:
            yield job
        finally:
            for request in job.requests:
                request.cancel()
            job.check()
            self._taken -= len(job.requests) or 1
            self._jobs.remove(job)
            self.wake()

    def start(self, job: Job, requests: Sequence[GenerationRequest], *, streams: bool) -> None:
        if self._refusal:
            raise ApiError(503, self._refusal)
        self._event_loop = asyncio.get_running_loop()
        if self._taken > self._places + limits.SEQUENCES - len(requests):  # other large ones came in meanwhile
            raise queue_full()
        self._taken += len(requests) - 1
        job.requests, job.streams = requests, streams
        job.progress = [Progress(self._metrics, request, job.arrived) for request in requests]
        for request in requests:
            request.caller = id(job)
            self._loop.submit(request)
        self.wake()

    def wake(self) -> None:
        """A request has come, gone, or had its tokens read."""
        self._wake.set()

    def give_up(self) -> None:
        """The time for draining is over."""
        self._refusal = "The server is shutting down."
        self._fail_all(ApiError(503, self._refusal))

    def close(self) -> None:
        self._closed = True
        self.wake()
        self._thread.join()
        self._loop.close()

    def _run(self) -> None:
        while self._wake.wait() and not self._closed:
            self._wake.clear()
            try:
                while not self._closed and self._loop.step():
                    if self._event_loop and not self._check_pending:
                        self._check_pending = True
                        self._event_loop.call_soon_threadsafe(self._check_all)
            except BaseException as error:  # one request's fault never gets this far
                if self._event_loop and not self._event_loop.is_closed():
                    self._event_loop.call_soon_threadsafe(self._fail_all, as_api_error(error))

    def _check_all(self) -> None:
        self._check_pending = False
        for job in self._jobs:
            job.check()

    def _fail_all(self, error: ApiError) -> None:
        for job in self._jobs:
            for request in job.requests:
                request.fail(error)
        self._check_all()
