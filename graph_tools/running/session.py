"""A portable graph in ONNX Runtime, with its buffers bound once. The self-check and the engine share it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.onnx_files.static_graph import Lengths, PortableGraph
from stillshape.graph_tools.running.stepping import Binding
from stillshape.resources import usable_cores

CPU_PROVIDER = "CPUExecutionProvider"


def quiet_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures reach us as exceptions
    return options


def low_memory_options(*, prepack: bool = False) -> Any:
    """For checks: run the graph as written, with weights mapped from disk, and copied only to `prepack` them."""
    options = quiet_options()
    options.intra_op_num_threads = usable_cores()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def map_external_weights(options: Any, files: Sequence[Path]) -> list[Array]:
    """Have a graph that is given as bytes find its weights in these. The maps must outlive the session."""
    maps: list[Array] = [np.memmap(file, np.uint8, "r") for file in files]
    if maps:
        options.add_external_initializers_from_files_in_memory([file.name for file in files], maps, [*map(len, maps)])
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return maps


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except StillshapeError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise StillshapeError(f"ONNX Runtime cannot run {what}: {str(error).strip()[:600]}") from None


class SessionRuntime:
    def __init__(
        self, graph: PortableGraph, make_options: Callable[[Lengths], Any], providers: Sequence[Any] = (CPU_PROVIDER,)
    ) -> None:
        self._graph, self._make_options, self._providers = graph, make_options, providers
        self._sessions: dict[Lengths, Any] = {}
        self._mapped: list[Array] = []

    def bind(self, lengths: Lengths) -> Binding:
        what = str(self._graph.path.name)
        inputs, outputs = self._graph.inputs(lengths), self._graph.outputs(lengths)
        buffers = {name: np.zeros(port.shape, port.dtype) for name, port in {**inputs, **outputs}.items()}
        with explained(what):
            session = self.session(lengths)
            binding = session.io_binding()

        def attach(bind: Callable[..., None], names: Sequence[str]) -> None:
            for name in names:
                bind(name, "cpu", 0, buffers[name].dtype.type, buffers[name].shape, buffers[name].ctypes.data)

        attach(binding.bind_input, list(inputs))
        attach(binding.bind_output, list(outputs))
        # Another device gets its copy of an input when that is bound, so there it must be bound for every run.
        copied = list(inputs) if session.get_providers() != [CPU_PROVIDER] else []

        def run() -> None:
            with explained(what):
                attach(binding.bind_input, copied)
                session.run_with_iobinding(binding)

        return Binding(buffers, run)

    def session(self, lengths: Lengths) -> Any:
        if lengths not in self._sessions:
            options = self._make_options(lengths)
            self._locate_weights(options)
            model = self._graph.bind(lengths)
            self._sessions[lengths] = onnxruntime.InferenceSession(model, options, self._providers, enable_fallback=0)
        return self._sessions[lengths]

    def close(self) -> None:
        self._sessions.clear()

    def _locate_weights(self, options: Any) -> None:
        weights = self._graph.weights
        if not weights.is_symlink():
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(weights.parent.resolve())
            )
            return
        # A graph given as bytes may not follow links, which are what the Hugging Face cache holds.
        self._mapped += map_external_weights(options, [weights])
