"""Waiting for requests from asyncio. One thread runs the steps for every coroutine, and only while one waits."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import TypeVar

from stillshape.pipelines.scheduling.loop import GenerationLoop

Result = TypeVar("Result")


class AsyncDriver:
    def __init__(self, loop: GenerationLoop) -> None:
        self._loop = loop
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._waiters: dict[Future[None], Callable[[], object]] = {}
        self._running = False

    @staticmethod
    async def aside(work: Callable[[], Result]) -> Result:
        """For tokenizing and compiling, which are too slow for the event loop."""
        return await asyncio.to_thread(work)

    async def until(self, done: Callable[[], object]) -> None:
        if done():
            return
        if self._process != os.getpid():  # the thread did not survive a fork
            self._reset()
        waiter: Future[None] = Future()
        with self._lock:
            self._waiters[waiter] = done
            if not self._running:
                threading.Thread(target=self._run, name="stillshape-async").start()
                self._running = True
        await asyncio.wrap_future(waiter)

    def _run(self) -> None:
        while True:
            try:
                self._loop.run_until(self._ready)
                ready, failure = self._ready(), None
            except Exception as error:  # the pipeline was closed
                ready, failure = [*self._waiters], error
            with self._lock:
                for waiter in ready:
                    del self._waiters[waiter]
                    with contextlib.suppress(InvalidStateError):  # it was cancelled
                        waiter.set_exception(failure) if failure else waiter.set_result(None)
                if not self._waiters:
                    self._running = False
                    return

    def _ready(self) -> list[Future[None]]:
        with self._lock:
            return [waiter for waiter, done in self._waiters.items() if waiter.cancelled() or done()]
