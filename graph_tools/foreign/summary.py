"""What `inspect` reports about any ONNX decoder. No weight is read."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from stillshape.errors import StillshapeError
from stillshape.graph_tools.foreign.liftable import lift_command
from stillshape.graph_tools.foreign.onnx_export import head_size, sliding_window
from stillshape.graph_tools.foreign.precision import count_parameters, precision_of
from stillshape.graph_tools.foreign.rewriting import PASSES, position_limit
from stillshape.graph_tools.onnx_files.reading import (
    import_graph,
    read_model,
    reporting_graph_errors,
    stored_at,
    tensors_of,
)
from stillshape.graph_tools.passes.cache_branch import drop_cache_branch
from stillshape.graph_tools.passes.fused_attention import GROUPED_ATTENTION
from stillshape.graph_tools.passes.genai_options import declare_head_size
from stillshape.graph_tools.passes.interface import read_interface
from stillshape.graph_tools.passes.position_sources import find_position_sources
from stillshape.graph_tools.passes.sparseml_inputs import POSITIONS, adopt_sparseml_inputs
from stillshape.graph_tools.ports import Port, Ports, describe_ports

_SUGGESTED_LENGTH = 128


def summarize_export(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    model = read_model(path)
    inputs, outputs = (describe_ports(_read_ports(values)) for values in (model.graph.input, model.graph.output))
    dynamic = [size for port in inputs + outputs for size in port["shape"] if isinstance(size, str)]
    external = {stored_at(tensor) for tensor in tensors_of(model.graph) if tensor.external_data}
    report = {
        "path": str(path),
        "form": "onnx",
        "architecture": config.get("model_type"),
        "opset": next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None),
        "parameters": count_parameters(model.graph),
        "weights_bytes": sum(length for _, _, length in external),
        "inputs": inputs,
        "outputs": outputs,
        "dynamic_dimensions": list(dict.fromkeys(dynamic)),
        "has_cache": any("past" in port["name"] for port in inputs),
    }
    graph = import_graph(model, path)
    declare_head_size(graph, head_size(config))
    faster = {"faster": command} if (command := lift_command(path.parent, config)) else {}
    report |= {"merged": False, "precision": None, "positions": None, "sliding_window": sliding_window(config)}
    try:
        with reporting_graph_errors(path):
            report["merged"] = bool(drop_cache_branch(graph).count)
            report["precision"] = precision_of(graph)
            report["positions"] = position_origin(graph)
            for apply in PASSES:
                apply(graph)
            length = min(_SUGGESTED_LENGTH, position_limit(graph, config))
    except StillshapeError as refusal:
        return {**report, "next": f"It cannot be rewritten. {refusal}", **({} if report["has_cache"] else faster)}
    command = f"stillshape rewrite {shlex.quote(str(path.parent))} OUT --sequence-length {length}"
    return {**report, "next": command, **faster}


def position_origin(graph: gs.Graph) -> str:
    if any(node.op == GROUPED_ATTENTION and node.attrs.get("do_rotary") for node in graph.nodes):
        return f"the attention mask's sum, inside {GROUPED_ATTENTION}"
    if any(tensor.name == POSITIONS for tensor in graph.inputs):
        return "SparseML's positions input"
    adopt_sparseml_inputs(graph)
    kinds = find_position_sources(graph, read_interface(graph)).kinds
    return " and ".join(kinds) or "nowhere in the queries and keys (ALiBi?)"


def _read_ports(values: Iterable[onnx.ValueInfoProto]) -> Ports:
    """A dynamic dimension is its name, or "?" if it has none."""
    ports = {}
    for value in values:
        tensor = value.type.tensor_type
        shape = [axis.dim_value if axis.HasField("dim_value") else axis.dim_param or "?" for axis in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "?"
        ports[value.name] = Port(dtype, tuple(shape))
    return ports
