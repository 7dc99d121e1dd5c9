"""`stillshape.inspect`: what a model is, and what running it takes."""

import math
from collections import Counter
from typing import Any

from stillshape.folder import FORMAT_VERSION, ModelFolder
from stillshape.graph_tools.fused.layout import VECTOR
from stillshape.graph_tools.fused.opening import map_weights, read_graph
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.engines import DEFAULT_ENGINE, native
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.pipelines.loading import check_requests, choose_settings, find_folder


def inspect(
    model: ModelPath, *, precision: str | None = None, sequence_length: int | None = None, slots: int | None = None
) -> dict[str, Any]:
    """A JSON-ready report. A checkpoint is converted first, as the pipeline would convert it."""
    check_requests(sequence_length, None, slots, None)
    folder = find_folder(model, DEFAULT_ENGINE, precision)
    settings, manifest = choose_settings(folder, sequence_length, slots=slots), folder.manifest
    return {
        "path": str(folder.path),
        "source": manifest.source,
        "format_version": FORMAT_VERSION,
        "form": manifest.form,
        "precision": manifest.precision,
        "vocabulary": manifest.vocabulary,
        "max_positions": manifest.max_positions,
        "sequence_length": settings.sequence_length,
        **_inspect_fused(folder, settings),
    }


def _inspect_fused(folder: ModelFolder, settings: EngineSettings) -> dict[str, Any]:
    import onnx

    from stillshape.pipelines.engines.onnxruntime_fused import Plan

    plan = Plan(folder, settings)
    layout = plan.layout
    map_weights(folder, layout).close()  # refuses a truncated file
    graph = onnx.load_model_from_string(read_graph(folder, layout)).graph

    def describe(value: onnx.ValueInfoProto) -> dict[str, Any]:
        tensor = value.type.tensor_type
        shape = [axis.dim_value or plan.dimensions[axis.dim_param] for axis in tensor.shape.dim]
        return {
            "name": value.name,
            "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
            "shape": shape,
        }

    parameters = sum(math.prod(tensor.shape) for name, tensor in layout.tensors.items() if ".column_" not in name)
    return {
        "architecture": layout.architecture.name,
        "parameters": parameters,
        "matrices": dict(Counter(tensor.encoding for tensor in layout.tensors.values() if tensor.encoding != VECTOR)),
        "bits_per_weight": round(8 * layout.weights_bytes / parameters, 2),
        "weights_bytes": layout.weights_bytes,
        "weights_bytes_per_token": layout.bytes_per_token,
        "slots": plan.capacity.slots,
        "cache_precision": plan.cache_precision,
        "cache_bytes": plan.capacity.cache_bytes,
        "memory_bytes": layout.weights_bytes + plan.capacity.cache_bytes,
        "kernel": native.kernel_name(),
        "threads": settings.threads,
        "inputs": [describe(value) for value in graph.input],
        "outputs": [describe(value) for value in graph.output],
    }
