"""The AVX2 kernels' work as callgrind counts it, which unlike their time is the same in every run."""

import functools
import re

import numpy as np
import pytest

from stillshape.graph_tools.weights.encodings import ENCODINGS
from stillshape.graph_tools.weights.pack import pack
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.pipelines.engines import native
from tests.kernels import building
from tests.support.encodings import random_codes
from tests.support.operators import linear, packed

pytestmark = [pytest.mark.full, pytest.mark.skipif("avx2" not in native.usable_kernels(), reason="needs AVX2")]

OUTPUTS, INPUTS = 128, 2048  # whole strips of ROW_PANELS, as nearly all of a model's are


@pytest.fixture(scope="module")
def count(tmp_path_factory):
    """count(compiler, encoding, rows): instructions for each 32 weights."""
    folder, valgrind = tmp_path_factory.mktemp("counts"), building.require_program("valgrind")
    hosts = {compiler: building.avx2_host(folder / compiler, compiler) for compiler in ("gcc", "clang")}
    random = np.random.default_rng(0)
    matrix = random.standard_normal((OUTPUTS, INPUTS), np.float32) * (random.random((OUTPUTS, INPUTS)) < 0.3)

    def instructions(compiler, encoding, rows):
        if encoding.startswith("sparse"):
            weights = packed(quantize(matrix, ENCODINGS[encoding.removeprefix("sparse_")]), sparse=True)[0]
        elif encoding.endswith("_k"):  # GGUF's codes are only ever kept
            weights = packed(random_codes(encoding, OUTPUTS, INPUTS))[0]
        else:
            weights = pack(matrix, ENCODINGS[encoding])
        options = ["--tool=callgrind", "--toggle-collect=multiply", f"--callgrind-out-file={folder / 'counts'}"]
        run = functools.partial(building.run_in_host, [valgrind, *options, hosts[compiler]])
        linear(run, np.ones((rows, INPUTS), np.float32), weights, OUTPUTS, encoding)
        return int(re.search(r"^summary: (\d+)", (folder / "counts").read_text(), re.MULTILINE)[1]) * 32 / matrix.size

    return instructions


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.parametrize(
    "encoding", ["float16", "int8", "int6", "int4", "table3", "q6_k", "q3_k", "q2_k", "sparse_int8", "sparse_int4"]
)
def test_neither_compiler_does_much_more_than_the_other(count, encoding, rows):
    assert 1 / 1.3 < count("clang", encoding, rows) / count("gcc", encoding, rows) < 1.3


@pytest.mark.parametrize(("encoding", "most"), [("sparse_int8", 18), ("sparse_int4", 13)])
def test_a_sparse_row_takes_few_instructions(count, encoding, most):
    assert 1 < count("gcc", encoding, 1) < most
