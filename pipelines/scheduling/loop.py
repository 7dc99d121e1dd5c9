"""The one generation loop, and the one way to wait for its results, from a thread or from asyncio.

Whoever waits for a result runs the steps. Coroutines cannot, so a `Stepper` does that for all of them.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol, Self

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.engines.protocol import Engine, Segment
from stillshape.pipelines.results import Token
from stillshape.pipelines.scheduling.disk_tier import DiskTier
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request
from stillshape.pipelines.scheduling.scheduler import Scheduler
from stillshape.pipelines.scheduling.step_loop import StepLoop
from stillshape.pipelines.scheduling.stepper import CacheUse, Stepper


class Drafter(Protocol):
    """Guesses tokens ahead, which a step then checks."""

    @property
    def engines(self) -> list[Engine]: ...

    def extend(self, step: list[tuple[Request, Segment]]) -> list[Segment]:
        """The step's segments, with any guesses added."""

    def observe(self, outputs: Mapping[str, Floats], seconds: float) -> None:
        """That step has run, and its requests have taken their tokens."""


class GenerationLoop(StepLoop):
    def __init__(
        self,
        open_engine: Callable[[], Engine],
        open_drafter: Callable[[Engine], Drafter],
        clock: Callable[[], float] = time.perf_counter,
        check_weights: Callable[[], None] = lambda: None,
        stepper: Stepper | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self._open_engine, self._open_drafter = open_engine, open_drafter
        self._clock, self._check_weights = clock, check_weights
        self._disk = disk
        self._running: tuple[Engine, Drafter] | None = None
        super().__init__(stepper)

    def _start(self) -> None:
        engine = self._open_engine()
        try:
            drafter = self._open_drafter(engine)
        except BaseException:
            engine.close()
            raise
        self.capacity = engine.capacity
        self.scheduler = Scheduler(engine, self.waiting, self._disk)
        self._running = engine, drafter

    @property
    def engines(self) -> list[Engine]:
        """The model's, and then the draft model's."""
        return [running[0], *running[1].engines] if (running := self._running) else []

    @property
    def cache_use(self) -> CacheUse:
        if not self._running:
            return CacheUse()
        own, drafts = self.scheduler.cache_use, sum(engine.capacity.cache_bytes for engine in self.engines[1:])
        return CacheUse(own.touched + drafts, own.running + drafts)

    @property
    def running(self) -> list[Request]:
        return [slot.request for slot in self.scheduler.slots]

    def _step(self) -> bool:
        assert self._running
        (engine, drafter), step = self._running, self.scheduler.schedule()
        if not step:
            return self.scheduler.is_reading
        try:
            self._check_weights()
            segments = drafter.extend(step)
            began = self._clock()
            logits = engine.step(segments)
            seconds = self._clock() - began
        except Exception as error:
            for request, _ in step:
                request.fail(error)
            return True
        self.scheduler.cache.record(segments)
        outputs = {**engine.outputs, "logits": logits}
        try:
            for (request, _), segment in zip(step, segments, strict=True):
                _deliver(request, segment, logits[: segment.logit_rows])
                logits = logits[segment.logit_rows :]
            drafter.observe(outputs, seconds)
            self.scheduler.release_finished()
        finally:  # after Ctrl-C too, since some of them are other threads'
            for request, _ in step:
                request.report_progress()
        return True

    def _release_engines(self) -> list[Engine]:
        engines, self._running = self.engines, None
        self.scheduler.release_engine()
        return engines


class Job:
    """The requests of one call, as a `with` block. However that ends, they leave before the next step."""

    def __init__(
        self,
        loop: StepLoop,
        requests: Sequence[Request],
        *,
        streams: bool = False,
        on_progress: Callable[[Request], None] = lambda request: None,
    ) -> None:
        self._loop, self._requests, self._streams, self._on_progress = loop, requests, streams, on_progress
        self._unfinished = set(requests)
        self._undrained = dict(enumerate(requests))
        self._error: Exception | None = None
        self._caller = object()
        self._has_news = not requests
        self._wake: Callable[[], object] | None = None  # a coroutine that waits

    def __enter__(self) -> Self:
        try:
            for request in self._requests:
                request.owner.caller, request.on_progress = self._caller, self._hear
                self._loop.submit(request)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for request in self._requests:
            request.on_progress = None
            request.cancel()
        self._loop.waiting.withdraw(self._caller)
        if self._wake and self._unfinished:  # their slots are freed, perhaps for others
            self._loop.run_in_background()

    @property
    def drained(self) -> bool:
        return not self._undrained

    def wait(self) -> None:
        """Until all have finished, or raise the first error. A stream waits only until there is something to drain."""
        self._loop.run_until(lambda: self._has_news)
        self._take_news()

    async def wait_async(self) -> None:
        """As `wait`, without blocking the event loop."""
        import asyncio  # it would slow every start

        news = asyncio.Event()
        self._wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
        self._loop.run_in_background()
        if not self._has_news:
            await news.wait()
        self._take_news()

    def drain(self) -> Iterator[tuple[int, Token | None]]:
        """Each token that has arrived, with its request's number. After a request's last comes None, or its error."""
        for index, request in list(self._undrained.items()):
            assert isinstance(request, GenerationRequest)
            finished = request.finished  # read first: another thread adds the last token, and then sets this
            for _ in range(len(request.unread)):
                yield index, request.unread.popleft()
            if request.error:
                raise request.error
            if finished:
                del self._undrained[index]
                yield index, None

    def fail(self, error: Exception) -> None:
        for request in self._requests:
            request.fail(error)

    def _hear(self, request: Request) -> None:
        """On the thread that ran the step."""
        self._on_progress(request)
        self._error = self._error or request.error
        if request.finished:
            self._unfinished.discard(request)
        has_tokens = self._streams and isinstance(request, GenerationRequest) and (request.unread or request.finished)
        if (has_tokens or self._error or not self._unfinished) and not self._has_news:
            self._has_news = True
            if self._wake:
                with contextlib.suppress(RuntimeError):  # its event loop has been closed
                    self._wake()

    def _take_news(self) -> None:
        self._has_news = False
        if self._error and not self._streams:
            raise self._error


def _deliver(request: Request, segment: Segment, rows: Floats) -> None:
    """Rows after a drafted token count only while the request has chosen that same token."""
    first = len(segment.token_ids) - len(rows)
    try:
        for index, row in enumerate(rows, first):
            if request.finished or request.token_ids[segment.start + index] != segment.token_ids[index]:
                break
            request.receive(row)
    except Exception as error:
        request.fail(error)
    except BaseException:  # Ctrl-C: this request may be half updated, and may be another thread's
        request.fail(StillshapeError("Generation was interrupted."))
        raise
