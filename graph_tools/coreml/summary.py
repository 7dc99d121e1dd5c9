"""What `inspect` reports about a Core ML folder, read from the saved program."""

from collections import Counter
from typing import Any

from stillshape.folder import ModelFolder
from stillshape.graph_tools.coreml.layout import DECODE, PREFILL
from stillshape.graph_tools.coreml.package import Package, TensorType


def summarize(folder: ModelFolder) -> dict[str, Any]:
    package, details = Package(folder), folder.manifest.details
    with package.reporting_damage():
        stored: Counter[str] = Counter()
        for blob in package.blobs.values():
            stored[blob.dtype] += blob.size
        operators = Counter(operation.type for operation in package.operations(DECODE) if operation.type != "const")
        return {
            "architecture": details["architecture"]["name"],
            "sequence_length": package.sequence_length,
            "chunk_length": package.chunk,
            "weights_bytes": package.weights_bytes,
            "stored_values": dict(stored.most_common()),
            "cache_bytes": package.cache_bytes,
            "inputs": _describe({name: package.inputs(name) for name in (PREFILL, DECODE)}),
            "outputs": _describe({name: package.outputs(name) for name in (PREFILL, DECODE)}),
            "operators": dict(operators.most_common()),
            "float32_operators": list(details["float32_operators"]),
            "metadata": package.metadata,
        }


def _describe(functions: dict[str, dict[str, TensorType]]) -> list[dict[str, Any]]:
    return [
        {"name": f"{function}.{name}", "dtype": tensor.dtype, "shape": list(tensor.shape)}
        for function, tensors in functions.items()
        for name, tensor in tensors.items()
    ]
