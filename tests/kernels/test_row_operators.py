"""Embedding, Norm, Pick and Rotation."""

import numpy as np
import pytest

from tests.kernels.test_linear import ENCODINGS, normal, pack, stored_values
from tests.support.operators import ints, normalize

TABLE = {"entries": 37, "width": 70}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_embedding_reads_rows_of_a_packed_matrix(run, encoding):
    table = normal(0, 37, 70) * np.logspace(-6, 2, 37, dtype=np.float32)[:, None]  # down to subnormal float16
    scale, offset, residual = normal(1, 70), normal(2, 70), normal(3, 37, 70)
    inputs = {"ids": ints(*range(37)[::-1]), "weights": pack(table, encoding)}
    expected = stored_values(table, encoding)[::-1]
    assert np.array_equal(run("Embedding", inputs, TABLE | {"encoding": encoding}), expected)
    inputs |= {"column_scale": scale, "column_offset": offset, "residual": residual}
    actual = run("Embedding", inputs, TABLE | {"encoding": encoding, "scale": 0.5})
    np.testing.assert_allclose(actual, (expected * scale + offset) * 0.5 + residual, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("token", [-1, 37, 2**31 - 1])
def test_embedding_refuses_ids_outside_its_table(run, token):
    inputs = {"ids": ints(0, token), "weights": pack(normal(0, 37, 70), "int8")}
    with pytest.raises(Exception, match=f"id {token} is outside"):
        run("Embedding", inputs, TABLE | {"encoding": "int8"})


@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("width", [1, 7, 64, 100])
def test_norm(run, kind, width):
    x, weight, bias = normal(0, 3, width) + 30, normal(1, width), normal(2, width)
    actual = run("Norm", {"x": x, "weight": weight, "bias": bias}, {"norm": kind, "epsilon": 0.01})
    np.testing.assert_allclose(actual, normalize(x, kind, weight, bias, 0.01), atol=1e-4)
    summed = run("Norm", {"x": x, "weight": weight, "bias": bias, "residual": x}, {"norm": kind, "epsilon": 0.01})
    assert np.array_equal(summed, actual + x)


def test_pick(run):
    x = normal(0, 5, 9)
    assert np.array_equal(run("Pick", {"x": x, "rows": ints(4, 0, 77), "live": ints(2)})[:2], x[[4, 0]])
    for row in 5, -1:
        with pytest.raises(Exception, match=f"row {row} is outside"):
            run("Pick", {"x": x, "rows": ints(row)})


def test_rotation(run):
    positions, frequencies = ints(0, 1, 100000), np.array([1, 0.3, 1e-4], np.float32)
    angles = (positions[:, None].astype(np.float32) * frequencies).astype(np.float64)
    actual = run("Rotation", {"positions": positions, "frequencies": frequencies}, {"scale": 1.5})
    np.testing.assert_allclose(actual, 1.5 * np.concatenate([np.cos(angles), np.sin(angles)], -1), atol=1e-6)
