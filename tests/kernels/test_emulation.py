"""The emulated processors take the paths that they are named for, whatever processor runs them."""

import ctypes
import functools

import numpy as np
import pytest

from stillshape.graph_tools.weights.encodings import EVEN
from stillshape.graph_tools.weights.quantize import quantize
from tests.kernels import building
from tests.kernels.conftest import EMULATED
from tests.support.operators import linear, packed, run_operator

CASES = [(bits, sparse, rows) for bits in (4, 8) for sparse in (False, True) for rows in (1, 4)]
ONE_STREAM = {  # of bits, sparse and rows, as docs/development.md states them
    "avx512 emulated as Zen 4": [(4, False, 1)],
    "avx512 emulated as Zen 5": [(4, False, 1), (4, True, 1), (8, False, 1), (8, False, 4), (8, True, 1)],
}


@pytest.mark.parametrize("processor", EMULATED)
def test_only_zen_4_and_5_read_one_stream(processor, monkeypatch):
    for variable, value in {"STILLSHAPE_ISA": processor.split()[0], **EMULATED[processor]}.items():
        monkeypatch.setenv(variable, value)
    library, random = building.emulated_library(), np.random.default_rng(0)
    prefetches = ctypes.c_size_t.in_dll(ctypes.CDLL(library), "one_stream_prefetches")

    def reads_one_stream(bits, sparse, rows):
        matrix = packed(quantize(random.standard_normal((128, 64), np.float32), EVEN[bits]), sparse)
        prefetches.value = 0
        linear(functools.partial(run_operator, library), np.ones((rows, 64), np.float32), *matrix)
        return prefetches.value > 0

    assert [case for case in CASES if reads_one_stream(*case)] == ONE_STREAM.get(processor, [])
