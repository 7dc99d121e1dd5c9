"""Finding the compiled kernels, and the few of their functions that Python calls directly. See kernels/conversion.c."""

import ctypes
import functools
import importlib.resources

from numpy.ctypeslib import ndpointer

from stillshape import system
from stillshape.errors import StillshapeError


def library_path() -> str:
    library = importlib.resources.files("stillshape") / system.KERNELS_FILE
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
    floats, doubles, codes, packed = (ndpointer(dtype, flags="C") for dtype in ("f4", "f8", "i1", "u1"))
    flag, optional = ctypes.c_bool, ctypes.c_void_p
    name = ctypes.c_char_p
    search = [floats, size, size, name, doubles, size]  # a matrix with its two sizes, an encoding, and the codes to try
    for function, result, arguments in (
        (library.stillshape_usable_kernel, name, [size]),
        (library.stillshape_encoding_name, name, [size]),
        (library.stillshape_read_memory, size, [ctypes.c_void_p, size, size, flag, ctypes.c_double]),
        (library.stillshape_sum_squares, None, [floats, size, size, floats, floats, floats]),
        (library.stillshape_pack_lines, None, [codes, size, size, size, bits, packed, size, packed]),
        (library.stillshape_unpack_fields, None, [ctypes.c_void_p, size, size, size, size, bits, bits, packed]),
        (library.stillshape_search_scales, None, [*search, optional, size, floats]),
        (library.stillshape_round_weights, None, [floats, size, bits, floats, codes]),
        (library.stillshape_round_to_table, None, [*search, floats, floats, packed, codes]),
        (library.stillshape_pack_int8, ctypes.c_ssize_t, [floats, size, size, doubles, size, floats, packed]),
        (library.stillshape_sweep_columns, None, [*search, floats, size, floats, optional, floats, codes, floats]),
        (library.stillshape_multiply, flag, [floats, size, size, size, packed, name, floats, ctypes.c_void_p, size]),
    ):
        function.restype, function.argtypes = result, arguments  # type: ignore[assignment]
    return library
