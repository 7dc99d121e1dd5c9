"""Portable graphs on ONNX Runtime, with any of its execution providers."""

from collections.abc import Sequence
from typing import Any

import onnxruntime

from stillshape import kernel_library
from stillshape.errors import StillshapeError, check_choice
from stillshape.folder import ModelFolder
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN
from stillshape.graph_tools.onnx_files.static_graph import Lengths, PortableGraph
from stillshape.graph_tools.running.session import CPU_PROVIDER, SessionRuntime, quiet_options
from stillshape.pipelines.engines import native
from stillshape.pipelines.engines.padded import PortableEngine
from stillshape.pipelines.engines.protocol import Engine, EngineSettings


def open_engine(folder: ModelFolder, settings: EngineSettings) -> Engine:
    for name in settings.options:
        check_choice("engine option for a portable graph on onnxruntime", name, ("providers",))
    providers = _check_providers(settings.options.get("providers", [CPU_PROVIDER]))

    def open_runtime(graph: PortableGraph) -> SessionRuntime:
        def make_options(lengths: Lengths) -> Any:
            options = quiet_options()
            options.intra_op_num_threads = settings.threads
            # Each session has threads of its own, which must not spin while another session works.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            if OPERATOR_DOMAIN in graph.opsets:
                native.kernel_name()  # refuses a bad STILLSHAPE_ISA by name
                options.register_custom_ops_library(kernel_library.library_path())
            return options

        return SessionRuntime(graph, make_options, providers)

    return PortableEngine(folder, settings, open_runtime)


def _check_providers(given: object) -> Sequence[Any]:
    """ONNX Runtime itself only warns of a provider that it lacks, and carries on with the CPU."""
    providers = [given] if isinstance(given, str) else given
    if not isinstance(providers, list | tuple) or not providers:
        raise StillshapeError(f"providers must be a list of names or (name, options) pairs, not {given!r}.")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and len(provider) == 2 else provider
        check_choice("execution provider", name, onnxruntime.get_available_providers())
    return providers
