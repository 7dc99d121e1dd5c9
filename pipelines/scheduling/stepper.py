"""The thread that runs steps for coroutines. Models that share one take turns on the cores, and share one memory."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

SHARED_SPIN_MICROSECONDS = 300  # enough for the gaps inside a step. Then the cores are free for another model's
_CROWDED = 0.75  # of the budget. While running requests hold less, dropping what is only kept makes enough room


class CacheUse(NamedTuple):
    """In bytes."""

    touched: int = 0
    running: int = 0  # of that, what running requests hold


class Loop(Protocol):
    @property
    def cache_use(self) -> CacheUse: ...

    @property
    def oldest_arrival(self) -> int | None:
        """The number of its oldest request that could run."""

    def step_in_background(self) -> bool:
        """False if no request could go on. A failure goes to the requests."""

    def give_back_cache(self) -> None: ...


class Stepper:
    """The loop that has had least time goes next, so one model's long steps do not slow another's short ones."""

    def __init__(self, budget: Callable[[], int] | None = None) -> None:
        """`budget` gives the bytes that all the loops' caches may have touched."""
        self._budget = budget
        self.reset()

    def reset(self) -> None:
        """In a forked child, which has no other thread."""
        self._lock = threading.Lock()
        self._seconds: dict[Loop, float] = {}  # of each loop that may have work
        self._woken: set[Loop] = set()
        self._by_last_step: dict[Loop, None] = {}  # those that may hold memory
        self._held_back: dict[Loop, tuple[Loop, int]] = {}  # until that other loop has finished that request
        self.is_running = False

    def wake(self, loop: Loop) -> None:
        with self._lock:
            self._seconds.setdefault(loop, min(self._seconds.values(), default=0.0))
            self._woken.add(loop)
            if not self.is_running:
                threading.Thread(target=self._run, name="stillshape-steps").start()
                self.is_running = True

    def _run(self) -> None:
        while loop := self._next():
            began = time.perf_counter()
            went_on = loop.step_in_background()
            with self._lock:
                self._seconds[loop] += time.perf_counter() - began
                if not (went_on or loop in self._woken):
                    del self._seconds[loop]
            if went_on and self._budget:
                self._by_last_step[loop] = self._by_last_step.pop(loop, None)
                self._keep_within(self._budget())

    def _next(self) -> Loop | None:
        with self._lock:
            for loop, (rival, arrival) in list(self._held_back.items()):
                if rival not in self._seconds or rival.oldest_arrival != arrival:
                    del self._held_back[loop]
                    if loop in self._seconds:  # the wait earns it no time
                        self._seconds[loop] = max(self._seconds.values())
            ready = (loop for loop in self._seconds if loop not in self._held_back)
            chosen = min(ready, key=self._seconds.__getitem__, default=None)
            self._woken -= {chosen}
            self.is_running = chosen is not None
            return chosen

    def _keep_within(self, budget: int) -> None:
        """Idle models give way first. Among busy ones the oldest request never does, so all of them end."""
        uses = {loop: loop.cache_use for loop in self._by_last_step}
        while len(uses) > 1 and sum(use.touched for use in uses.values()) > budget:
            busy = {loop: arrival for loop in uses if (arrival := loop.oldest_arrival) is not None}
            if len(busy) < len(uses):
                giver = next(loop for loop in uses if loop not in busy)
            elif sum(use.running for use in uses.values()) <= _CROWDED * budget:
                giver = max(uses, key=lambda loop: uses[loop].touched - uses[loop].running)
            else:
                oldest, *_, giver = sorted(busy, key=busy.__getitem__)
                self._held_back[giver] = oldest, busy[oldest]
            giver.give_back_cache()
            del uses[giver], self._by_last_step[giver]
