"""The one generation loop, and the one way to wait for its results, from a thread or from asyncio.

Whoever waits for a result runs the steps. Coroutines cannot, so a `Stepper` does that for all of them.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.engines.protocol import Capacity, Engine, Segment
from stillshape.pipelines.results import Token
from stillshape.pipelines.scheduling.disk_tier import DiskTier
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request
from stillshape.pipelines.scheduling.scheduler import Scheduler, WaitingLine
from stillshape.pipelines.scheduling.stepper import CacheUse, Stepper


class Drafter(Protocol):
    """Guesses tokens ahead, which a step then checks."""

    @property
    def engines(self) -> list[Engine]: ...

    def extend(self, step: list[tuple[Request, Segment]]) -> list[Segment]:
        """The step's segments, with any guesses added."""

    def observe(self, rows: int, seconds: float) -> None:
        """That step has run, and its requests have taken their tokens."""


class GenerationLoop:
    """Every step serves all requests, whichever thread runs it, so calls from several threads share batches."""

    def __init__(
        self,
        open_engine: Callable[[], Engine],
        open_drafter: Callable[[Capacity], Drafter],
        clock: Callable[[], float] = time.perf_counter,
        check_weights: Callable[[], None] = lambda: None,
        stepper: Stepper | None = None,
        disk: DiskTier | None = None,
    ) -> None:
        self._open_engine, self._open_drafter = open_engine, open_drafter
        self._clock, self._check_weights = clock, check_weights
        self.stepper, self._disk = stepper or Stepper(), disk
        self._closed = False
        self._waiting = WaitingLine()  # it outlasts the engine, which is opened again when a step needs it
        self._running: tuple[Engine, Drafter] | None = None
        self._reset_threads()
        self._start()
        _LOOPS.add(self)

    def _reset_threads(self) -> None:
        self._turn_ended = threading.Condition()
        self._turn: tuple[object, int] | None = None  # marks the call that is running a step, and its thread

    def _start(self) -> None:
        engine = self._open_engine()
        try:
            drafter = self._open_drafter(engine.capacity)
        except BaseException:
            engine.close()
            raise
        self.capacity = engine.capacity
        self.scheduler = Scheduler(engine, self._waiting, self._disk)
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
    def oldest_arrival(self) -> int | None:
        return min((each.arrival for each in self._requests() if not (each.paused or each.finished)), default=None)

    def submit(self, request: Request) -> None:
        with self._turn_ended:
            if self._closed:
                raise StillshapeError("This pipeline is closed.")
            self._waiting.append(request)

    def run_until(self, done: Callable[[], object]) -> None:
        """Run steps, or wait on the thread that is running them, until `done()` is true."""
        while not done():
            self._take_turn(done)

    def run_in_background(self) -> None:
        """Until no request can go on. Call it again when one has come, gone, or had its tokens read."""
        if not self._closed:
            self.stepper.wake(self)

    def step_in_background(self) -> bool:
        try:
            return self._take_turn()
        except BaseException as error:  # one request's fault never gets this far
            self._fail_all(error if isinstance(error, Exception) else RuntimeError(repr(error)))
            return False

    def give_back_cache(self) -> None:
        """Running requests wait again, and what they had in it is recomputed."""
        with self._turn_ended:
            self._turn_ended.wait_for(lambda: self._turn is None)
            for slot in reversed(self.scheduler.slots):
                self._waiting.put_back(slot.request)
            engines = self._release_engines()
        for engine in engines:
            engine.close()

    def close(self) -> None:
        with self._turn_ended:
            self._closed = True
            if self._turn and self._turn[1] == threading.get_ident():  # a signal handler, in the middle of a step
                return self._fail_all(StillshapeError("The pipeline was closed."))
            self._turn_ended.wait_for(lambda: self._turn is None)
            engines = self._abandon("The pipeline was closed.")
        for engine in engines:
            engine.close()

    def step(self) -> bool:
        """False if no request could go on. Only a thread that has the loop to itself may call this directly."""
        if self._closed:
            raise StillshapeError("This pipeline is closed.")
        if self._running is None and self.oldest_arrival is not None:
            self._start()
        if self._running is None:
            return False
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
        try:
            for (request, _), segment in zip(step, segments, strict=True):
                _deliver(request, segment, logits[: segment.logit_rows])
                logits = logits[segment.logit_rows :]
            drafter.observe(sum(len(segment.token_ids) for segment in segments), seconds)
            self.scheduler.release_finished()
        finally:  # after Ctrl-C too, since some of them are other threads'
            for request, _ in step:
                request.report_progress()
        return True

    def _take_turn(self, done: Callable[[], object] = lambda: False) -> bool:
        """Run a step, or wait for the one that is running. False if no request could go on."""
        turn = object(), threading.get_ident()
        try:
            with self._turn_ended:
                if self._turn is not None:
                    self._turn_ended.wait(1)
                    return True
                self._turn = turn
            went_on = bool(done()) or self.step()
            self._end_turn(turn)
            return went_on
        finally:  # again, in case Ctrl-C came during the first
            self._end_turn(turn)

    def _end_turn(self, turn: object) -> None:
        if self._turn is turn:
            with self._turn_ended:
                self._turn = None
                self._turn_ended.notify_all()
            if self._closed:
                self.close()

    def _requests(self) -> list[Request]:
        return [*self._waiting, *(slot.request for slot in self.scheduler.slots)]

    def _fail_all(self, error: Exception) -> None:
        for request in self._requests():
            request.fail(error)

    def _abandon(self, reason: str) -> list[Engine]:
        """Fail every request, and hand over the engines."""
        self._fail_all(StillshapeError(reason))
        self._waiting.clear()
        return self._release_engines()

    def _release_engines(self) -> list[Engine]:
        engines, self._running = self.engines, None
        self.scheduler.release_engine()
        return engines

    def _after_fork(self) -> None:
        self._reset_threads()
        self.stepper.reset()
        self._waiting.after_fork()
        for engine in self.engines:
            # Its threads did not survive the fork, and freeing it would wait for them for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        self._abandon("This request began before a fork, and belongs to the parent process.")


class Job:
    """The requests of one call, as a `with` block. However that ends, they leave before the next step."""

    def __init__(
        self,
        loop: GenerationLoop,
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
        self._loop.scheduler.waiting.withdraw(self._caller)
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


_LOOPS: "weakref.WeakSet[GenerationLoop]" = weakref.WeakSet()


def _leave_engines_to_parent() -> None:
    for loop in list(_LOOPS):
        loop._after_fork()


os.register_at_fork(after_in_child=_leave_engines_to_parent)
