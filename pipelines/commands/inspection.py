"""`stillshape.inspect`: what a model is, and what running it takes."""

import math
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from stillshape.errors import StillshapeError, check_choice
from stillshape.folder import ModelFolder, is_model_folder
from stillshape.graph_tools.foreign.onnx_export import find_graph, find_home, read_config
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN, FusedLayout, describe_codes
from stillshape.graph_tools.fused.opening import map_weights, read_graph
from stillshape.graph_tools.onnx_files.static_graph import Lengths
from stillshape.graph_tools.ports import describe_ports
from stillshape.graph_tools.source import LocalSource, ModelPath, find_source
from stillshape.graph_tools.source_files import has_checkpoint
from stillshape.graph_tools.source_kinds import ONNX_EXPORT, source_kind
from stillshape.graph_tools.weights.weights_file import VECTOR
from stillshape.pipelines.engines import DEFAULT_ENGINE, ENGINE_TYPES, engines_for, native, padded
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.pipelines.opening.loading import check_requests, choose_settings, find_folder

_RECORDED = ("sparsity", "calibration", "quality")  # by the export


def inspect(
    model: ModelPath, *, precision: str | None = None, sequence_length: int | None = None, slots: int | None = None
) -> dict[str, Any]:
    """A JSON-ready report. A checkpoint is converted first, as the pipeline would convert it.

    Someone else's ONNX decoder, given as its folder or as the file, is described as it is.
    """
    check_requests(sequence_length, None, slots, None)
    if precision is None and (graph := _find_onnx(model)):
        from stillshape.graph_tools.foreign.summary import summarize_export

        return summarize_export(graph, read_config(find_home(graph.parent), optional=True))
    folder = find_folder(model, DEFAULT_ENGINE, precision, sequence_length, task=None)
    settings, manifest = choose_settings(folder, sequence_length, slots=slots), folder.manifest
    return {
        "path": str(folder.path),
        "source": manifest.source,
        "format_version": manifest.format_version,
        "form": manifest.form,
        **({} if manifest.task == "generate" else {"task": manifest.task}),
        "precision": manifest.precision,
        "vocabulary": manifest.vocabulary,
        "max_positions": manifest.max_positions,
        "sequence_length": settings.sequence_length,
        **{key: manifest.details[key] for key in _RECORDED if key in manifest.details},
        **_BY_FORM[check_choice("form", manifest.form, _BY_FORM)](folder, settings),
        "damaged_files": folder.damaged_files(),
    }


def write_graph(model: ModelPath, precision: str | None, out: Path) -> None:
    """A fused model with a named node for each step, for viewers and graph tools."""
    from stillshape.graph_tools.fused.graph import build_graph_of_steps

    folder = (
        None if precision is None and _find_onnx(model) else find_folder(model, DEFAULT_ENGINE, precision, task=None)
    )
    if folder is None or folder.manifest.form != "fused":
        raise StillshapeError("--graph is for fused models. This one's own files have a node for each operator.")
    if out.resolve().is_relative_to(folder.path.resolve()):
        raise StillshapeError(f"{out} is inside the model's folder. Give a file elsewhere.")
    graph = build_graph_of_steps(FusedLayout.of(folder))
    if not out.is_file() or (size := out.stat().st_size) == 0:
        with out.open("ab") as file:  # appending can overwrite nothing, and serves a pipe too
            file.write(graph)
    elif size != len(graph) or out.read_bytes() != graph:
        raise StillshapeError(f"{out} exists, and is not this graph. Give a new name, or delete it.")


def _find_onnx(model: ModelPath) -> Path | None:
    if str(model).endswith(".onnx") and (path := Path(model).expanduser().absolute()).is_file():
        return path
    source = find_source(model)
    if isinstance(source, LocalSource):
        return None if is_model_folder(source.folder) or has_checkpoint(source.folder) else find_graph(source.folder)
    return find_graph(source.fetch()) if source_kind(source) == ONNX_EXPORT else None


def _inspect_portable(folder: ModelFolder, settings: EngineSettings) -> dict[str, Any]:
    sizes = padded.PortableSizes(folder, settings)
    graph, decode = sizes.graph, Lengths(sizes.length, 1, sizes.batch)
    on_kernels = OPERATOR_DOMAIN in graph.opsets

    return {
        "chunk_length": sizes.chunk,
        "batch_size": sizes.batch,
        "weights_bytes": sizes.weights_bytes,
        "slots": sizes.capacity.slots,
        "cache_bytes": sizes.capacity.cache_bytes,
        "engines": [name for name in engines_for("portable") if not on_kernels or ENGINE_TYPES[name].has_kernels],
        "inputs": describe_ports(graph.inputs(decode)),
        "outputs": describe_ports(graph.outputs(decode)),
        "dynamic_dimensions": [],
        "has_cache": True,
        "next": f"stillshape generate {shlex.quote(str(folder.path))} PROMPT",
    }


def _inspect_coreml(folder: ModelFolder, settings: EngineSettings) -> dict[str, Any]:
    from stillshape.graph_tools.coreml.summary import summarize

    return summarize(folder)


def _inspect_fused(folder: ModelFolder, settings: EngineSettings) -> dict[str, Any]:
    from stillshape.pipelines.engines.onnxruntime_fused import FusedSizes

    sizes = FusedSizes(folder, settings)
    layout = sizes.layout
    map_weights(folder, layout).close()  # refuses a truncated file
    read_graph(folder, layout)  # and a damaged one
    parameters = sum(math.prod(tensor.shape) for name, tensor in layout.tensors.items() if ".column_" not in name)
    return {
        "architecture": layout.architecture.name,
        "parameters": parameters,
        "matrices": dict(
            Counter(each for tensor in layout.tensors.values() for each in tensor.encodings if each != VECTOR)
        ),
        **({"codes": describe_codes(folder.manifest.details["codes"])} if layout.keeps_codes else {}),
        "bits_per_weight": round(8 * layout.weights_bytes / parameters, 2),
        "weights_bytes": layout.weights_bytes,
        "weights_bytes_per_token": layout.bytes_per_token,
        "slots": sizes.capacity.slots,
        "cache_precision": sizes.cache_precision,
        "cache_bytes": sizes.capacity.cache_bytes,
        "memory_bytes": layout.weights_bytes + sizes.capacity.cache_bytes,
        "kernel": native.kernel_name(),
        "threads": settings.threads,
        "inputs": describe_ports(sizes.inputs),
        "outputs": describe_ports(sizes.outputs),
    }


_BY_FORM = {"fused": _inspect_fused, "portable": _inspect_portable, "coreml": _inspect_coreml}
