"""How each matrix is quantized when there is no calibration text to measure on."""

import numpy as np

from stillshape.arrays import Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns, common_row, scale_for_gains
from stillshape.graph_tools.weights.quantize import CODE_BITS
from stillshape.patches import steps

_RELATIVE_RANGE = (1 / 8, 32)


def encoding_for(checkpoint: Checkpoint, name: str, precision: str) -> str:
    if precision not in CODE_BITS or name.startswith("layers."):
        return precision
    if name == "positions.weight":  # small, and only looked up
        return "float32"
    # In the vocabulary's matrices four bits cost more than they save, and six cost next to nothing.
    return "int6" if precision == "int4" and name in ("embedding.weight", "head.weight") else "int8"


def columns_for(checkpoint: Checkpoint, module: str, bits: int) -> Columns:
    for stage in steps.stages(checkpoint.architecture)[1:-1]:
        for step in stage:
            if isinstance(step, steps.Linear) and module in step.group:
                return Columns(_balance(checkpoint, stage, step, bits))
    if module != (head := steps.head_of(checkpoint.architecture)).matrix:
        return Columns()
    scale = scale_for_gains(checkpoint.read(f"{head.norm}.weight")) if head.norm else None
    return Columns(scale, common_row(checkpoint.bands(f"{module}.weight")))


def _balance(checkpoint: Checkpoint, stage: steps.Stage, step: steps.Linear, bits: int) -> Floats:
    """Even out the columns, and give finer steps to those whose inputs are probably large."""
    energy, count = np.zeros(1), np.zeros(1)
    for band in (band for module in step.group for band in checkpoint.bands(f"{module}.weight")):
        energy = energy + np.einsum("nk,nk->k", band, band)
        count = count + np.count_nonzero(band, axis=0)
    # What leaves the weights goes into the inputs. At 8 bits both are rounded alike, so they share it.
    columns = _relative(np.sqrt(energy / np.maximum(count, 1))) ** (0.5 if bits == 8 else 1)
    return np.asarray(columns / np.sqrt(_relative(_input_sizes(checkpoint, stage, step))), np.float32)


def _input_sizes(checkpoint: Checkpoint, stage: steps.Stage, step: steps.Linear) -> Floats:
    """A guess at each input's size, from the norm or the matrices that make it."""
    model, by_name = checkpoint.architecture, {each.name: each for each in stage}
    if step.norm:
        return np.abs(checkpoint.read(f"{step.norm}.weight"))
    maker = by_name.get(step.x)
    product = by_name[maker.x] if isinstance(maker, steps.Attend) else maker
    if not isinstance(product, steps.Linear):
        return np.ones(model.hidden, np.float32)
    squares, sizes = _input_sizes(checkpoint, stage, product) ** 2, np.ones(1, np.float32)
    for module in product.group:
        sizes = sizes * np.concatenate([np.sqrt(band**2 @ squares) for band in checkpoint.bands(f"{module}.weight")])
    if maker is product:
        return sizes
    values = sizes[-model.kv_heads * model.head_size :].reshape(model.kv_heads, -1)
    return values.repeat(model.heads // model.kv_heads, axis=0).ravel()


def _relative(sizes: Floats) -> Floats:
    typical = np.median(sizes)
    return np.asarray(np.clip(sizes / typical, *_RELATIVE_RANGE)) if 0 < typical < np.inf else np.ones_like(sizes)
