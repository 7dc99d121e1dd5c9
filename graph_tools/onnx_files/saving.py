"""Writing a graph as the files of a portable folder."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.onnx_files.reading import SMALL_BYTES, oldest_ir_version, store_at, stored_at, tensors_of
from stillshape.graph_tools.onnx_files.static_graph import (
    DECODE_FILE,
    PREFILL_FILE,
    WEIGHTS_FILE,
    Lengths,
    PortableGraph,
)

_ALIGNMENT = 64
_COPY_BYTES = 1 << 23


class ExternalDataFile:
    """Appended to piece by piece, so that no weight is ever whole in memory."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / WEIGHTS_FILE
        self.path.touch()

    def append(self, pieces: Iterable[bytes]) -> tuple[int, int]:
        """Returns their offset and length."""
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.writelines(pieces)
            return offset, file.tell() - offset

    def constant(self, name: str, dtype: str, shape: Sequence[int], bands: Iterable[Array]) -> gs.Constant:
        offset, length = self.append(band.astype(dtype, copy=False).tobytes() for band in bands)
        return self.refer(name, dtype, shape, offset, length)

    def refer(self, name: str, dtype: str, shape: Sequence[int], offset: int, length: int) -> gs.Constant:
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        tensor = onnx.TensorProto(name=name, data_type=element_type, dims=shape)
        store_at(tensor, WEIGHTS_FILE, offset, length)
        return gs.Constant(name, LazyValues(tensor))


def save(graph: gs.Graph, weights: ExternalDataFile, prefill: Lengths) -> None:
    """Write both graphs beside `weights`, and move every large tensor into it. The graph's shapes must be fixed."""
    model = gs.export_onnx(graph.cleanup().toposort())
    model.producer_name, model.producer_version = "stillshape", ""
    model.ir_version = oldest_ir_version(model)
    for tensor in tensors_of(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            path, offset, length = stored_at(tensor)
            if path.is_absolute():
                store_at(tensor, WEIGHTS_FILE, *weights.append(_read_pieces(path, offset, length)))
        elif len(tensor.raw_data) > SMALL_BYTES:
            store_at(tensor, WEIGHTS_FILE, *weights.append([tensor.raw_data]))
    decode_file = weights.path.with_name(DECODE_FILE)
    decode_file.write_bytes(model.SerializeToString())
    written = PortableGraph(decode_file)
    decode_file.write_bytes(written.bind(Lengths(prefill.sequence_length, 1, prefill.batch)))
    weights.path.with_name(PREFILL_FILE).write_bytes(written.bind(prefill))


def _read_pieces(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, length, _COPY_BYTES):
            wanted = min(_COPY_BYTES, length - start)
            if len(piece := file.read(wanted)) < wanted:
                raise StillshapeError(f"{path} shrank while it was being read.")
            yield piece
