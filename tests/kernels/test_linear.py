import math

import numpy as np
import pytest

from stillshape.graph_tools.weights import encodings
from stillshape.graph_tools.weights import pack as packing
from stillshape.graph_tools.weights.encodings import EVEN
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.graph_tools.weights.quantized import Quantized
from tests.support.operators import ints, linear, normalize, packed

CODE_BITS = {encoding.name: bits for bits, encoding in EVEN.items()}
ENCODINGS = ["float32", "float16", *CODE_BITS]  # test_encodings.py reads the others
# rows, inputs, outputs: around every tile, band, block, chunk and panel edge
SIZES = [(1, 1, 1), (1, 97, 200), (2, 32, 16), (5, 33, 17), (7, 1100, 70), (17, 70, 130), (133, 40, 50)]
ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pack(matrix, encoding):
    return packing.pack(matrix, encodings.ENCODINGS[encoding])


def stored_values(matrix, encoding):
    if encoding in CODE_BITS:
        return quantize(matrix, EVEN[CODE_BITS[encoding]]).dequantize(matrix.shape[1]).astype(np.float64)
    return matrix.astype(encoding).astype(np.float64)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES)
def test_product_matches_numpy(run, encoding, rows, inputs, outputs):
    x, matrix = normal(0, rows, inputs), normal(1, outputs, inputs)
    expected = x @ stored_values(matrix, encoding).T
    error = linear(run, x, pack(matrix, encoding), outputs, encoding) - expected
    assert np.abs(error).max() <= (0.05 if encoding in CODE_BITS else 1e-5) * math.sqrt(inputs)


@pytest.mark.parametrize("leading", [(0,), (1, 0), (0, 3)])
def test_an_expert_that_gets_no_token_gives_no_rows(run, leading):
    weights = pack(normal(1, 20, 40), "int8")
    assert linear(run, normal(0, *leading, 40), weights, 20, "int8").shape == (*leading, 20)


@pytest.mark.parametrize("encoding", CODE_BITS)
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_every_code_is_read_exactly(run, encoding, rows):
    """An input with one feature is quantized without loss, so it reads a column of the matrix."""
    matrix = normal(0, 40, 70)
    for first in range(0, 70, max(rows, 9)):
        x = np.eye(rows, 70, first, np.float32)
        expected = x @ stored_values(matrix, encoding).T
        np.testing.assert_allclose(linear(run, x, pack(matrix, encoding), 40, encoding), expected, 3e-3, 1e-6)


@pytest.mark.parametrize("bits", EVEN)
@pytest.mark.parametrize("rows", [1, 64])
def test_extreme_codes_do_not_saturate(run, bits, rows):
    half, random = 1 << bits - 1, np.random.default_rng(0)
    codes = np.array([half - 1, -half], np.int8)[:, None, None] * np.ones((2, 2, 32), np.int8)
    x = np.where(random.random((rows, 64)) < np.linspace(1, 0, rows)[:, None], 1, -1) * random.uniform(
        0.97, 1, (rows, 64)
    )
    quantized = Quantized(EVEN[bits], codes, np.ones((2, 2), np.float16))
    actual = linear(run, x.astype(np.float32), *packed(quantized))
    np.testing.assert_allclose(actual, x @ quantized.dequantize(64).T, atol=0.008 * 64 * half)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_row_is_bit_identical_in_any_company(run, encoding):
    x, weights = normal(0, 140, 1100), pack(normal(1, 70, 1100), encoding)
    whole = linear(run, x, weights, 70, encoding, threads=3)
    for start, count in (0, 1), (139, 1), (3, 2), (5, 4), (9, 5), (20, 7), (100, 16):
        assert np.array_equal(
            linear(run, x[start : start + count], weights, 70, encoding), whole[start : start + count]
        )


@pytest.mark.parametrize("seed", range(24))
def test_no_count_of_threads_changes_a_bit(run, seed):
    """More threads get narrower strips and shorter bands."""
    random = np.random.default_rng(seed)
    rows, inputs, outputs = (1, 2, 7, 150)[seed % 4], *map(int, random.integers(1, [300, 700]))
    matrices = normal(1, 2, outputs, inputs) * (random.random((2, outputs, inputs)) < 0.3)
    encoding = [*ENCODINGS, "sparse_int8", "sparse_int4"][seed // 3]
    if encoding in ENCODINGS:
        up, gate = (pack(matrix, encoding) for matrix in matrices)
    else:
        up, gate = (packed(quantize(matrix, EVEN[int(encoding[-1])]), True)[0] for matrix in matrices)

    def product(threads):
        attributes = {"activation": "silu", "expected_threads": threads}
        given = {"gate": gate, "residual": normal(2, rows, outputs)}
        return linear(run, normal(0, rows, inputs), up, outputs, encoding, attributes, threads, **given)

    alone = product(1)
    for threads in 2, 8, 64:
        assert np.array_equal(product(threads), alone)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_their_formulas(run, name):
    x = np.concatenate([np.linspace(-12, 12, 2001), [-1e4, -100, 100, 1e4]]).astype(np.float32)[:, None]
    actual = linear(run, x, pack(np.ones((1, 1), np.float32), "float32"), 1, "float32", {"activation": name})
    np.testing.assert_allclose(actual, ACTIVATIONS[name](x.astype(np.float64)), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("encoding", ["float32", "int8"])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_everything_folded_in(run, encoding, kind):
    x, up, gate = normal(0, 2, 3, 45) + 1, normal(1, 21, 45) / 7, normal(2, 21, 45) / 7
    sizes = {"norm_weight": 45, "norm_bias": 45, "column_scale": 45, "column_offset": 45, "bias": 21, "gate_bias": 21}
    given = {name: normal(seed, size) / 2 for seed, (name, size) in enumerate(sizes.items(), 3)}
    given["residual"] = normal(9, 2, 3, 21)
    attributes = {"norm": kind, "epsilon": 0.1, "activation": "silu"}
    actual = linear(
        run, x, pack(up, encoding), 21, encoding, attributes, gate=pack(gate, encoding), live=ints(5), **given
    )

    normed = normalize(x, kind, given["norm_weight"], given["norm_bias"], 0.1)
    up, gate = (stored_values(m, encoding) * given["column_scale"] + given["column_offset"] for m in (up, gate))
    gated = ACTIVATIONS["silu"](normed @ gate.T + given["gate_bias"]) * (normed @ up.T + given["bias"])
    expected = (gated + given["residual"]).reshape(6, 21)
    np.testing.assert_allclose(actual.reshape(6, 21)[:5], expected[:5], atol=1e-4 if encoding == "float32" else 0.1)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_values_that_are_not_finite_spoil_their_own_row_only(run, encoding, poison):
    x = normal(0, 3, 64)
    x[1, 37] = poison
    actual = linear(run, x, pack(normal(1, 16, 64), encoding), 16, encoding)
    assert np.isfinite(actual).tolist() == [[True] * 16, [False] * 16, [True] * 16]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), SIZES)
def test_sparse_equals_dense(run, bits, rows, inputs, outputs):
    random, x = np.random.default_rng(inputs), normal(0, rows, inputs)
    for density in 0, 0.3, 1, random.random((outputs, 1)).round(), random.random(inputs):
        quantized = quantize(normal(1, outputs, inputs) * (random.random((outputs, inputs)) < density), EVEN[bits])
        dense, sparse = (linear(run, x, *packed(quantized, choice)) for choice in (False, True))
        assert np.array_equal(dense, sparse)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 2])
def test_every_mask_of_a_shuffle_is_spread(run, bits, rows):
    """16 bytes are 4 rows of 4 inputs. Each of their masks occurs twice, once in either half of a 32-byte shuffle."""
    random, masks = np.random.default_rng(0), np.arange(1 << 16, dtype="<u2")
    kept = np.unpackbits(np.stack([masks, random.permutation(masks)], 1).view(np.uint8), bitorder="little")
    lines = kept.reshape(-1, 16, bits, 16, 4).repeat(8 // bits, 2)  # [panel, block, group, row, input]
    kept = lines.transpose(0, 3, 1, 2, 4).reshape(-1, 16, 32)
    codes = (random.integers(1, 1 << bits - 1, kept.shape) * random.choice([-1, 1], kept.shape) * kept).astype(np.int8)
    quantized, x = Quantized(EVEN[bits], codes, np.ones(codes.shape[:2], np.float16)), normal(0, rows, 512)
    dense, sparse = (linear(run, x, *packed(quantized, choice)) for choice in (False, True))
    assert np.array_equal(dense, sparse)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 20])
def test_damaged_sparse_matrices_are_errors(run, bits, rows):
    random = np.random.default_rng(0)
    weights, outputs, encoding = packed(quantize(normal(1, 40, 96) * (random.random((40, 96)) < 0.3), EVEN[bits]), True)
    offsets = weights[:32].view(np.uint64).astype(int)

    def changed(at, value):
        copy = weights.copy()
        copy[at : at + len(value)] = value
        return copy

    damaged = [changed(8 * panel + byte, [weights[8 * panel + byte] ^ 16]) for panel in range(4) for byte in (0, 2, 7)]
    damaged += [changed(offsets[2] + 32, [value] * (offsets[3] - offsets[2] - 32)) for value in (0, 255)]
    for broken in *damaged, weights[:-1], weights[:20]:
        with pytest.raises(Exception, match=r"sparse matrix is damaged|too short"):
            linear(run, normal(0, rows, 96), broken, outputs, encoding)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ({"x": normal(0, 2, 31)}, {}, "31 wide, not 32"),
        ({"weights": np.zeros(543, np.uint8)}, {}, "543 elements, not 544"),
        ({"bias": normal(0, 15)}, {}, "bias has 15 elements"),
        ({"residual": normal(0, 1, 16)}, {}, "residual has 16 elements"),
        ({"gate": np.zeros(5, np.uint8)}, {}, "gate has 5 elements"),
        ({"live": ints(3)}, {}, "3 of 2 rows"),
        ({"live": ints(-1)}, {}, "-1 of 2 rows"),
        ({"norm_weight": normal(0, 32)}, {}, "must come together"),
        ({}, {"norm": "rms", "epsilon": 0.1}, "must come together"),
        ({}, {"outputs": 17}, "544 elements, not 1088"),
        ({}, {"outputs": 2**40}, "outputs is missing or out of range"),
        ({}, {"inputs": 0}, "inputs is missing or out of range"),
        ({}, {"encoding": "int3"}, "encoding is missing or has an unknown value"),
        ({}, {"activation": "a" * 100}, "activation is missing or has an unknown value"),
        ({}, {"gate_encoding": "int3"}, "gate_encoding is missing or has an unknown value"),
    ],
)
def test_bad_operands_are_errors(run, inputs, attributes, message):
    sound = {"x": normal(0, 2, 32), "weights": pack(normal(1, 16, 32), "int8")}
    with pytest.raises(Exception, match=message):
        run("Linear", sound | inputs, {"inputs": 32, "outputs": 16, "encoding": "int8"} | attributes)


@pytest.mark.parametrize("rows", [1, 20])
def test_fine_int8_is_no_coarser_and_does_not_saturate(run, rows):
    x, matrix = normal(0, rows, 640), normal(1, 70, 640)
    exact, weights = x @ stored_values(matrix, "int8").T, pack(matrix, "int8")
    fine, plain = (linear(run, x, weights, 70, encoding) for encoding in ("fine_int8", "int8"))
    assert np.linalg.norm(fine - exact) <= min(np.linalg.norm(plain - exact), 0.008 * np.linalg.norm(exact))
    assert np.array_equal(linear(run, x[-1:], weights, 70, "fine_int8"), fine[-1:])
    largest = packed(Quantized(EVEN[8], np.full((2, 2, 32), 127, np.int8), np.ones((2, 2), np.float16)))[0]
    x = np.random.default_rng(0).uniform(0.97, 1, (rows, 64)).astype(np.float32) * np.resize([1, -1], (rows, 1)).astype(
        np.float32
    )
    np.testing.assert_allclose(linear(run, x, largest, 2, "fine_int8")[:, 0], 127 * x.sum(1), rtol=0.01)


@pytest.mark.parametrize("norm", [None, "rms", "layer"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 33), (3, 256), (9, 700)])
def test_columns_may_have_an_order_of_their_own(run, norm, rows, inputs):
    x, matrix, order = normal(0, rows, inputs), normal(1, 20, inputs), np.random.default_rng(2).permutation(inputs)
    weight, bias = normal(3, inputs) if norm else None, normal(4, inputs) if norm == "layer" else None
    scale, attributes = normal(5, inputs), {"norm": norm, "epsilon": 1e-5} if norm else {}
    given = {"norm_weight": weight, "norm_bias": bias, "column_scale": scale}
    actual = linear(
        run, x, pack(matrix, "float32"), 20, "float32", attributes, column_order=order.astype(np.float32), **given
    )
    expected = (normalize(x, norm, weight, bias, 1e-5) if norm else x)[:, order] @ (matrix * scale).T
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    damaged = np.resize(np.array([np.nan, -1, inputs, 1e30, np.inf], np.float32), inputs)
    assert np.isfinite(
        linear(run, x, pack(matrix, "float32"), 20, "float32", attributes, column_order=damaged, **given)
    ).all()
