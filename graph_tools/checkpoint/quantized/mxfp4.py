"""gpt-oss's experts: `_blocks` [experts, outputs, inputs / 32, 16] of 4-bit floats, and an exponent for each block."""

import ml_dtypes
import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes
from stillshape.graph_tools.checkpoint.quantized.parts import Parts, unpack_bits

_GROUP = 32
_DOUBLED = (2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)).astype(np.int8)


def open_stack(parts: Parts) -> CodedTensor:
    blocks = parts.get("_blocks", None, None, None, _GROUP // 2, dtypes=("U8",))
    experts, outputs, groups, _ = blocks.shape
    exponents = parts.get("_scales", experts, outputs, groups, dtypes=("U8",)).reshaped(experts * outputs, groups)
    packed, inputs = blocks.reshaped(experts * outputs, groups * _GROUP // 2), groups * _GROUP

    def read(rows: Array) -> Codes:
        scales = np.ldexp(np.float32(1), exponents.view()[rows].astype(np.int32) - 128)
        return Codes(_DOUBLED[unpack_bits(packed.view()[rows], 4, inputs)], scales, np.zeros_like(scales), _GROUP)

    return CodedTensor(blocks.path, "MXFP4", (experts, inputs, outputs), 5, read, flipped=True, has_zero_points=False)
