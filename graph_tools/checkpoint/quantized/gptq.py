"""GPTQ: `qweight` [inputs packed, outputs], `qzeros` [groups, outputs packed], `scales` [groups, outputs], `g_idx`."""

from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor, Codes
from stillshape.graph_tools.checkpoint.quantized.parts import (
    WORDS,
    Parts,
    group_size,
    read_order,
    unpack_bits,
    word_count,
)


def open_matrix(parts: Parts, settings: dict[str, Any]) -> CodedTensor:
    words = parts.get("qweight", None, None, dtypes=WORDS)
    scales = parts.get("scales", None, outputs := words.shape[1])
    zero_words = parts.get("qzeros", groups := scales.shape[0], None, dtypes=WORDS)
    # Layers may have bits of their own, so the shapes decide.
    bits = next(
        (each for each in (settings.get("bits", 4), 4, 8, 2, 3) if word_count(outputs, each) == zero_words.shape[1]), 0
    )
    if not bits:
        parts.refuse(f"{parts.stem}qzeros does not fit {outputs} outputs")
    inputs = words.shape[0] * 32 // bits
    group = group_size(parts, inputs, groups, settings.get("group_size"))
    order = read_order(parts, "g_idx", inputs, group)
    is_first_format = "gptq_v2" not in (str(settings.get(name)).lower() for name in ("checkpoint_format", "format"))

    def zeros_of(rows: Array) -> Array:
        """The first format stores each less 1, taken from whole words: a zero has borrowed from its neighbour."""
        start, stored = rows.min() // 32 * 32, zero_words.view().view(np.uint32)
        stored = stored[:, word_count(start, bits) : word_count(rows.max() + 1, bits)]
        if is_first_format and bits != 3:
            stored = stored + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        zeros = unpack_bits(stored, bits, rows.max() + 1 - start)[:, rows - start].T
        return (zeros + 1) % 8 if is_first_format and bits == 3 else zeros

    def read(rows: Array) -> Codes:
        codes = unpack_bits(words.view()[:, rows].T, bits, inputs)
        zeros = zeros_of(rows).astype(np.float32)
        return Codes(
            codes if order is None else codes[:, order], scales.read(rows, transposed=True), zeros, group, order
        )

    is_symmetric = (zeros_of(np.arange(outputs)) == 1 << bits - 1).all()
    return CodedTensor(words.path, f"GPTQ int{bits}", (outputs, inputs), bits, read, has_zero_points=not is_symmetric)
