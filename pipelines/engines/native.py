"""What this processor can do: the instruction sets that it runs, and its memory bandwidth."""

import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stillshape import kernel_library
from stillshape.errors import StillshapeError

_WAYS_TO_READ = [(1, False), (2, False), (4, False), (8, False), (1, True), (2, True)]  # streams, and prefetching
_PROBE_SECONDS = 0.04


def usable_kernels() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    names = map(kernel_library.functions().stillshape_usable_kernel, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def kernel_name() -> str:
    """The instruction set that a session made now would use."""
    usable = usable_kernels()
    wanted = os.environ.get("STILLSHAPE_ISA") or usable[0]
    if wanted not in usable:
        raise StillshapeError(f"STILLSHAPE_ISA is {wanted!r}, but this processor runs only: {', '.join(usable)}.")
    return wanted


def read_bandwidth(threads: int, total_bytes: int = 1 << 30) -> float:
    """Bytes a second that so many threads keep up from memory, in the best of several ways of reading."""
    parts = np.array_split(np.ones(total_bytes, np.uint8), threads)
    read = kernel_library.functions().stillshape_read_memory
    rates: dict[tuple[int, bool], list[float]] = {way: [] for way in _WAYS_TO_READ}
    with ThreadPoolExecutor(threads) as pool:
        for way in _WAYS_TO_READ * 3:
            began = time.perf_counter()
            # All read for the same time. With equal shares of bytes, the slowest core would set the result.
            tasks = [pool.submit(read, part.ctypes.data, part.nbytes, *way, _PROBE_SECONDS) for part in parts]
            rates[way].append(sum(task.result() for task in tasks) / (time.perf_counter() - began))
    return max(map(statistics.median, rates.values()))
