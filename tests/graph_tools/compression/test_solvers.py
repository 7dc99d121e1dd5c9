"""Pruning and rounding of single matrices, against plain linear algebra and the uncalibrated methods."""

import numpy as np
import pytest

from stillshape import StillshapeError
from stillshape.graph_tools.compression.curvature import Curvature, mean_product, token_weights
from stillshape.graph_tools.compression.prune import Sparsity, prune
from stillshape.graph_tools.compression.rounding import balance_columns, round_columns
from stillshape.graph_tools.weights.quantize import quantize


def problem(seed, inputs, outputs=24, together=1):
    """Correlated inputs of uneven sizes, one of them dead."""
    random = np.random.default_rng(seed)
    mixing = random.standard_normal((inputs, inputs)) / np.arange(1, inputs + 1)[:, None] ** 0.5
    x = (random.standard_normal((4000, inputs)) @ mixing * random.lognormal(0, 0.5, inputs)).astype(np.float32)
    x[:, 3] = 0
    curvature = Curvature(mean_product(x, x, token_weights(x)), len(x), together=together)
    return x, random.standard_normal((outputs, inputs)).astype(np.float32), curvature


def loss(x, matrix, changed):
    return np.square(x @ (matrix - changed).T).mean()


def pruned(matrix, curvature, sparsity):
    columns = matrix.T[curvature.order]
    return prune(columns, columns == 0, curvature, Sparsity.parse(sparsity))[curvature.restore].T


def rounded(matrix, curvature, bits):
    columns = matrix.T[curvature.order]
    scale = balance_columns(columns, curvature, bits)
    quantized = round_columns(columns, columns == 0, scale, curvature, bits)
    assert -(2 ** (bits - 1)) <= quantized.codes.min() <= quantized.codes.max() < 2 ** (bits - 1)
    return quantized.dequantize(len(scale)) * scale[curvature.restore]


def test_the_sweep_makes_the_best_move_after_an_error():
    _, matrix, curvature = problem(0, 300)
    before = matrix.T.copy()
    after = before.copy()
    list(curvature.sweep(after, lambda k, current: current[0] * (k >= 140)))
    hessian = curvature.hessian.astype(np.float64)
    expected = before[140:] + np.linalg.solve(hessian[140:, 140:], hessian[140:, :140] @ before[:140])
    np.testing.assert_allclose(after[140:], expected, atol=2e-3)
    np.testing.assert_allclose(curvature.solve(before), np.linalg.solve(hessian, before), rtol=1e-2, atol=2e-2)


@pytest.mark.parametrize(("inputs", "share"), [(37, 0.5), (200, 0.5), (300, 0.7), (129, 0.1), (260, 0.95)])
def test_pruning_reaches_its_share_in_every_row_and_beats_magnitude(inputs, share):
    x, matrix, curvature = problem(inputs, inputs)
    sparse = pruned(matrix, curvature, share)
    assert ((sparse == 0).sum(1) == np.ceil(share * inputs - 1e-6)).all()
    by_magnitude = matrix * (np.abs(matrix) > np.quantile(np.abs(matrix), share))
    assert loss(x, matrix, sparse) < 0.6 * loss(x, matrix, by_magnitude)


def test_kept_weights_are_close_to_the_best_for_their_pattern():
    _, matrix, curvature = problem(1, 200)
    hessian = curvature.hessian[curvature.restore][:, curvature.restore].astype(np.float64)
    for row, sparse in zip(matrix, pruned(matrix, curvature, 0.5), strict=True):
        kept, best = sparse != 0, np.zeros(len(row))
        best[kept] = np.linalg.solve(hessian[kept][:, kept], hessian[kept] @ row)
        assert (row - sparse) @ hessian @ (row - sparse) < 1.1 * (row - best) @ hessian @ (row - best)


def test_two_of_every_four_neighbours_are_zero():
    x, matrix, curvature = problem(2, 268, together=4)
    sparse = pruned(matrix, curvature, "2:4")
    assert ((sparse.reshape(-1, 4) == 0).sum(1) == 2).all()
    by_magnitude = matrix * (np.abs(matrix).reshape(-1, 4).argsort().argsort() >= 2).reshape(matrix.shape)
    assert loss(x, matrix, sparse) < 0.5 * loss(x, matrix, by_magnitude)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("inputs", [33, 300])
def test_rounding_beats_uncalibrated(bits, inputs):
    x, matrix, curvature = problem(bits, inputs)
    plain = quantize(matrix, bits).dequantize(inputs)
    assert loss(x, matrix, rounded(matrix, curvature, bits)) < 0.6 * loss(x, matrix, plain)


@pytest.mark.parametrize("seed", range(4))
def test_a_zero_stays_zero(seed):
    _, matrix, curvature = problem(seed, 140, together=4)
    random = np.random.default_rng(seed)
    matrix *= random.random(matrix.shape) < random.random((len(matrix), 1))
    matrix[5] = matrix[:, 7] = 0
    results = [rounded(matrix, curvature, bits) for bits in (4, 8)]
    for result in *results, pruned(matrix, curvature, 0.3), pruned(matrix, curvature, "2:4"):
        assert np.isfinite(result).all()
        assert not result[matrix == 0].any()


def test_inputs_that_are_all_zero_leave_plain_rounding():
    x, matrix = np.zeros((300, 40), np.float32), np.random.default_rng(0).standard_normal((8, 40), np.float32)
    curvature = Curvature(mean_product(x, x, token_weights(x)), len(x))
    np.testing.assert_allclose(rounded(matrix, curvature, 8), matrix, atol=0.05)


@pytest.mark.parametrize("value", [0, 1, 50, -0.5, "half", "4:8", "", "nan", True, [0.5]])
def test_a_bad_sparsity_is_refused(value):
    with pytest.raises(StillshapeError, match="between 0 and 1, or 2:4"):
        Sparsity.parse(value)
