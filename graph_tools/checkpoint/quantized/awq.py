"""AWQ's GEMM layout: `qweight` [inputs, outputs / 8], `qzeros` [groups, outputs / 8], `scales` [groups, outputs]."""

from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes
from stillshape.graph_tools.checkpoint.quantized.parts import WORDS, Parts, group_size
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor


def open_matrix(parts: Parts, settings: dict[str, Any]) -> CodedTensor:
    words = parts.get("qweight", None, None, dtypes=WORDS)
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    scales = parts.get("scales", None, outputs)
    zeros = parts.get("qzeros", scales.shape[0], words.shape[1], dtypes=WORDS)
    group = group_size(parts, inputs, scales.shape[0], settings.get("group_size"))

    def read(rows: Array) -> Codes:
        return Codes(
            _outputs(words, rows), scales.read(rows, transposed=True), _outputs(zeros, rows).astype(np.float32), group
        )

    is_symmetric = (_outputs(zeros, np.arange(outputs)) == 8).all()
    return CodedTensor(words.path, "AWQ int4", (outputs, inputs), 4, read, has_zero_points=not is_symmetric)


def _outputs(words: StoredTensor, rows: Array) -> Array:
    """A word's low half holds its even outputs, and its high half the odd ones."""
    columns, places = np.unique(rows // 8, return_inverse=True)
    shifts = (rows % 2 * 16 + rows % 8 // 2 * 4).astype(np.int32)
    return np.asarray(np.ascontiguousarray(words.view()[:, columns].T)[places] >> shifts[:, None] & 15, np.uint8)
