"""Pruning and rounding of single matrices, against plain linear algebra and the uncalibrated methods."""

import numpy as np
import pytest

from stillshape import StillshapeError
from stillshape.graph_tools.compression.columns import column_sums, mean_squares
from stillshape.graph_tools.compression.factors import FullFactor, LowRankFactor
from stillshape.graph_tools.compression.hessian import DAMPING, Hessian, factor_upper, mean_product, token_weights
from stillshape.graph_tools.compression.prune import Sparsity, prune
from stillshape.graph_tools.compression.rounding import SweepingRounder, sweep_order
from stillshape.graph_tools.weights.encodings import ENCODINGS, TABLES
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.parallel import working_threads
from stillshape.pipelines.engines import native


def problem(seed, inputs, outputs=24, together=1):
    """Correlated inputs of uneven sizes, one of them dead."""
    random = np.random.default_rng(seed)
    mixing = random.standard_normal((inputs, inputs)) / np.arange(1, inputs + 1)[:, None] ** 0.5
    x = (random.standard_normal((4000, inputs)) @ mixing * random.lognormal(0, 0.5, inputs)).astype(np.float32)
    x[:, 3] = 0
    hessian = Hessian(mean_product(x, x, token_weights(x)), len(x), together=together)
    return x, random.standard_normal((outputs, inputs)).astype(np.float32), hessian


def loss(x, matrix, changed):
    return np.square(x @ (matrix - changed).T).mean()


def pruned(matrix, hessian, sparsity):
    columns = matrix.T[hessian.order]
    return prune(columns, columns == 0, hessian, Sparsity.parse(sparsity))[hessian.restore].T


def products_of(x):
    return mean_product(x, x, token_weights(x))


def rounded(matrix, x, name):
    encoding, bits = ENCODINGS[name], ENCODINGS[name].bits
    factor = FullFactor(products_of(x), len(x), sweep_order(np.square(x).mean(0), encoding.step_inputs), DAMPING)
    rounder = SweepingRounder(factor, mean_squares([column_sums(matrix)]), bits)
    quantized = rounder.round(matrix, encoding)
    assert -(2 ** (bits - 1)) <= quantized.codes.min() <= quantized.codes.max() < 2 ** (bits - 1)
    return quantized.dequantize(matrix.shape[1]) * rounder.column_scale


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (50, 129), (4500, 40), (300, 1100)])
def test_products_and_their_factor_match_numpy(tokens, width):
    random = np.random.default_rng(width)
    x, other = random.standard_normal((2, tokens, width), np.float32)
    weights, order = random.random((tokens, 1), np.float32), random.permutation(width)
    with working_threads():
        products, crossed = mean_product(x, x, weights), mean_product(x, other, weights)
        upper = factor_upper(products, np.full(width, 0.1, np.float32), order)
    np.testing.assert_allclose(products, (x * weights**2).T @ x / tokens, atol=1e-5)
    np.testing.assert_allclose(crossed, (x * weights**2).T @ other / tokens, atol=1e-5)
    np.testing.assert_allclose(upper @ upper.T, products[order][:, order] + 0.1 * np.eye(width), atol=1e-5)
    assert not np.tril(upper, -1).any()


@pytest.mark.parametrize(("tokens", "width"), [(1, 1), (5, 128), (300, 300), (400, 50)])
def test_a_low_rank_factor_is_the_factor_of_its_few_directions(tokens, width):
    """The inputs have so few directions that none is left out."""
    random = np.random.default_rng(width)
    x = (random.standard_normal((tokens, 1 + tokens // 20)) @ random.standard_normal((1 + tokens // 20, width))).astype(
        "f4"
    )
    factor, upper, memory = LowRankFactor(x, order := random.permutation(width)), np.zeros((width, width)), None
    for start in range(0, width, 128):
        span = slice(start, min(start + 128, width))
        upper[:, span] = 0 if memory is None else factor.passed_on(memory, span).T
        upper[span, span], memory = factor.within(span), factor.remember(memory, np.eye(width, dtype="f4"), span)
    expected = x.T @ x / tokens
    np.fill_diagonal(expected, factor.energy)
    np.testing.assert_allclose(upper @ upper.T, expected[order][:, order], atol=1e-3)
    assert np.array_equal(upper.diagonal(), factor.pivots) and not np.tril(upper, -1).any()


@pytest.mark.parametrize("inputs", [33, 300])
def test_knowing_a_few_inputs_beats_not_knowing(inputs):
    x, matrix, _ = problem(inputs, inputs)
    x = x * np.random.default_rng(0).lognormal(0, 1, inputs).astype(np.float32)
    factor = LowRankFactor(x[:300], sweep_order(np.square(x[:300]).mean(0), 32))
    rounder = SweepingRounder(factor, mean_squares([column_sums(matrix)]), 4)
    informed = rounder.round(matrix, TABLES[4]).dequantize(inputs) * rounder.column_scale
    assert loss(x, matrix, informed) < 0.6 * loss(x, matrix, quantize(matrix, TABLES[4]).dequantize(inputs))


@pytest.mark.parametrize("encoding", ["int4", "compact_int5", "table3"])
def test_every_instruction_set_sweeps_alike(monkeypatch, encoding):
    x, matrix, _ = problem(0, 170, outputs=37)
    results = set()
    for name in native.usable_kernels():
        monkeypatch.setenv("STILLSHAPE_ISA", name)
        results.add(rounded(matrix, x, encoding).tobytes())
    assert len(results) == 1


def test_the_sweep_makes_the_best_move_after_an_error():
    _, matrix, hessian = problem(0, 300)
    before = matrix.T.copy()
    after = before.copy()
    list(hessian.sweep(after, lambda k, current: current[0] * (k >= 140)))
    h = hessian.matrix.astype(np.float64)
    expected = before[140:] + np.linalg.solve(h[140:, 140:], h[140:, :140] @ before[:140])
    np.testing.assert_allclose(after[140:], expected, atol=2e-3)
    np.testing.assert_allclose(hessian.solve(before), np.linalg.solve(h, before), rtol=1e-2, atol=2e-2)


@pytest.mark.parametrize(("inputs", "share"), [(37, 0.5), (200, 0.5), (300, 0.7), (129, 0.1), (260, 0.95)])
def test_pruning_reaches_its_share_in_every_row_and_beats_magnitude(inputs, share):
    x, matrix, hessian = problem(inputs, inputs)
    sparse = pruned(matrix, hessian, share)
    assert ((sparse == 0).sum(1) == np.ceil(share * inputs - 1e-6)).all()
    by_magnitude = matrix * (np.abs(matrix) > np.quantile(np.abs(matrix), share))
    assert loss(x, matrix, sparse) < 0.6 * loss(x, matrix, by_magnitude)


def test_kept_weights_are_close_to_the_best_for_their_pattern():
    _, matrix, hessian = problem(1, 200)
    h = hessian.matrix[hessian.restore][:, hessian.restore].astype(np.float64)
    for row, sparse in zip(matrix, pruned(matrix, hessian, 0.5), strict=True):
        kept, best = sparse != 0, np.zeros(len(row))
        best[kept] = np.linalg.solve(h[kept][:, kept], h[kept] @ row)
        assert (row - sparse) @ h @ (row - sparse) < 1.1 * (row - best) @ h @ (row - best)


def test_two_of_every_four_neighbours_are_zero():
    x, matrix, hessian = problem(2, 268, together=4)
    sparse = pruned(matrix, hessian, "2:4")
    assert ((sparse.reshape(-1, 4) == 0).sum(1) == 2).all()
    by_magnitude = matrix * (np.abs(matrix).reshape(-1, 4).argsort().argsort() >= 2).reshape(matrix.shape)
    assert loss(x, matrix, sparse) < 0.5 * loss(x, matrix, by_magnitude)


@pytest.mark.parametrize("name", ["int4", "int8", "compact_int5", "compact_int6", "table4", "table3", "table2"])
@pytest.mark.parametrize("inputs", [33, 300])
def test_rounding_beats_uncalibrated(name, inputs):
    x, matrix, _ = problem(len(name), inputs)
    plain = quantize(matrix, ENCODINGS[name]).dequantize(inputs)
    assert loss(x, matrix, rounded(matrix, x, name)) < 0.6 * loss(x, matrix, plain)


@pytest.mark.parametrize("inputs", [64, 100, 268])
def test_a_sweep_with_a_step_for_two_blocks_beats_uncalibrated(inputs):
    x, matrix, hessian = problem(inputs, inputs, together=4)
    matrix = pruned(matrix, hessian, "2:4")
    swept, plain = rounded(matrix, x, "two_of_four"), quantize(matrix, ENCODINGS["two_of_four"]).dequantize(inputs)
    assert not swept[matrix == 0].any() and loss(x, matrix, swept) < loss(x, matrix, plain)


@pytest.mark.parametrize("seed", range(4))
def test_a_zero_stays_zero(seed):
    x, matrix, hessian = problem(seed, 140, together=4)
    random = np.random.default_rng(seed)
    matrix *= random.random(matrix.shape) < random.random((len(matrix), 1))
    matrix[5] = matrix[:, 7] = 0
    results = [rounded(matrix, x, name) for name in ("int4", "compact_int5", "table4", "table3", "int8")]
    for result in *results, pruned(matrix, hessian, 0.3), pruned(matrix, hessian, "2:4"):
        assert np.isfinite(result).all()
        assert not result[matrix == 0].any()


def test_inputs_that_are_all_zero_leave_plain_rounding():
    x, matrix = np.zeros((300, 40), np.float32), np.random.default_rng(0).standard_normal((8, 40), np.float32)
    np.testing.assert_allclose(rounded(matrix, x, "int8"), matrix, atol=0.05)


@pytest.mark.parametrize("value", [0, 1, 50, -0.5, "half", "4:8", "", "nan", True, [0.5]])
def test_a_bad_sparsity_is_refused(value):
    with pytest.raises(StillshapeError, match="between 0 and 1, or 2:4"):
        Sparsity.parse(value)


@pytest.mark.parametrize("seed", range(3))
def test_pruning_keeps_what_a_few_loud_tokens_give(seed):
    """They are an attention sink's, which every later token reads."""
    random = np.random.default_rng(seed)
    x, matrix = random.standard_normal((4000, 128), np.float32), random.standard_normal((24, 128), np.float32)
    x[::1000] = 200 * x[0]
    result = pruned(matrix, Hessian(mean_product(x, x, token_weights(x, pruning=True)), len(x)), 0.7)
    loud, others = (loss(rows, matrix, result) / loss(rows, matrix, 0) for rows in (x[:1], x[1:1000]))
    assert loud < 0.01 * others
