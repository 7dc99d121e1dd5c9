"""Portable graphs on DeepSparse 1.8.0, which lives in a worker process and shares its tensors with ours."""

import math
import mmap
import os
import tempfile
from pathlib import Path

import numpy as np

from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice
from stillshape.folder import ModelFolder
from stillshape.graph_tools.onnx_files.static_graph import WEIGHTS_FILE, Lengths, PortableGraph
from stillshape.graph_tools.running.stepping import Binding
from stillshape.pipelines.engines import deepsparse_install
from stillshape.pipelines.engines.deepsparse_process import WorkerProcess
from stillshape.pipelines.engines.padded import PortableEngine
from stillshape.pipelines.engines.protocol import Engine, EngineSettings

_NEWEST_OPSET = 18
_WELL_OPTIMIZED = 0.5  # static decoders that it handles score 0.7 or more, and those that it does not, near 0


def require_available() -> None:
    if problem := deepsparse_install.problem():
        raise StillshapeError(problem)


def open_engine(folder: ModelFolder, settings: EngineSettings) -> Engine:
    for name in settings.options:
        check_choice("deepsparse engine option", name, ())
    require_available()
    return PortableEngine(folder, settings, lambda graph: DeepSparseRuntime(graph, settings.threads), checked=True)


class DeepSparseRuntime:
    def __init__(self, graph: PortableGraph, threads: int) -> None:
        if "com.microsoft" in graph.opsets and graph.opsets.get("", 0) > _NEWEST_OPSET:
            raise StillshapeError(
                "This graph has ONNX Runtime's own operators, as ONNX Runtime GenAI writes them, and DeepSparse lacks "
                'those. Use engine_type="onnxruntime".'
            )
        if (opset := graph.opsets.get("", 0)) > _NEWEST_OPSET:
            raise StillshapeError(
                f"This graph has opset {opset}, and DeepSparse reads up to {_NEWEST_OPSET}. Export it with "
                f"--opset {_NEWEST_OPSET}, or use another engine."
            )
        self._graph, self._threads = graph, threads
        self._worker = WorkerProcess(deepsparse_install.interpreter())
        self._compiled: dict[Lengths, str] = {}
        self._allocated = 0

    def bind(self, lengths: Lengths) -> Binding:
        if lengths not in self._compiled:
            self._compiled[lengths] = self._compile(lengths)
        places, size = {}, 0
        for name, port in {**self._graph.inputs(lengths), **self._graph.outputs(lengths)}.items():
            places[name] = port.dtype, port.shape, size
            size += math.ceil(port.bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        start, worker = self._allocated, self._worker
        self._allocated += size
        os.ftruncate(worker.memory, self._allocated)
        mapped = mmap.mmap(worker.memory, size, offset=start)
        buffers = {name: np.ndarray(shape, dtype, mapped, offset) for name, (dtype, shape, offset) in places.items()}
        binding = worker.ask("bind", self._compiled[lengths], start, size, places)
        return Binding(buffers, lambda: worker.ask("run", binding))

    def close(self) -> None:
        self._worker.close()

    def _compile(self, lengths: Lengths) -> str:
        """DeepSparse reads files only, and finds weights beside the graph. The model's folder may be read-only."""
        with tempfile.TemporaryDirectory(prefix="stillshape-") as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(self._graph.bind(lengths))
            path.with_name(WEIGHTS_FILE).symlink_to(self._graph.weights.resolve())
            fraction = self._worker.ask("compile", str(path), self._threads)
        if fraction < _WELL_OPTIMIZED:
            notice(
                f"warning: DeepSparse optimizes only {fraction:.0%} of this graph's operations for "
                f"{lengths.tokens}-token steps, so another engine is probably faster"
            )
        return str(path)
