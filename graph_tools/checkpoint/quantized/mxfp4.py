"""gpt-oss's experts: `_blocks` [experts, outputs, inputs / 32, 16] of 4-bit floats, and an exponent for each block."""

import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.checkpoint.coded_tensor import Blocks, CodedTensor
from stillshape.graph_tools.checkpoint.quantized.parts import Parts, unpack_bits
from stillshape.graph_tools.weights.encodings import ENCODINGS
from stillshape.graph_tools.weights.quantized import Quantized

_GROUP = 32


def open_stack(parts: Parts) -> CodedTensor:
    blocks = parts.get("_blocks", None, None, None, _GROUP // 2, dtypes=("U8",))
    experts, outputs, groups, _ = blocks.shape
    exponents = parts.get("_scales", experts, outputs, groups, dtypes=("U8",)).reshaped(experts * outputs, groups)
    packed, inputs = blocks.reshaped(experts * outputs, groups * _GROUP // 2), groups * _GROUP

    def read(rows: Array) -> Blocks:
        codes = unpack_bits(packed.view()[rows], 4, inputs).view(np.int8) - np.int8(8)
        return Blocks(Quantized(ENCODINGS["mxfp4"], codes.reshape(len(rows), groups, _GROUP), exponents.view()[rows]))

    return CodedTensor(blocks.path, "MXFP4", (experts, inputs, outputs), 4, read, flipped=True)
