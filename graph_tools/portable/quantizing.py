"""A quantized copy of a float32 portable folder."""

import dataclasses
import shutil
from pathlib import Path

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import GENERATION_CONFIG_FILE, TOKENIZER_FILES, ModelFolder, write_manifest
from stillshape.graph_tools.onnx_files.reading import read_graph
from stillshape.graph_tools.onnx_files.saving import ExternalDataFile, save
from stillshape.graph_tools.onnx_files.static_graph import DECODE_FILE, PREFILL_FILE, PortableGraph
from stillshape.graph_tools.passes.int8_weights import store_weights_as_int8
from stillshape.graph_tools.passes.kernel_weights import move_weights_to_kernels


def write_quantized(source: ModelFolder, folder: Path, precision: str, *, on_kernels: bool) -> None:
    """With `on_kernels` the copy holds our own operator, so it belongs in the cache and nowhere else."""
    lengths = PortableGraph(source.require(PREFILL_FILE)).lengths
    graph, weights = read_graph(source.require(DECODE_FILE)), ExternalDataFile(folder)
    change = move_weights_to_kernels(graph, weights, precision) if on_kernels else store_weights_as_int8(graph, weights)
    if not change.count:
        raise StillshapeError(f"{source.manifest.source} has no weight that can be stored as {precision}: {change}.")
    notice(str(change))
    save(graph, weights, lengths)
    for name in *TOKENIZER_FILES, GENERATION_CONFIG_FILE:
        if (source.path / name).exists():
            shutil.copyfile(source.path / name, folder / name)
    write_manifest(folder, dataclasses.replace(source.manifest, precision=precision, checksums={}))
