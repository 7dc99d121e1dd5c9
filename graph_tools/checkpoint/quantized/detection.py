"""Telling which stored tensors make up quantized matrices, by the endings of their names."""

import dataclasses
import re
from collections.abc import Mapping

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.checkpoint.quantized import awq, gptq, mxfp4, scaled
from stillshape.graph_tools.checkpoint.quantized.parts import Parts
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor
from stillshape.graph_tools.quantization_config import AWQ, GPTQ, MXFP4, Quantization

_CONV1D = re.compile(r"\.(c_attn|c_proj|c_fc)\.qweight$")  # GPT-2's, which are [inputs, outputs] as floats


def find_quantized_tensors(
    stored: Mapping[str, StoredTensor], dense: Mapping[str, Tensor], quantization: Quantization
) -> dict[str, CodedTensor]:
    """`dense` also has the tensors that are stored with bitmasks."""
    (method, settings), found = quantization, {}
    for name, tensor in stored.items():
        if name.endswith(".act.scales") and (tensor.view() != 1).any():
            raise StillshapeError(f"{tensor.path} scales an activation ({name}), which is not supported.")
        if name.endswith(".qweight") and method in (GPTQ, AWQ):
            parts = Parts(stored, name.removesuffix("qweight"), "qweight")
            matrix = (gptq if method == GPTQ else awq).open_matrix(parts, settings)
            if _CONV1D.search(name):
                matrix = dataclasses.replace(matrix, shape=matrix.shape[::-1], flipped=True)
            found[f"{parts.stem}weight"] = matrix
        elif name.endswith("_blocks") and method == MXFP4:
            parts = Parts(stored, name.removesuffix("_blocks"), "_blocks")
            found[parts.stem] = mxfp4.open_stack(parts)
        elif name.endswith(".weight_packed"):
            parts = Parts(stored, name.removesuffix("_packed"), "_packed")
            found[parts.stem] = scaled.open_packed(parts, settings)
        elif (ending := re.search(r"_(scale|scale_inv|zero_point)$", name)) and (
            stem := name[: ending.start()]
        ) in dense:
            found[stem] = scaled.open_unpacked(Parts(stored, stem, ending[0]), dense[stem], settings)
    return found
