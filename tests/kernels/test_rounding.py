"""Rounding weights to codes, against numpy, on every instruction set."""

import numpy as np
import pytest

from stillshape import StillshapeError
from stillshape.graph_tools.weights.encodings import BLOCK, COMPACT, EVEN, TABLES, TWO_OF_FOUR
from stillshape.graph_tools.weights.pack import pack, round_and_pack
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.pipelines.engines import native
from tests.support.encodings import two_of_four

BITS = sorted(EVEN)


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
        _, codes, scales, *_ = quantize(matrix, EVEN[bits])
        blocks = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK))).reshape(codes.shape).astype(np.float64)
        steps, peaks = scales.astype(np.float64)[..., None], np.abs(blocks).max(-1, keepdims=True)
        exact = np.clip(blocks / np.where(steps, steps, 1), -half, half - 1)
        assert np.abs(codes - exact).max() <= 0.5001
        assert not codes[blocks == 0].any()
        relative = blocks / np.where(peaks, peaks, 1)
        errors += np.square(relative - codes * steps / np.where(peaks, peaks, 1)).sum()
        obvious_errors += np.square(relative - np.rint(relative * (half - 1)) / (half - 1)).sum()
    assert errors < 0.85 * obvious_errors


@pytest.mark.parametrize("encoding", [*EVEN.values(), *COMPACT.values(), *TABLES.values()], ids=lambda each: each.name)
def test_every_instruction_set_writes_the_same_bytes(encoding, monkeypatch):
    written = set()
    for name in [*native.usable_kernels(), "one that cannot run"]:
        monkeypatch.setenv("STILLSHAPE_ISA", name)
        matrices = list(map(random_matrix, range(20)))
        results = [quantize(matrix, encoding) for matrix in matrices]
        results += [quantize(matrix, encoding, 1 + np.abs(matrix[0])) for matrix in matrices]
        written.add(b"".join(part.tobytes() for result in results for part in result.arrays if part is not None))
    assert len(written) == 1


@pytest.mark.parametrize("isa", native.usable_kernels())
@pytest.mark.parametrize("size", [1e-7, 1e-4, 1, 100])
def test_int8_in_one_pass_has_the_bytes_of_two(isa, size, monkeypatch):
    """The smaller sizes give scales that are subnormal in float16, or zero."""
    monkeypatch.setenv("STILLSHAPE_ISA", isa)
    for seed in range(30):
        matrix = random_matrix(seed) * np.float32(size)
        scale = np.random.default_rng(seed).lognormal(0, 0.5, matrix.shape[1]).astype(np.float32) if seed % 3 else None
        band, zeros = round_and_pack(matrix, scale, EVEN[8])
        assert band.panels.tobytes() == pack(matrix if scale is None else matrix / scale, EVEN[8]).tobytes()
        assert zeros == np.count_nonzero(matrix == 0)


@pytest.mark.parametrize("bits", [4, 5, 6])
@pytest.mark.parametrize("size", [1e-3, 1, 30])
def test_a_byte_for_a_scale_loses_next_to_nothing(bits, size):
    errors = np.zeros(2)
    for matrix in (random_matrix(seed) * np.float32(size) for seed in range(40)):
        compact, plain = (quantize(matrix, kind[bits]).dequantize(matrix.shape[1]) for kind in (COMPACT, EVEN))
        assert not compact[matrix == 0].any()
        peaks = np.abs(matrix).max(1, keepdims=True) + 1e-30
        errors += [np.square((each - matrix) / peaks).sum() for each in (compact, plain)]
    assert errors[0] < 1.12 * errors[1]


def test_a_huge_weight_does_not_erase_the_rest_of_its_row():
    matrix = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    matrix[:, 0] = 2000
    rest = quantize(matrix, COMPACT[4]).dequantize(256)[:, BLOCK:]
    assert np.square(rest - matrix[:, BLOCK:]).mean() < 0.5


@pytest.mark.parametrize("encoding", [EVEN[4], TABLES[3]], ids=lambda each: each.name)
def test_costs_move_the_error_to_the_cheap_columns(encoding):
    random = np.random.default_rng(0)
    matrix, costs = random.standard_normal((200, 70), np.float32), random.lognormal(0, 2, 70)
    weighed, plain = (np.square(quantize(matrix, encoding, each).dequantize(70) - matrix) for each in (costs, None))
    assert (weighed @ costs).sum() < 0.8 * (plain @ costs).sum()


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("column", [0, 17, 40])
def test_a_weight_that_no_scale_holds_is_refused(weight, column):
    matrix = np.ones((3, 41), np.float32)
    matrix[2, column] = weight
    for encoding in EVEN[8], TABLES[3]:
        with pytest.raises(StillshapeError, match="too large"):
            quantize(matrix, encoding)
    with pytest.raises(StillshapeError, match="too large"):
        round_and_pack(matrix, None, EVEN[8])


@pytest.mark.parametrize(("bits", "most"), [(4, 0.0062), (3, 0.025), (2, 0.097)])
def test_a_table_beats_the_best_fixed_levels_for_normal_weights(bits, most):
    """Lloyd and Max's levels, with no scale for each block, give 0.0095, 0.0345 and 0.1175."""
    sizes = np.logspace(-4, 2, 64, dtype=np.float32)[:, None]
    matrix = np.random.default_rng(0).standard_normal((64, 1000), np.float32) * sizes
    assert np.square((quantize(matrix, TABLES[bits]).dequantize(1000) - matrix) / sizes).mean() < most


@pytest.mark.parametrize("bits", TABLES)
def test_table_codes_are_the_nearest_and_keep_a_huge_weight(bits):
    for matrix in map(random_matrix, range(30)):
        quantized, width = quantize(matrix, TABLES[bits]), matrix.shape[1]
        rounded, steps = quantized.dequantize(width), quantized.steps.repeat(BLOCK, 1)[:, :width]
        least = np.abs(matrix[..., None] - steps[..., None] * TABLES[bits].values).min(-1)
        assert (np.abs(rounded - matrix) <= least + 1e-3 * np.abs(steps)).all()
        assert bits == 2 or not rounded[matrix == 0].any()
    matrix = np.random.default_rng(0).standard_normal((8, 4096), np.float32)
    matrix[:, 5] = [30, -30, 100, -100, 300, -300, 3000, -3000]
    if bits > 2:  # with no zero among its values, table2 would spoil the rest of the block more
        np.testing.assert_allclose(quantize(matrix, TABLES[bits]).dequantize(6)[:, 5], matrix[:, 5], rtol=0.2)


@pytest.mark.parametrize("width", [64, 96, 300])
def test_two_of_four_keeps_its_zeros_in_under_3_3_bits(width):
    random = np.random.default_rng(0)
    matrix = random.standard_normal((40, width), np.float32) * two_of_four(random, 40, width)
    rounded = quantize(matrix, TWO_OF_FOUR).dequantize(width)
    assert not rounded[matrix == 0].any() and np.square(rounded - matrix).sum() < 0.008 * np.square(matrix).sum()
    assert 8 * TWO_OF_FOUR.matrix_bytes(16, 64 * width) / (16 * 64 * width) == 3.25
