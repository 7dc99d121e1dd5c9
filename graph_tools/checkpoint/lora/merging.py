"""A base's tensor with an adapter's change to it, computed for the rows that are read."""

from collections.abc import Callable

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.checkpoint.coded_tensor import CodedTensor
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.checkpoint.small_tensor import SmallTensor


def whole(tensor: Tensor, *, transposed: bool = False) -> Floats:
    return tensor.read(np.arange(tensor.shape[-1 if transposed else 0]), transposed=transposed)


def with_product(
    base: Tensor, left: Tensor, right: Tensor, scaling: float, magnitudes: Tensor | None, *, flipped: bool
) -> Tensor:
    """base + scaling * left @ right. DoRA then gives each output's weights the length in `magnitudes`."""

    def read(rows: Array) -> Floats:
        merged = base.read(rows, transposed=flipped) + np.float32(scaling) * left.read(rows) @ whole(right)
        if magnitudes is not None:
            merged *= (whole(magnitudes).ravel()[rows] / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    return _changed(base, read, flipped)


def with_table_product(base: Tensor, by_token: Tensor, by_feature: Tensor, scaling: float) -> Tensor:
    """An embedding's factors are stored transposed."""

    def read(rows: Array) -> Floats:
        change = by_token.read(rows, transposed=True) @ whole(by_feature, transposed=True)
        return base.read(rows) + np.float32(scaling) * change

    return _changed(base, read)


def with_rows(base: Tensor, ids: list[int], replacements: Tensor) -> Tensor:
    places = np.full(base.shape[0], -1)
    places[ids] = np.arange(len(ids))

    def read(rows: Array) -> Floats:
        return np.where(places[rows, None] >= 0, replacements.read(places[rows]), base.read(rows))

    return _changed(base, read)


def with_sum(base: Tensor, added: Tensor, scaling: float) -> Tensor:
    return SmallTensor(base.path, base.shape, lambda: whole(base) + np.float32(scaling) * whole(added))


def _changed(base: Tensor, read: Callable[[Array], Floats], flipped: bool = False) -> Tensor:
    bits = base.bits if isinstance(base, CodedTensor) else 32
    return CodedTensor(base.path, f"{base.dtype} with an adapter", base.shape, bits, read, flipped)
