"""Fast text generation on ordinary CPUs. The names here and in `stillshape.graph_tools` are the public API."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from stillshape.errors import StillshapeError

# ONNX Runtime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from stillshape.graph_tools.foreign.rewriting import rewrite
    from stillshape.pipelines.commands.exporting import export
    from stillshape.pipelines.commands.inspection import inspect
    from stillshape.pipelines.commands.verification import verify
    from stillshape.pipelines.embedding import EmbeddingPipeline, RerankPipeline
    from stillshape.pipelines.options import ChatOptions, Options
    from stillshape.pipelines.text_generation import TextGenerationPipeline

__version__ = "0.2.0"
__all__ = [
    "ChatOptions",
    "EmbeddingPipeline",
    "Options",
    "RerankPipeline",
    "StillshapeError",
    "TextGenerationPipeline",
    "export",
    "inspect",
    "rewrite",
    "verify",
]

# Loaded on first use, so that running a model does not pay for importing the graph tools.
_HOMES = {
    "ChatOptions": "stillshape.pipelines.options",
    "EmbeddingPipeline": "stillshape.pipelines.embedding",
    "Options": "stillshape.pipelines.options",
    "RerankPipeline": "stillshape.pipelines.embedding",
    "TextGenerationPipeline": "stillshape.pipelines.text_generation",
    "export": "stillshape.pipelines.commands.exporting",
    "inspect": "stillshape.pipelines.commands.inspection",
    "rewrite": "stillshape.graph_tools.foreign.rewriting",
    "verify": "stillshape.pipelines.commands.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stillshape' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
