"""Every encoding in the table, on every instruction set, against numpy."""

import itertools

import numpy as np
import pytest

from stillshape import kernel_library
from stillshape.graph_tools.weights.encodings import ENCODINGS, FINE_INT8
from stillshape.graph_tools.weights.pack import pack
from tests.support.encodings import QUANTIZED, random_codes, two_of_four
from tests.support.operators import linear, look_up, packed


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected, share):
    assert np.abs(actual - expected).max() <= share * np.abs(expected).max()


def test_the_kernels_table_has_the_same_names():
    names = map(kernel_library.functions().stillshape_encoding_name, itertools.count())
    sparse = {encoding.sparse_name for encoding in ENCODINGS.values()} - {None}
    assert {name.decode() for name in itertools.takewhile(bool, names)} == {*ENCODINGS, *sparse, FINE_INT8}


@pytest.mark.parametrize("name", QUANTIZED)
def test_any_codes_and_scales_are_read_exactly(run, name):
    """Small whole inputs, with 127 once in each block, are rounded without loss. The widths end in every way."""
    for rows, inputs, outputs in (1, 1, 1), (1, 600, 70), (3, 256, 17), (10, 289, 33):
        quantized = random_codes(name, outputs, inputs, inputs)
        matrix, (weights, *_) = quantized.dequantize(inputs), packed(quantized)
        assert len(weights) == quantized.encoding.matrix_bytes(outputs, inputs)
        assert_close(look_up(run, weights, outputs, name, inputs), matrix, 2e-7)
        x = np.random.default_rng(rows).integers(-30, 31, (rows, inputs)).astype(np.float32)
        x[:, np.arange(inputs) % 32 < 8], x[:, ::32] = 0, 127  # the zeros leave room for any set's sums
        sizes = np.abs(x) @ np.abs(matrix.T)
        # Where sums need room, 127 becomes 126.9 steps, and other inputs move by as much.
        assert (np.abs(linear(run, x, weights, outputs, name) - x @ matrix.T) <= 1e-3 * sizes + 1e-6).all()


@pytest.mark.parametrize("name", QUANTIZED)
def test_no_sum_overflows(run, name):
    """Without VNNI, inputs 0 and 1 of every four are summed in one int16, and inputs 2 and 3 in another.

    Inputs of 1 and -1 give the largest sums. Their rounding is the same for all, so it scales each row's results alike.
    """
    quantized, encoding = random_codes(name, 16, 32), ENCODINGS[name]
    half = 1 << encoding.bits - 1
    extremes = (
        np.array([np.argmin(encoding.values), np.argmax(encoding.values)]) if encoding.values else (0, 2 * half - 1)
    )
    codes = np.tile(np.array([*itertools.product(np.array(extremes) - half, repeat=4)], np.int8), 8)[:, None]
    if encoding.keeps_two_of_four:
        codes *= two_of_four(np.random.default_rng(0), *codes.shape)
    quantized = quantized._replace(codes=codes)
    x, matrix = np.tile(np.array([*itertools.product((-1, 0, 1), repeat=4)], np.float32), 8), quantized.dequantize(32)
    # Even codes of up to 6 bits need no room, so nothing is lost.
    share = 1e-3 if not encoding.values and encoding.bits <= 6 else 0.02
    for rows in x, x[:1], x[-1:]:  # tiles, and the single row's own loop
        error = linear(run, rows, *packed(quantized)) - rows @ matrix.T
        assert (np.abs(error) <= share * np.abs(matrix).sum(1)).all()


@pytest.mark.parametrize("name", [*QUANTIZED, "sparse_int8", "sparse_int4"])
def test_every_size_of_tile_gives_the_same_bits(run, name):
    for inputs, sizes in (300, (1, 2, 3, 4, 5, 7, 9)), (512, (1,)):  # whole superblocks have a kernel of their own
        x = normal(0, 14, inputs)
        matrix = packed(random_codes(name.removeprefix("sparse_"), 100, inputs), "sparse" in name)
        assert matrix[-1] == name
        whole = linear(run, x, *matrix)
        for rows in sizes:
            assert np.array_equal(linear(run, x[-rows:], *matrix), whole[-rows:])


def any_weights(name, outputs, inputs):
    if name in QUANTIZED:
        return packed(random_codes(name, outputs, inputs))[0]
    return pack(normal(1, outputs, inputs), ENCODINGS[name])


@pytest.mark.parametrize(("name", "gate_name"), [*itertools.permutations(["float16", "int4", "two_of_four"], 2)])
def test_a_gate_of_any_kind_takes_the_strips_of_its_matrix(run, name, gate_name):
    weights, gate, x = any_weights(name, 200, 64), any_weights(gate_name, 200, 64), normal(0, 9, 64)
    expected = np.maximum(linear(run, x, gate, 200, gate_name), 0) * linear(run, x, weights, 200, name)
    for rows in 1, 2, 3, 5, 6:
        gated = linear(run, x[:rows], weights, 200, name, {"gate_encoding": gate_name, "activation": "relu"}, gate=gate)
        assert np.array_equal(gated, expected[:rows])


@pytest.mark.parametrize("seed", range(8))
def test_parts_and_gates_give_the_bits_of_matrices_apart(run, seed):
    random = np.random.default_rng(seed)
    names, counts = random.choice([*ENCODINGS], 4, replace=False).tolist(), random.integers(1, 90, 4).tolist()
    rows, inputs = (1, 2, 7, 140)[seed % 4], int(random.integers(1, 400))

    x, parts = normal(0, rows, inputs), [any_weights(*each, inputs) for each in zip(names, counts, strict=True)]
    apart = np.hstack([linear(run, x, *each) for each in zip(parts, counts, names, strict=True)])
    attributes = {"parts": 4, "expected_threads": 8} | {f"encoding.{index}": names[index] for index in (1, 2, 3)}
    attributes |= {f"start.{index}": sum(counts[:index]) for index in (1, 2, 3)}
    given = {"bias": normal(2, sum(counts)), "times": normal(3, *apart.shape), "residual": normal(4, *apart.shape)}
    whole = linear(run, x, np.concatenate(parts), sum(counts), names[0], attributes, 3, **given)
    assert np.array_equal(whole, (apart + given["bias"]) * given["times"] + given["residual"])

    gate = any_weights(names[1], counts[0], inputs)
    gated = linear(run, x, parts[0], counts[0], names[0], {"gate_encoding": names[1], "activation": "relu"}, gate=gate)
    assert np.array_equal(gated, np.maximum(linear(run, x, gate, counts[0], names[1]), 0) * apart[:, : counts[0]])


@pytest.mark.parametrize(
    ("changes", "inputs", "message"),
    [
        ({"parts": 5}, {}, "at most 4 parts"),
        ({"parts": 3}, {}, "encoding.2 is missing"),
        ({"start.1": 0}, {}, "start.1 is missing or out of range"),
        ({"start.1": 32}, {}, "past the outputs"),
        ({"start.1": 17}, {}, "weights has 832 elements"),
        ({"encoding.1": "sparse_int4"}, {}, "cannot be sparse"),
        ({}, {"gate": np.zeros(1088, np.uint8)}, "cannot have a gate"),
    ],
)
def test_parts_that_do_not_fit_are_errors(run, changes, inputs, message):
    attributes = {"parts": 2, "encoding.1": "int4", "start.1": 16} | changes
    with pytest.raises(Exception, match=message):
        linear(run, normal(0, 2, 32), np.zeros(544 + 288, np.uint8), 32, "int8", attributes, **inputs)
