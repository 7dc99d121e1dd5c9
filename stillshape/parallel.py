"""Sharing a conversion's work among the cores. numpy and the kernels let go of the interpreter while they compute.

Work is cut by its size and never by the count of threads, so that the count changes no result.
"""

import contextlib
import contextvars
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from stillshape.resources import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_POOL: contextvars.ContextVar[ThreadPoolExecutor | None] = contextvars.ContextVar("pool", default=None)
_LIMITING = threading.Lock()  # numpy's limit is the whole process's, so of conversions that overlap only one sets it


@contextlib.contextmanager
def working_threads() -> Iterator[None]:
    """Within this, `in_parallel` has threads. numpy's own are off, since they would spin on the same cores."""
    import threadpoolctl

    with contextlib.ExitStack() as stack:
        limit = None
        if _LIMITING.acquire(blocking=False):
            stack.callback(_LIMITING.release)
            limit = partial(threadpoolctl.ThreadpoolController().limit, limits=1, user_api="blas")
            stack.enter_context(limit())
        # Each thread sets it again, for the builds of numpy whose limit is a thread's own.
        pool = stack.enter_context(ThreadPoolExecutor(usable_cores(), "stillshape", limit))
        stack.callback(_POOL.reset, _POOL.set(pool))
        yield


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results, in order. A call from inside such work runs on its own thread alone."""
    items, pool, context = list(items), _POOL.get(), contextvars.copy_context()
    if pool is None or len(items) < 2:
        return [work(item) for item in items]
    context.run(_POOL.set, None)  # the rest of it, such as numpy's error state, carries over
    return list(pool.map(lambda item: context.copy().run(work, item), items))


def pieces(length: int, most: int, multiple: int = 1) -> list[slice]:
    """range(length) in even pieces of at most `most`. Each starts at a multiple of `multiple`, as `most` is one."""
    units, count = -(-length // multiple), -(-length // most)
    count = min(count + count % 2, units) if count > 1 else count  # an odd count would leave one of two cores idle
    edges = [min(units * index // count * multiple, length) for index in range(count)]
    return [slice(start, stop) for start, stop in itertools.pairwise([*edges, length])]
