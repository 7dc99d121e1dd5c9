"""Rounding weights to codes, against numpy, on every instruction set."""

import numpy as np
import pytest

from stillshape import StillshapeError
from stillshape.graph_tools.weights.pack import pack, round_and_pack
from stillshape.graph_tools.weights.quantize import BLOCK, CODE_BITS, quantize
from stillshape.pipelines.engines import native

BITS = sorted(CODE_BITS.values())


def random_matrix(seed):
    """Of any shape, with rows of very different sizes, outliers, zeros and whole blocks of zeros."""
    random = np.random.default_rng(seed)
    rows, width = random.integers(1, 40), random.integers(1, 300)
    matrix = random.standard_t(3, (rows, width)) * 10 ** random.uniform(-1.5, 2, (rows, 1))
    matrix[random.random(matrix.shape) < random.choice([0, 0.5, 0.97])] = 0
    return matrix.astype(np.float32)


@pytest.mark.parametrize("bits", BITS)
def test_codes_are_the_nearest_and_scales_beat_the_obvious_ones(bits):
    half, errors, obvious_errors = 2 ** (bits - 1), 0, 0
    for matrix in map(random_matrix, range(40)):
        codes, scales, *_ = quantize(matrix, bits)
        blocks = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK))).reshape(codes.shape).astype(np.float64)
        steps, peaks = scales.astype(np.float64)[..., None], np.abs(blocks).max(-1, keepdims=True)
        exact = np.clip(blocks / np.where(steps, steps, 1), -half, half - 1)
        assert np.abs(codes - exact).max() <= 0.5001
        assert not codes[blocks == 0].any()
        relative = blocks / np.where(peaks, peaks, 1)
        errors += np.square(relative - codes * steps / np.where(peaks, peaks, 1)).sum()
        obvious_errors += np.square(relative - np.rint(relative * (half - 1)) / (half - 1)).sum()
    assert errors < 0.85 * obvious_errors


@pytest.mark.parametrize("bits", BITS)
def test_every_instruction_set_writes_the_same_bytes(bits, monkeypatch):
    written = set()
    for name in [*native.usable_kernels(), "one that cannot run"]:
        monkeypatch.setenv("STILLSHAPE_ISA", name)
        matrices = list(map(random_matrix, range(20)))
        results = [quantize(matrix, bits) for matrix in matrices]
        results += [quantize(matrix, bits, compact=True, costs=1 + np.abs(matrix[0])) for matrix in matrices]
        written.add(b"".join(part.tobytes() for result in results for part in result if part is not None))
    assert len(written) == 1


@pytest.mark.parametrize("isa", native.usable_kernels())
@pytest.mark.parametrize("size", [1e-7, 1e-4, 1, 100])
def test_int8_in_one_pass_has_the_bytes_of_two(isa, size, monkeypatch):
    """The smaller sizes give scales that are subnormal in float16, or zero."""
    monkeypatch.setenv("STILLSHAPE_ISA", isa)
    for seed in range(30):
        matrix = random_matrix(seed) * np.float32(size)
        scale = np.random.default_rng(seed).lognormal(0, 0.5, matrix.shape[1]).astype(np.float32) if seed % 3 else None
        band, zeros = round_and_pack(matrix, scale, 8, compact=False)
        assert band.panels.tobytes() == pack(matrix if scale is None else matrix / scale, "int8").tobytes()
        assert zeros == np.count_nonzero(matrix == 0)


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize("size", [1e-3, 1, 30])
def test_a_byte_for_a_scale_loses_next_to_nothing(bits, size):
    errors = np.zeros(2)
    for matrix in (random_matrix(seed) * np.float32(size) for seed in range(40)):
        compact, plain = (
            quantize(matrix, bits, compact=choice).dequantize(matrix.shape[1]) for choice in (True, False)
        )
        assert not compact[matrix == 0].any()
        peaks = np.abs(matrix).max(1, keepdims=True) + 1e-30
        errors += [np.square((each - matrix) / peaks).sum() for each in (compact, plain)]
    assert errors[0] < 1.12 * errors[1]


def test_a_huge_weight_does_not_erase_the_rest_of_its_row():
    matrix = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    matrix[:, 0] = 2000
    rest = quantize(matrix, 4, compact=True).dequantize(256)[:, BLOCK:]
    assert np.square(rest - matrix[:, BLOCK:]).mean() < 0.5


def test_costs_move_the_error_to_the_cheap_columns():
    random = np.random.default_rng(0)
    matrix, costs = random.standard_normal((200, 70), np.float32), random.lognormal(0, 2, 70)
    weighed, plain = (np.square(quantize(matrix, 4, costs=each).dequantize(70) - matrix) for each in (costs, None))
    assert (weighed @ costs).sum() < 0.8 * (plain @ costs).sum()


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("column", [0, 17, 40])
def test_a_weight_that_no_scale_holds_is_refused(weight, column):
    matrix = np.ones((3, 41), np.float32)
    matrix[2, column] = weight
    with pytest.raises(StillshapeError, match="too large"):
        quantize(matrix, 8)
    with pytest.raises(StillshapeError, match="too large"):
        round_and_pack(matrix, None, 8, compact=False)
