"""The arrays that a graph stores, through the operators that only rearrange them. Large ones stay on disk."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.graph_tools.foreign.precision import FOUR_BIT_TYPES
from stillshape.graph_tools.onnx_files.reading import element_type, external_tensor, stored_at
from stillshape.graph_tools.passes.editing import COPIES, as_constant, operand, producer, small_values

_TYPES = onnx.TensorProto
_FLOAT_TYPES = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.DOUBLE)
_CODE_BITS: dict[int, int] = {_TYPES.INT8: 8, _TYPES.UINT8: 8, _TYPES.INT32: 32, **dict.fromkeys(FOUR_BIT_TYPES, 4)}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    bits: int | None  # of an integer; None for floats
    load: Callable[[], Array]  # maps it anew, so that memory follows what is read

    def transposed(self) -> "Stored":
        return Stored(self.shape[::-1], self.bits, lambda: self.load().T)

    def reshaped(self, *shape: int) -> "Stored":
        if math.prod(shape) != math.prod(self.shape):
            raise StillshapeError(f"The graph is damaged: it uses a tensor of {list(self.shape)} as {list(shape)}.")
        return Stored(shape, self.bits, lambda: self.load().reshape(shape))


def from_array(values: Floats) -> Stored:
    return Stored(values.shape, None, lambda: values)


def find_stored(tensor: gs.Tensor | None) -> Stored | None:
    """None if it depends on the graph's inputs, or holds something other than weights."""
    if tensor is None:
        return None
    if constant := as_constant(tensor):
        return _of_constant(constant)
    node = producer(tensor)
    if node is None or node.op not in (*COPIES, "Transpose", "Reshape") or not (inner := find_stored(node.inputs[0])):
        return None
    if node.op == "Transpose":
        return inner.transposed() if node.attrs.get("perm", [1, 0]) == [1, 0] and len(inner.shape) == 2 else None
    if node.op == "Reshape":
        shape = small_values(node.inputs[1])
        return inner.reshaped(*shape.tolist()) if shape is not None and shape.ndim == 1 and all(shape > 0) else None
    return inner


def find_vector(tensor: gs.Tensor | None) -> Floats | None:
    """A bias, a norm's weight or a scale. A scalar comes as a vector of one."""
    if stored := find_stored(tensor):
        is_vector = math.prod(stored.shape) == (stored.shape[-1] if stored.shape else 1)
        return np.array(stored.load(), np.float32).ravel() if is_vector else None
    node = None if tensor is None else producer(tensor, through=COPIES)
    if node is None or node.op not in ("Add", "DequantizeLinear"):
        return None
    if not any(map(find_stored, node.inputs)):  # or the search would follow every residual sum
        return None
    first, second = map(find_vector, node.inputs[:2])
    if first is None or second is None:
        return None
    if node.op == "Add":  # Gemma's 1 + weight, where the exporter has not folded it
        return first + second
    zero = find_vector(operand(node, 2))
    return (first if zero is None else first - zero) * second


def unpack_codes(packed: Array, bits: int) -> Array:
    """Bytes along the last axis, each holding its first code in its lowest bits."""
    if bits == 8:
        return packed
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(packed[..., None] >> shifts & np.uint8((1 << bits) - 1)).reshape(*packed.shape[:-1], -1)


def _of_constant(constant: gs.Constant) -> Stored | None:
    kind, shape = element_type(constant), tuple(map(int, constant.shape))
    if kind not in (*_FLOAT_TYPES, *_CODE_BITS) or min(shape, default=1) < 1:
        return None
    bits, is_packed = _CODE_BITS.get(kind), kind in FOUR_BIT_TYPES
    dtype = np.dtype(np.int8) if is_packed else onnx.helper.tensor_dtype_to_np_dtype(kind)
    if (external := external_tensor(constant)) is None:
        return Stored(shape, bits, lambda: np.asarray(constant.values).astype(dtype, copy=False))
    path, offset, length = stored_at(external)
    if length != (-(-math.prod(shape) // 2) if is_packed else math.prod(shape) * dtype.itemsize):
        raise StillshapeError(f"{path} is damaged: {constant.name} has {length} bytes for a shape of {list(shape)}.")
    if is_packed:
        place = path, path.stat().st_mtime_ns, offset, length
        return Stored(shape, bits, lambda: _unpacked(place, shape, kind == _TYPES.INT4))
    return Stored(shape, bits, lambda: np.memmap(path, dtype, "r", offset, shape))


@functools.lru_cache(maxsize=2)
def _unpacked(place: tuple[Path, int, int, int], shape: tuple[int, ...], signed: bool) -> Array:
    """A row of a four-bit tensor may start in the middle of a byte, so all of it is unpacked, and kept for a while."""
    path, _, offset, length = place
    codes = unpack_codes(np.memmap(path, np.uint8, "r", offset, (length,)), 4).view(np.int8)
    return ((codes ^ 8) - 8 if signed else codes)[: math.prod(shape)].reshape(shape)
