"""The C library of kernels."""

import ctypes
import functools
import importlib.resources
import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stillshape.errors import StillshapeError

_LIBRARY_FILE = "libstillshape_kernels.so"
_WAYS_TO_READ = [(1, False), (2, False), (4, False), (8, False), (1, True), (2, True)]  # streams, and prefetching
_PROBE_SECONDS = 0.04


def library_path() -> str:
    library = importlib.resources.files("stillshape") / _LIBRARY_FILE
    if not library.is_file():
        raise StillshapeError(
            "Stillshape's kernels are not built. Python imports the bare source when it starts in a checkout: "
            "start it elsewhere, or install with `pip install -e .`."
        )
    return str(library)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    library.stillshape_usable_kernel.argtypes = [ctypes.c_size_t]
    library.stillshape_usable_kernel.restype = ctypes.c_char_p
    size = ctypes.c_size_t
    library.stillshape_read_memory.argtypes = [ctypes.c_void_p, size, size, ctypes.c_bool, ctypes.c_double]
    library.stillshape_read_memory.restype = size
    return library


def usable_kernels() -> list[str]:
    """The instruction sets that this processor runs, best first."""
    names = map(_library().stillshape_usable_kernel, itertools.count())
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
    read = _library().stillshape_read_memory
    rates: dict[tuple[int, bool], list[float]] = {way: [] for way in _WAYS_TO_READ}
    with ThreadPoolExecutor(threads) as pool:
        for way in _WAYS_TO_READ * 3:
            began = time.perf_counter()
            # All read for the same time. With equal shares of bytes, the slowest core would set the result.
            tasks = [pool.submit(read, part.ctypes.data, part.nbytes, *way, _PROBE_SECONDS) for part in parts]
            rates[way].append(sum(task.result() for task in tasks) / (time.perf_counter() - began))
    return max(map(statistics.median, rates.values()))
