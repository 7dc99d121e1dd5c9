"""Proving a lift: the weights that were taken out, in our own decoder, against the graph that they came from."""

from typing import NamedTuple

import numpy as np

from stillshape.arrays import Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward
from stillshape.graph_tools.foreign.onnx_export import OnnxExport
from stillshape.graph_tools.foreign.original import Original
from stillshape.graph_tools.lifting.reader import AS_IT_IS

_STEPS = 24
# Of the range of a step's logits. Sums in another order stay well below, and one misplaced vector goes well above.
_TOLERANCES = {"float32": 1e-3, "float16": 4e-2}
_OFFSET_SHARE = 0.05  # an offset that all logits share brings rounding errors of its own


class Decoded(NamedTuple):
    """What the original graph gave, a token at a time."""

    token_ids: list[int]
    logits: Floats  # [steps, vocabulary]
    precision: str  # of its arithmetic
    was_unrounded: bool


def decode_original(export: OnnxExport, max_positions: int, *, unrounded: bool) -> Decoded:
    original = Original(export, unrounded=unrounded)
    for length in track(range(1, min(_STEPS, max_positions) + 1), "Running the original graph"):
        original.extend(length)
    halves = any(rows.dtype == np.float16 for rows in (*original.cache.values(), original.logits[0]))
    logits = np.stack(original.logits).astype(np.float32)
    return Decoded(original.token_ids, logits, "float16" if halves else "float32", original.was_unrounded)


def check_weights(checkpoint: Checkpoint, expected: Decoded) -> float:
    """Neither side rounds an activation, so the two must agree closely at any precision. Returns the largest error."""
    reference, name = Forward(checkpoint), checkpoint.name
    if (vocabulary := expected.logits.shape[1]) != checkpoint.architecture.vocabulary:
        raise StillshapeError(f"The self-check refused {name}: its graph gives {vocabulary} logits, unlike its head.")
    with np.errstate(all="ignore"):
        x = reference.embed(np.array([expected.token_ids]))
        for index in track(range(len(checkpoint.architecture.layers)), "Checking the lifted weights"):
            x = reference.layer(index, x)
        differences = np.abs(reference.logits(reference.head_input(x)[0]) - expected.logits).max(-1)
    sizes = np.ptp(expected.logits, axis=-1) + _OFFSET_SHARE * np.abs(expected.logits).max(-1)
    errors = differences / np.maximum(sizes, 1e-30)
    if not errors.max() <= _TOLERANCES[expected.precision]:
        step = int(np.argmin(errors <= _TOLERANCES[expected.precision]))
        raise StillshapeError(
            f"The self-check refused to lift {name}. From step {step + 1} on, its weights in our "
            f"{checkpoint.architecture.name} decoder give logits that differ from the graph's by up to "
            f"{errors.max():.2g} of their range, so the graph is not the model that its config describes. {AS_IT_IS}"
        )
    return float(errors.max())
