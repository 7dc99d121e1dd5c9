"""The one generation loop: schedule, run, record. It has no thread of its own: whoever waits for a result drives it."""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.drafts.proposer import Proposer
from stillshape.pipelines.drafts.step import make_drafts, with_drafts
from stillshape.pipelines.engines.protocol import Capacity, Engine, Segment
from stillshape.pipelines.scheduling.requests import Request
from stillshape.pipelines.scheduling.scheduler import Scheduler


class GenerationLoop:
    """Every step serves all requests, whichever thread runs it, so calls from several threads share batches."""

    def __init__(
        self,
        open_engine: Callable[[], Engine],
        open_proposer: Callable[[Capacity], Proposer] | None = None,
        clock: Callable[[], float] = time.perf_counter,
        check_weights: Callable[[], None] = lambda: None,
    ) -> None:
        self._open_engine, self._open_proposer = open_engine, open_proposer
        self._clock, self._check_weights = clock, check_weights
        self._closed = False
        self._turn_ended = threading.Condition()
        self._driver: object = None  # marks the call that is running a step
        self._engine: Engine | None = None
        self._proposer: Proposer | None = None
        self._start()
        _LOOPS.add(self)

    def _start(self) -> None:
        engine = self._open_engine()
        try:
            self._proposer = self._open_proposer(engine.capacity) if self._open_proposer else None
        except BaseException:
            engine.close()
            raise
        self.capacity = engine.capacity
        self.scheduler = Scheduler(engine)
        self._engine = engine

    def submit(self, request: Request) -> None:
        with self._turn_ended:
            if self._closed:
                raise StillshapeError("This pipeline is closed.")
            if self._engine is None:
                self._start()
            self.scheduler.waiting.append(request)

    def run_until(self, done: Callable[[], object]) -> None:
        """Run steps, or wait on the thread that is running them, until `done()` is true."""
        this_call = object()
        try:
            while not done():
                with self._turn_ended:
                    if self._driver is not None:
                        self._turn_ended.wait(1)
                        continue
                    self._driver = this_call
                if not done():
                    self.step()
                self._end_turn(this_call)
        finally:
            self._end_turn(this_call)

    @property
    def engines(self) -> list[Engine]:
        """The model's, and then the draft model's."""
        return [engine for engine in (self._engine, self._proposer and self._proposer.model.engine) if engine]

    def claim_cache(self) -> None:
        """Write to the whole cache before any request, so that memory is taken now and never grows."""
        for engine in self.engines:
            engine.claim_cache()

    def close(self) -> None:
        with self._turn_ended:
            self._closed = True
            self._turn_ended.wait_for(lambda: self._driver is None)
            engines = self._abandon("The pipeline was closed.")
        for engine in engines:
            engine.close()

    def _end_turn(self, call: object) -> None:
        if self._driver is call:
            with self._turn_ended:
                self._driver = None
                self._turn_ended.notify_all()

    def step(self) -> bool:
        """False if no request could go on. Only a thread that has the loop to itself may call this directly."""
        if self._engine is None or self._closed:
            raise StillshapeError("This pipeline is closed.")
        step = self.scheduler.schedule()
        if not step:
            return False
        try:
            self._check_weights()
            drafts = make_drafts(step, self.capacity, self._proposer)
            segments = with_drafts([segment for _, segment in step], drafts)
            began = self._clock()
            logits = self._engine.step(segments)
            seconds = self._clock() - began
        except Exception as error:
            for request, _ in step:
                request.fail(error)
            return True
        self.scheduler.cache.record(segments)
        for (request, _), segment in zip(step, segments, strict=True):
            _deliver(request, segment, logits[: segment.logit_rows])
            logits = logits[segment.logit_rows :]
        if self._proposer:
            self._proposer.observe(drafts, sum(len(segment.token_ids) for segment in segments), seconds)
        self.scheduler.release_finished()
        return True

    def _abandon(self, reason: str) -> list[Engine]:
        """Fail every request, and hand over the engines."""
        for request in [*self.scheduler.waiting, *(slot.request for slot in self.scheduler.slots)]:
            request.fail(StillshapeError(reason))
        engines, self._engine, self._proposer = self.engines, None, None
        self.scheduler.release_engine()
        return engines

    def _after_fork(self) -> None:
        self._turn_ended, self._driver = threading.Condition(), None
        self.scheduler.waiting.after_fork()
        for engine in self.engines:
            # Its threads did not survive the fork, and freeing it would wait for them for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        self._abandon("This request began before a fork, and belongs to the parent process.")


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
