"""Checkpoint reading and graph writing. Only the passes named here are public: see docs/rewrite.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stillshape.graph_tools.passes.cache_branch import drop_cache_branch
    from stillshape.graph_tools.passes.cache_outputs import trim_cache_outputs
    from stillshape.graph_tools.passes.outer_products import multiply_outer_products
    from stillshape.graph_tools.passes.position_offsets import inject_positions
    from stillshape.graph_tools.passes.static_shapes import fix_shapes

__all__ = ["drop_cache_branch", "fix_shapes", "inject_positions", "multiply_outer_products", "trim_cache_outputs"]

# Loaded on first use, so that opening a converted folder does not import onnx.
_HOMES = {
    "drop_cache_branch": "cache_branch",
    "fix_shapes": "static_shapes",
    "inject_positions": "position_offsets",
    "multiply_outer_products": "outer_products",
    "trim_cache_outputs": "cache_outputs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.passes.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
