"""How each matrix is quantized when there is no calibration text to measure on."""

from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.columns import Columns, common_row, scale_for_gains
from stillshape.graph_tools.compression.quantize import CODE_BITS


def encoding_for(checkpoint: Checkpoint, name: str, precision: str) -> str:
    if precision not in CODE_BITS or name.startswith("layers."):
        return precision
    # Position tables are small and only looked up. Four bits in the vocabulary's matrices cost more than they save.
    return "float32" if name == "positions.weight" else "int8"


def columns_for(checkpoint: Checkpoint, module: str) -> Columns:
    model = checkpoint.architecture
    if module != ("embedding" if model.tied_head else "head"):
        return Columns()
    follows_norm = model.final_norm and not model.projected_embedding
    scale = scale_for_gains(checkpoint.read("final_norm.weight")) if follows_norm else None
    return Columns(scale, common_row(checkpoint.bands(f"{module}.weight")))
