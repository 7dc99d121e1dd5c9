"""How each matrix is quantized when there is no calibration text to measure on."""

import numpy as np

from stillshape.arrays import Floats
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns, common_row, scale_for_gains
from stillshape.graph_tools.compression.quantize import CODE_BITS

_RELATIVE_RANGE = (1 / 8, 32)


def encoding_for(checkpoint: Checkpoint, name: str, precision: str) -> str:
    if precision not in CODE_BITS or name.startswith("layers."):
        return precision
    if name == "positions.weight":  # small, and only looked up
        return "float32"
    # In the vocabulary's matrices four bits cost more than they save, and six cost next to nothing.
    return "int6" if precision == "int4" and name in ("embedding.weight", "head.weight") else "int8"


def columns_for(checkpoint: Checkpoint, module: str, bits: int) -> Columns:
    model = checkpoint.architecture
    if module.startswith("layers."):
        return Columns(_balance(checkpoint, module, bits))
    if module != ("embedding" if model.tied_head else "head"):
        return Columns()
    follows_norm = model.final_norm and not model.projected_embedding
    scale = scale_for_gains(checkpoint.read("final_norm.weight")) if follows_norm else None
    return Columns(scale, common_row(checkpoint.bands(f"{module}.weight")))


def _balance(checkpoint: Checkpoint, module: str, bits: int) -> Floats:
    """Even out the columns, and give finer steps to those whose inputs are probably large."""
    layer, _, kind = module.rpartition(".")
    shared = ("gate", "up") if checkpoint.architecture.gated and kind in ("gate", "up") else (kind,)
    energy, count = np.zeros(1), np.zeros(1)
    for band in (band for name in shared for band in checkpoint.bands(f"{layer}.{name}.weight")):
        energy = energy + np.einsum("nk,nk->k", band, band)
        count = count + np.count_nonzero(band, axis=0)
    # What leaves the weights goes into the inputs. At 8 bits both are rounded alike, so they share it.
    columns = _relative(np.sqrt(energy / np.maximum(count, 1))) ** (0.5 if bits == 8 else 1)
    return np.asarray(columns / np.sqrt(_relative(_input_sizes(checkpoint, layer, kind))), np.float32)


def _input_sizes(checkpoint: Checkpoint, layer: str, kind: str) -> Floats:
    """A guess at each input's size, from the norm and the matrices that make it."""
    model = checkpoint.architecture
    norm = "attention_norm" if kind in ("qkv", "out") or model.block == "shared_norm" else "mlp_norm"
    follows_norm = model.block != "post_norm"
    gains = np.abs(checkpoint.read(f"{layer}.{norm}.weight")) if follows_norm else np.ones(model.hidden, np.float32)

    def row_sizes(name: str) -> Floats:
        return np.concatenate([np.sqrt(band**2 @ gains**2) for band in checkpoint.bands(f"{layer}.{name}.weight")])

    if kind == "out":
        values = row_sizes("qkv")[-model.kv_heads * model.head_size :].reshape(model.kv_heads, -1)
        return values.repeat(model.heads // model.kv_heads, axis=0).ravel()
    if kind == "down":
        return row_sizes("up") * row_sizes("gate") if model.gated else row_sizes("up")
    return gains


def _relative(sizes: Floats) -> Floats:
    typical = np.median(sizes)
    return np.asarray(np.clip(sizes / typical, *_RELATIVE_RANGE)) if 0 < typical < np.inf else np.ones_like(sizes)
