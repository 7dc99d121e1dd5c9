"""Portable graphs on OpenVINO."""

import contextlib
import importlib
import importlib.util
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stillshape import cache
from stillshape.errors import StillshapeError, check_choice, install_hint
from stillshape.folder import ModelFolder
from stillshape.graph_tools.onnx_files.static_graph import Lengths, PortableGraph
from stillshape.graph_tools.running.stepping import Binding
from stillshape.identity import file_digest
from stillshape.pipelines.engines.padded import PortableEngine
from stillshape.pipelines.engines.protocol import Engine, EngineSettings

_OPTIONS = ("device", "compiled_cache")
_CONVERTER = "openvino.tools.ovc"


def require_available() -> None:
    if importlib.util.find_spec("openvino") is None:
        raise StillshapeError(f"OpenVINO is not installed. {install_hint('openvino')}.")


def open_engine(folder: ModelFolder, settings: EngineSettings) -> Engine:
    for name in settings.options:
        check_choice("openvino engine option", name, _OPTIONS)
    require_available()
    return PortableEngine(
        folder, settings, lambda graph: OpenVinoRuntime(graph, settings.threads, settings.options), checked=True
    )


class OpenVinoRuntime:
    def __init__(self, graph: PortableGraph, threads: int, options: Mapping[str, Any]) -> None:
        self._graph, self._openvino = graph, _import_without_telemetry()
        self._core = self._openvino.Core()
        self._device = options.get("device", "CPU")
        if self._device != "CPU" and not str(self._device).startswith(("AUTO", "HETERO:")):
            present = self._core.available_devices
            check_choice("OpenVINO device", self._device, sorted({*present, *(name.split(".")[0] for name in present)}))
        # By default OpenVINO computes in 16 bits where the processor can, which changes the text.
        self._config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "EXECUTION_MODE_HINT": "ACCURACY"}
        if self._device == "CPU":
            self._config |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
            # OpenVINO 2026.4 crashes while it fuses one-token attention into a snippet, at some thread counts.
            self._config["SNIPPETS_MODE"] = "DISABLE"
        if not isinstance(keep := options.get("compiled_cache", True), bool):
            raise StillshapeError(f"compiled_cache must be True or False, not {keep!r}.")
        self._file = _without_links(graph) if graph.weights.is_symlink() else graph.path
        if keep:
            with contextlib.suppress(OSError):  # without the cache, loading is only slower
                self._config["CACHE_DIR"] = str(cache.open_entry("openvino-compiled", "openvino"))
        self._compiled: dict[Lengths, Any] = {}

    def bind(self, lengths: Lengths) -> Binding:
        inputs = self._graph.inputs(lengths)
        ports = {**inputs, **self._graph.outputs(lengths)}
        buffers = {name: np.zeros(port.shape, port.dtype) for name, port in ports.items()}
        with _explained():
            if lengths not in self._compiled:
                model = self._core.read_model(self._file)
                model.reshape({port: list(inputs[_name(port, inputs)].shape) for port in model.inputs})
                self._compiled[lengths] = self._compile(model)
            compiled = self._compiled[lengths]
            request = compiled.create_infer_request()
            for port in (*compiled.inputs, *compiled.outputs):
                request.set_tensor(port, self._openvino.Tensor(buffers[_name(port, ports)], shared_memory=True))

        def run() -> None:
            with _explained():
                request.infer(share_outputs=True)

        return Binding(buffers, run)

    def close(self) -> None:
        self._compiled.clear()

    def _compile(self, model: Any) -> Any:
        try:
            return self._core.compile_model(model, self._device, self._config)
        except RuntimeError:
            if self._device != "CPU":
                raise
            # OpenVINO 2026.5's passes for quantized graphs fail on some of SparseML's, which it can run without them.
            return self._core.compile_model(model, self._device, self._config | {"LP_TRANSFORMS_MODE": False})


def _without_links(graph: PortableGraph) -> Path:
    """OpenVINO refuses weights behind a link, as the Hugging Face cache has them, so it gets a copy."""

    def copy(folder: Path) -> None:
        for file in graph.path, graph.weights:
            shutil.copyfile(file, folder / file.name)

    return cache.cached("openvino-copy", [file_digest(graph.path), file_digest(graph.weights)], copy) / graph.path.name


def _name(port: Any, known: Mapping[str, object]) -> str:
    """A port also goes by the names of the tensors that were merged into it."""
    return str(next(name for name in port.get_names() if name in known))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # OpenVINO's front ends have exception classes of their own
        raise StillshapeError(f"OpenVINO cannot run this graph: {' '.join(str(error).split())[-600:]}") from None


def _import_without_telemetry() -> Any:
    """The package imports its model converter if it can, and that reports home. We need only the runtime."""
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]
