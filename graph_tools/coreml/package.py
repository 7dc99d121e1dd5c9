"""Reading a saved package: its signatures, operators and constants, as the files state them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.files import read_bytes
from stillshape.folder import ModelFolder
from stillshape.graph_tools.coreml.layout import DECODE, INPUT_IDS, LOGITS, PACKAGE, PREFILL, SPEC_FILE, WEIGHTS_FILE
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.ports import Port

_BLOB_READERS = {"float16": "fp16", "float32": "float", "int32": "int32", "int8": "int8", "int4": "int4"}
_BLOB_HEADER_BYTES = 64


class Package:
    """Opening checks that both functions are there, and that the weights file holds all that they refer to."""

    def __init__(self, folder: ModelFolder) -> None:
        self.path, self._weights_file = folder.require(PACKAGE), folder.require(WEIGHTS_FILE)
        proto = coremltools("proto")
        self._type_names = {number: name.lower() for name, number in proto.MIL_pb2.DataType.items()}
        content = read_bytes(folder.require(SPEC_FILE))
        with self.reporting_damage():
            self._spec = proto.Model_pb2.Model.FromString(content)
            self.metadata: dict[str, str] = dict(sorted(self._spec.description.metadata.userDefined.items()))
            self.states = self._signature(DECODE, "stateType")
            self.chunk = self.inputs(PREFILL)[INPUT_IDS].shape[0]
            self.sequence_length = next(iter(self.states.values())).shape[1]
            self.blobs = dict(self._list_blobs())  # offset -> type
            needed = max(offset + _BLOB_HEADER_BYTES + blob.bytes for offset, blob in self.blobs.items())
            self.cache_bytes = sum(state.bytes for state in self.states.values())
            self.vocabulary = self.outputs(DECODE)[LOGITS].shape[-1]
            if self.vocabulary != folder.manifest.vocabulary or min(self.chunk, self.cache_bytes) < 1:
                raise ValueError("its shapes do not fit the manifest")
        self.weights_bytes = self._weights_file.stat().st_size
        if self.weights_bytes < needed:
            raise StillshapeError(f"{self._weights_file} is truncated. Export the model again.")
        self._reader: Any = None

    @contextlib.contextmanager
    def reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except StillshapeError:
            raise
        except Exception as error:  # protobuf, numpy and the native reader each have their own kinds
            raise StillshapeError(f"{self.path} is damaged ({error!r}). Export the model again.") from error

    def inputs(self, function: str) -> dict[str, Port]:
        return self._signature(function, "tensorType")

    def outputs(self, function: str) -> dict[str, Port]:
        block = self._block(function)
        results = (result for operation in block.operations for result in operation.outputs)
        return {result.name: self.tensor_type(result.type) for result in results if result.name in block.outputs}

    def operations(self, function: str) -> list[Any]:
        return list(self._block(function).operations)

    def tensor_type(self, stated: Any) -> Port:
        tensor = (stated.stateType.wrappedType if stated.HasField("stateType") else stated).tensorType
        return Port(self._type_names[tensor.dataType], tuple(size.constant.size for size in tensor.dimensions))

    def read(self, value: Any) -> Array | str:
        """A constant. Floats of either width come back as float32."""
        dtype, shape = self.tensor_type(value.type)
        if value.HasField("blobFileValue"):  # always read from the package's own file, whatever path it names
            self._reader = self._reader or coremltools("libmilstoragepython")._BlobStorageReader(
                str(self._weights_file)
            )
            flat = getattr(self._reader, f"read_{_BLOB_READERS[dtype]}_data")(value.blobFileValue.offset)
        else:
            tensor = value.immediateValue.tensor
            items = getattr(tensor, tensor.WhichOneof("value")).values
            if dtype == "string":
                return str(items[0])
            flat = _from_bytes(items, dtype, shape) if isinstance(items, bytes) else np.array(items, dtype)
        return np.asarray(flat.view(np.float16).astype(np.float32) if dtype == "float16" else flat).reshape(shape)

    def _function(self, name: str) -> Any:
        if name not in self._spec.mlProgram.functions:
            raise ValueError(f"no function {name}")
        return self._spec.mlProgram.functions[name]

    def _block(self, name: str) -> Any:
        function = self._function(name)
        return function.block_specializations[function.opset]

    def _signature(self, function: str, kind: str) -> dict[str, Port]:
        inputs = self._function(function).inputs
        return {item.name: self.tensor_type(item.type) for item in inputs if item.type.HasField(kind)}

    def _list_blobs(self) -> Iterator[tuple[int, Port]]:
        for operation in self.operations(PREFILL) + self.operations(DECODE):
            bound = (binding.value for argument in operation.inputs.values() for binding in argument.arguments)
            for value in *operation.attributes.values(), *bound:
                if value.HasField("blobFileValue"):
                    yield value.blobFileValue.offset, self.tensor_type(value.type)


def _from_bytes(content: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    if dtype != "int4":
        return np.frombuffer(content, dtype)
    packed = np.frombuffer(content, np.int8)  # low half first
    return np.stack([packed << 4 >> 4, packed >> 4], axis=1).ravel()[: math.prod(shape)]
