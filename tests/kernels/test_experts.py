"""The Experts operator against a loop over its rows in float64."""

import io

import numpy as np
import pytest

from stillshape.graph_tools.weights.pack import PackedWeightsFile, pack, pack_matrix
from stillshape.graph_tools.weights.quantize import CODE_BITS, quantize
from tests.support.operators import ints

EXPERTS, CHOSEN, HIDDEN, WIDTH, ROWS = 5, 2, 200, 75, 150


def stacked(matrices, encoding):
    """The stack's bytes and encoding, and the values that it holds."""
    file, bits, compact = io.BytesIO(), CODE_BITS.get(encoding.removeprefix("compact_")), "compact" in encoding
    rounded = [quantize(matrix, bits, compact=compact) for matrix in matrices] if bits else []
    packed = [pack_matrix([each], bits) for each in rounded] or [(encoding, [pack(m, encoding)]) for m in matrices]
    (weights := PackedWeightsFile(file)).add_stack("stack", matrices.shape, packed)
    values = np.stack([each.dequantize(matrices.shape[2]) for each in rounded]) if bits else matrices
    return np.frombuffer(file.getvalue(), np.uint8), weights.tensors["stack"].encoding, values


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


@pytest.mark.parametrize("encoding", ["float32", "int8", "int5", "int4", "compact_int4", "compact_int5"])
def test_matches_numpy_and_is_bit_identical_among_any_rows(run, encoding):
    mixture = Mixture(run, encoding)
    assert mixture.attributes["up_encoding"].startswith("sparse") == (encoding in ("int8", "int4"))
    whole = mixture.step(threads=3)
    np.testing.assert_allclose(whole, mixture.expected(), atol=1e-4 if encoding == "float32" else 0.15)
    for rows in [7], [149, 3, 3], slice(20, 60):
        assert np.array_equal(mixture.step(rows, threads=2), whole[rows])
    assert np.array_equal(mixture.step(live=ints(2))[:2], whole[:2])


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
