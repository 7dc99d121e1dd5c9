"""Opening anyone's ONNX file with its weights left on disk."""

import contextlib
import graphlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.files import refuse_lfs_pointer
from stillshape.graph_tools.onnx_files import wire
from stillshape.graph_tools.onnx_files.wire import Message

SMALL_BYTES = 1024  # tensors up to this size stay in the graph, where shape inference can read them


def read_model(path: Path) -> onnx.ModelProto:
    """Every large initializer refers to where its bytes lie, by absolute path, even if that is in `path` itself."""
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            model: onnx.ModelProto = onnx.ModelProto.FromString(_without_weights(Message.of(mapped), path.name))
        if not model.graph.node:
            raise ValueError("it has no operators")
        for tensor in tensors_of(model.graph):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                _resolve(tensor, path)
    except (ValueError, KeyError, DecodeError) as error:
        raise StillshapeError(f"{path} is truncated or not an ONNX model: {error}.") from None
    except OSError as error:
        raise StillshapeError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return model


def read_graph(path: Path) -> gs.Graph:
    return import_graph(read_model(path), path)


def import_graph(model: onnx.ModelProto, path: Path) -> gs.Graph:
    _check_edges(model.graph, path)
    try:
        return gs.import_onnx(model)
    except Exception as error:  # onnx-graphsurgeon raises whatever a malformed graph leads to
        raise StillshapeError(f"{path} is not a valid ONNX graph: {error}.") from None


@contextlib.contextmanager
def reporting_graph_errors(path: Path) -> Iterator[None]:
    """Around code that takes each operator to have the operands and attributes that ONNX demands."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"an operator's inputs or attributes are not as ONNX defines them ({error})"
        raise StillshapeError(f"{path} is not a valid ONNX graph: {cause}.") from error


def serialize_in_place(graph: gs.Graph) -> tuple[bytes, list[Path]]:
    """A graph from `read_graph` whose weights stay where they lie, and those files. It knows them by name alone."""
    model = gs.export_onnx(graph)
    model.ir_version = oldest_ir_version(model)
    files = set()
    for tensor in tensors_of(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            path, offset, length = stored_at(tensor)
            store_at(tensor, path.name, offset, length)
            files.add(path)
    return model.SerializeToString(), sorted(files)


def oldest_ir_version(model: onnx.ModelProto) -> int:
    """The oldest that can express the model, which the most runtimes read."""
    standard = [entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
    return max(onnx.helper.find_min_ir_version_for(standard, ignore_unknown=True), 8 if model.functions else 7)


def tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from tensors_of(attribute.g)


def stored_at(tensor: onnx.TensorProto) -> tuple[Path, int, int]:
    """The file, offset and length of an external tensor."""
    where = {entry.key: entry.value for entry in tensor.external_data}
    itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(where.get("length") or math.prod(tensor.dims) * itemsize)
    return Path(where["location"]), int(where.get("offset") or 0), length


def store_at(tensor: onnx.TensorProto, location: object, offset: int, length: int) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))


def external_tensor(constant: gs.Constant) -> onnx.TensorProto | None:
    tensor: onnx.TensorProto | None = getattr(constant._values, "tensor", None)
    return tensor if tensor is not None and tensor.data_location == onnx.TensorProto.EXTERNAL else None


def element_type(constant: gs.Constant) -> int:
    """ONNX's number for it. numpy has no types of its own for some."""
    tensor: onnx.TensorProto | None = getattr(constant._values, "tensor", None)
    return onnx.helper.np_dtype_to_tensor_dtype(constant.values.dtype) if tensor is None else tensor.data_type


def map_values(constant: gs.Constant) -> Array:
    """The values of a constant from `read_graph`. Those on disk are mapped, not read."""
    tensor = external_tensor(constant)
    if tensor is None:
        return np.asarray(constant.values)
    path, offset, _ = stored_at(tensor)
    return np.memmap(path, constant.dtype, "r", offset, tuple(constant.shape))


def _check_edges(graph: onnx.GraphProto, path: Path) -> None:
    reads = {name: [*node.input] for node in graph.node for name in node.output if name}
    given = [*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer)]
    known = {"", *reads, *(each.name for each in given)}
    if unknown := next((name for node in graph.node for name in node.input if name not in known), None):
        raise StillshapeError(f"{path} is not a valid ONNX graph: it reads {unknown!r}, which nothing gives it.")
    try:
        graphlib.TopologicalSorter(reads).prepare()
    except graphlib.CycleError as error:
        raise StillshapeError(f"{path} is not a valid ONNX graph: {error.args[1][0]!r} depends on itself.") from None


def _without_weights(model: Message, name: str) -> bytes:
    def refer(data: Message) -> bytes:
        if data.end - data.start <= SMALL_BYTES:
            return wire.field(wire.TENSOR_RAW_DATA, bytes(data))
        reference = onnx.TensorProto()
        store_at(reference, name, data.start, data.end - data.start)
        return bytes(reference.SerializeToString())

    def edit_tensor(tensor: Message) -> bytes:
        if not tensor.children(wire.TENSOR_RAW_DATA) or tensor.child(wire.TENSOR_DATA_LOCATION).integer():
            return wire.field(wire.GRAPH_INITIALIZER, bytes(tensor))
        # The last value of a field wins, so a spelled-out default location must not follow our reference.
        edited = Message.of(tensor.edit(wire.TENSOR_RAW_DATA, refer))
        external = bool(edited.children(wire.TENSOR_EXTERNAL_DATA))
        return wire.field(wire.GRAPH_INITIALIZER, bytes(edited) + wire.field(wire.TENSOR_DATA_LOCATION, int(external)))

    return model.edit(
        wire.MODEL_GRAPH, lambda graph: wire.field(wire.MODEL_GRAPH, graph.edit(wire.GRAPH_INITIALIZER, edit_tensor))
    )


def _resolve(tensor: onnx.TensorProto, model: Path) -> None:
    location, offset, length = stored_at(tensor)
    path = Path(os.path.realpath(model.parent / location))
    # In the Hugging Face cache both files are links into one folder of blobs.
    homes = model.parent.resolve(), model.resolve().parent
    if location.is_absolute() or ".." in location.parts or not any(map(path.is_relative_to, homes)):
        raise StillshapeError(f"{model} keeps weights in {str(location)!r}, which is outside its folder.")
    if not path.is_file():
        raise StillshapeError(f"{model} keeps weights in {location}, which is missing. Copy that file beside it.")
    if min(offset, length) < 0 or offset + length > path.stat().st_size:
        refuse_lfs_pointer(path)
        raise StillshapeError(f"{model.parent / location} is truncated: it ends before {tensor.name}.")
    store_at(tensor, path, offset, length)
    if length <= SMALL_BYTES:
        with path.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
