"""What `inspect` reports about a Core ML folder, read from the saved program."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from stillshape.folder import ModelFolder
from stillshape.graph_tools.coreml.layout import DECODE, PREFILL
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.ports import Ports, describe_ports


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
            "inputs": _describe(package.inputs),
            "outputs": _describe(package.outputs),
            "operators": dict(operators.most_common()),
            "float32_operators": list(details["float32_operators"]),
            "metadata": package.metadata,
        }


def _describe(ports_of: Callable[[str], Ports]) -> list[dict[str, Any]]:
    return describe_ports(
        {f"{call}.{name}": port for call in (PREFILL, DECODE) for name, port in ports_of(call).items()}
    )
