"""The C library of kernels."""

import ctypes
import functools
import importlib.resources
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stillshape.errors import StillshapeError

_LIBRARY_FILE = "libstillshape_kernels.so"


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
    library.stillshape_read_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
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
    """Bytes a second that so many threads read from memory: the best of several ways and tries."""
    parts = np.array_split(np.ones(total_bytes, np.uint8), threads)
    read = _library().stillshape_read_memory
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for streams in (1, 2, 4, 8) * 3:
            began = time.perf_counter()
            for task in [pool.submit(read, part.ctypes.data, part.nbytes, streams) for part in parts]:
                task.result()
            best = max(best, total_bytes / (time.perf_counter() - began))
    return best
