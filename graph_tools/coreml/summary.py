"""What `inspect` reports about a Core ML folder, read from the saved program."""

from collections import Counter
from typing import Any

from stillshape.folder import ModelFolder
from stillshape.graph_tools.coreml.layout import DECODE, PREFILL
from stillshape.graph_tools.coreml.package import Package, TensorType


def summarize(folder: ModelFolder) -> dict[str, Any]:
    package = Package(folder)
    with package.reporting_damage():
        weight_bytes: Counter[str] = Counter()
        for blob in package.blobs.values():
            weight_bytes[blob.dtype] += blob.bytes
        operators = Counter(operation.type for operation in package.operations(DECODE) if operation.type != "const")
        return {
            "sequence_length": package.sequence_length,
            "functions": {
                name: {"inputs": _describe(package.inputs(name)), "outputs": _describe(package.outputs(name))}
                for name in (PREFILL, DECODE)
            },
            "cache_bytes": package.cache_bytes,
            "weight_bytes": dict(weight_bytes.most_common()),
            "operators": dict(operators.most_common()),
            "float32_operators": list(folder.manifest.details["float32_operators"]),
            "metadata": package.metadata,
        }


def _describe(tensors: dict[str, TensorType]) -> dict[str, str]:
    return {name: f"{tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()}
