"""Finding the compiled kernels, and the few of their functions that Python calls directly. See kernels/dispatch.c."""

import ctypes
import functools
import importlib.resources

import numpy as np
from numpy.ctypeslib import ndpointer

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
def functions() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    size, bits = ctypes.c_size_t, ctypes.c_int
    floats, doubles, codes = (ndpointer(dtype, flags="C") for dtype in (np.float32, np.float64, np.int8))
    for function, result, arguments in (
        (library.stillshape_usable_kernel, ctypes.c_char_p, [size]),
        (library.stillshape_read_memory, size, [ctypes.c_void_p, size, size, ctypes.c_bool, ctypes.c_double]),
        (library.stillshape_search_scales, None, [floats, size, bits, doubles, size, floats]),
        (library.stillshape_round_weights, None, [floats, size, bits, floats, codes]),
    ):
        function.restype, function.argtypes = result, arguments  # type: ignore[assignment]
    return library
