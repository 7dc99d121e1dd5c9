"""Running one model's steps for many threads: whose turn it is, closing, and forking."""

import ctypes
import threading
import weakref
from collections.abc import Callable

from stillshape import system
from stillshape.errors import StillshapeError
from stillshape.pipelines.engines.protocol import Engine
from stillshape.pipelines.scheduling.requests import Request
from stillshape.pipelines.scheduling.scheduler import WaitingLine
from stillshape.pipelines.scheduling.stepper import CacheUse, Stepper


class StepLoop:
    """Every step serves all requests, whichever thread runs it, so calls from several threads share batches."""

    def __init__(self, stepper: Stepper | None) -> None:
        self.stepper = stepper or Stepper()
        self.waiting = WaitingLine()  # it outlasts the engine, which is opened again when a step needs it
        self._closed = False
        self._reset_threads()
        self._start()
        _LOOPS.add(self)

    @property
    def engines(self) -> list[Engine]:
        """Those that are open."""
        raise NotImplementedError

    @property
    def cache_use(self) -> CacheUse:
        raise NotImplementedError

    @property
    def running(self) -> list[Request]:
        """Those that hold a slot between steps, oldest first."""
        return []

    def _start(self) -> None:
        """Open the engines."""
        raise NotImplementedError

    def _step(self) -> bool:
        raise NotImplementedError

    def _release_engines(self) -> list[Engine]:
        raise NotImplementedError

    def _reset_threads(self) -> None:
        self._turn_ended = threading.Condition()
        self._turn: tuple[object, int] | None = None  # marks the call that is running a step, and its thread

    @property
    def oldest_arrival(self) -> int | None:
        return min((each.arrival for each in self._requests() if not (each.paused or each.finished)), default=None)

    def submit(self, request: Request) -> None:
        with self._turn_ended:
            if self._closed:
                raise StillshapeError("This pipeline is closed.")
            self.waiting.append(request)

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
            for request in reversed(self.running):
                self.waiting.put_back(request)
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
        if not self.engines and self.oldest_arrival is not None:
            self._start()
        return bool(self.engines) and self._step()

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
        return [*self.waiting, *self.running]

    def _fail_all(self, error: Exception) -> None:
        for request in self._requests():
            request.fail(error)

    def _abandon(self, reason: str) -> list[Engine]:
        """Fail every request, and hand over the engines."""
        self._fail_all(StillshapeError(reason))
        self.waiting.clear()
        return self._release_engines()

    def _after_fork(self) -> None:
        self._reset_threads()
        self.stepper.reset()
        self.waiting.after_fork()
        for engine in self.engines:
            # Its threads did not survive the fork, and freeing it would wait for them for ever.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        self._abandon("This request began before a fork, and belongs to the parent process.")


_LOOPS: "weakref.WeakSet[StepLoop]" = weakref.WeakSet()


def _leave_engines_to_parent() -> None:
    for loop in list(_LOOPS):
        loop._after_fork()


system.at_fork(after_in_child=_leave_engines_to_parent)
