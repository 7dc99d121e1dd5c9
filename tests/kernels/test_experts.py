"""The Experts operator against a loop over its rows in float64."""

import io

import numpy as np
import pytest

from stillshape.graph_tools.weights.encodings import ENCODINGS
from stillshape.graph_tools.weights.pack import pack, pack_matrix
from stillshape.graph_tools.weights.quantize import quantize
from stillshape.graph_tools.weights.weights_file import PackedPart, WeightsFile
from tests.support.encodings import QUANTIZED, random_codes
from tests.support.operators import ints

EXPERTS, CHOSEN, HIDDEN, WIDTH, ROWS = 5, 2, 200, 75, 150


def stacked(matrices, name):
    """The stack's bytes and encoding, and the values that it holds."""
    encoding = ENCODINGS[name]
    if encoding.is_quantized:
        return stacked_codes([quantize(matrix, encoding) for matrix in matrices], matrices.shape)
    return *stack_of(
        [PackedPart(name, len(each), [pack(each, encoding)]) for each in matrices], matrices.shape
    ), matrices


def stacked_codes(rounded, shape):
    values = np.stack([each.dequantize(shape[2]) for each in rounded])
    return *stack_of([pack_matrix([each]) for each in rounded], shape), values


def stack_of(matrices, shape):
    (weights := WeightsFile(file := io.BytesIO())).add_stack("stack", shape, matrices)
    return np.frombuffer(file.getvalue(), np.uint8), weights.tensors["stack"].encoding


class Mixture:
    def __init__(self, run, encoding="float32"):
        self.run, random = run, np.random.default_rng(0)
        self.rows = {
            name: random.standard_normal((ROWS, width), np.float32)
            for name, width in {"x": HIDDEN, "scores": EXPERTS, "residual": HIDDEN}.items()
        }
        self.rows["scores"] += np.float32([-99, 9, 0, 0, 0])  # one is never chosen, and one gets more than a band
        self.attributes = {"experts": EXPERTS, "chosen": CHOSEN, "inputs": HIDDEN, "width": WIDTH, "activation": "relu"}
        self.stacks, self.values = {}, {}
        for role, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            matrices = random.standard_normal((EXPERTS, *shape), np.float32) * 0.1
            matrices[2] *= random.random(shape) > 0.9  # stored sparse, among dense ones
            self.stacks[role], self.attributes[f"{role}_encoding"], self.values[role] = stacked(matrices, encoding)

    def step(self, rows=slice(None), threads=1, attributes=None, **changed):
        inputs = {name: each[rows] for name, each in self.rows.items()} | self.stacks | changed
        return self.run("Experts", inputs, self.attributes | (attributes or {}), threads=threads)

    def expected(self):
        y = self.rows["residual"].astype(np.float64)
        for row, (x, scores) in enumerate(zip(self.rows["x"].astype(np.float64), self.rows["scores"], strict=True)):
            chosen = sorted(range(EXPERTS), key=lambda expert: -scores[expert])[:CHOSEN]
            for expert in chosen:
                gate, up, down = (self.values[role][expert] for role in ("gate", "up", "down"))
                share = np.exp(scores[expert]) / np.exp(scores[chosen]).sum()
                y[row] += share * down @ (np.maximum(gate @ x, 0) * (up @ x))
        return y


@pytest.mark.parametrize("encoding", ["float32", "int8", "int5", "int4", "compact_int5", "table3"])
def test_matches_numpy_and_is_bit_identical_among_any_rows(run, encoding):
    mixture = Mixture(run, encoding)
    assert mixture.attributes["up_encoding"].startswith("sparse") == (encoding in ("int8", "int4"))
    whole = mixture.step(threads=3)
    np.testing.assert_allclose(whole, mixture.expected(), atol=1e-4 if encoding == "float32" else 0.15)
    for rows in [7], [149, 3, 3], slice(20, 60):
        assert np.array_equal(mixture.step(rows, threads=2), whole[rows])
    assert np.array_equal(mixture.step(live=ints(2))[:2], whole[:2])


@pytest.mark.parametrize("first", range(0, len(QUANTIZED), 3))
def test_each_stack_has_an_encoding_of_its_own(run, first):
    mixture = Mixture(run)
    for role, name in zip(("gate", "up", "down"), (2 * QUANTIZED)[first:], strict=False):
        shape = mixture.values[role].shape
        stack = stacked_codes([random_codes(name, *shape[1:], seed) for seed in range(EXPERTS)], shape)
        mixture.stacks[role], mixture.attributes[f"{role}_encoding"], mixture.values[role] = stack
    whole, expected = mixture.step(slice(20), threads=2), mixture.expected()[:20]
    assert np.linalg.norm(whole - expected) < 0.03 * np.linalg.norm(expected)
    assert np.array_equal(mixture.step([7]), whole[[7]])


def test_ties_go_to_the_lower_index(run):
    mixture = Mixture(run)
    mixture.rows["scores"] = np.random.default_rng(0).integers(2, size=(ROWS, EXPERTS)).astype(np.float32)
    np.testing.assert_allclose(mixture.step(), mixture.expected(), atol=1e-4)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("expert", [0, EXPERTS - 1])
def test_a_score_that_is_not_a_number_reaches_the_output(run, scoring, expert):
    mixture = Mixture(run)
    mixture.rows["scores"][1, expert] = np.nan
    assert np.isfinite(mixture.step(slice(3), attributes={"scoring": scoring})).all(-1).tolist() == [True, False, True]


@pytest.mark.parametrize("encoding", ["float32", "int8"])
def test_a_stack_whose_ends_are_damaged_is_an_error(run, encoding):
    mixture = Mixture(run, encoding)
    whole = mixture.stacks["down"]
    for stack in whole[:-8], whole[1:], whole[-40:], np.concatenate([whole[:-8], np.full(8, 255, np.uint8)]):
        with pytest.raises(Exception, match="input down is damaged"):
            mixture.step([0], down=stack)
    with pytest.raises(Exception, match="from `chosen` to"):
        mixture.step([0], attributes={"chosen": EXPERTS + 1})
