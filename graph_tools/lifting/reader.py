"""An ONNX export as a source of tensors, behind the interface that every other format has."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stillshape import patches
from stillshape.errors import StillshapeError
from stillshape.files import write_json
from stillshape.graph_tools.checkpoint import tokenizer_files
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.foreign.genai_config import is_genai
from stillshape.graph_tools.foreign.liftable import check_liftable
from stillshape.graph_tools.foreign.onnx_export import OnnxExport
from stillshape.graph_tools.lifting.genai import infer_config
from stillshape.graph_tools.lifting.naming import name_tensors
from stillshape.graph_tools.lifting.operations import Operations
from stillshape.graph_tools.lifting.skeleton import Skeleton, find_skeleton
from stillshape.graph_tools.onnx_files.reading import read_graph, reporting_graph_errors
from stillshape.graph_tools.passes.cache_branch import drop_cache_branch
from stillshape.graph_tools.passes.genai_options import keep_short_rotation
from stillshape.patches.config import LAYER_FIELDS

AS_IT_IS = "It may still run as it is: give the folder to the pipeline, or use --form portable."


class OnnxReader:
    """Opening finds every weight in the graph. The matrices are read only when asked for."""

    def __init__(self, export: OnnxExport) -> None:
        self._export = export
        graph = read_graph(export.graph)
        with reporting_graph_errors(export.graph), _refusing(export.graph):
            check_liftable(export.config)
            drop_cache_branch(graph)
            keep_short_rotation(graph)
            operations = Operations(graph, export.graph)
            skeleton = find_skeleton(operations)
            if is_genai(export.config):
                self._config = infer_config(operations, skeleton, export.config)
            else:
                self._config = _as_exported(export.config, operations, skeleton)
            self._tensors = name_tensors(operations, skeleton, patches.describe(self._config))

    def config(self) -> dict[str, Any]:
        return self._config

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def end_token_ids(self, vocabulary: int) -> list[int]:
        return self._export.end_token_ids(vocabulary)

    def write_tokenizer(self, folder: Path) -> None:
        tokenizer_files.write_tokenizer(self._export.home, folder)

    def generation_config(self) -> dict[str, Any]:
        return self._export.generation_config()

    def write_config(self, folder: Path) -> None:
        write_json(folder / "config.json", self._config)


def _as_exported(config: dict[str, Any], operations: Operations, skeleton: Skeleton) -> dict[str, Any]:
    """config.json, where it agrees with the graph."""
    layers = len(skeleton.layers)
    if stated := [config[name] for name in LAYER_FIELDS if config.get(name, layers) != layers]:
        raise StillshapeError(f"It has {layers} layers of attention, and its config.json has {stated[0]!r}.")
    # optimum traces PyTorch's own attention, which has no soft cap, and transformers then leaves Gemma 2's out.
    attention = skeleton.layers[0].attention.node
    capped = attention.attrs.get("softcap") or any(
        node.op == "Tanh" for node in operations.nodes_before(attention.inputs[0])
    )
    if config["model_type"] == "gemma2" and not capped:
        return config | {"attn_logit_softcapping": None}
    return config


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except StillshapeError as error:
        raise StillshapeError(f"The weights of {path} cannot be lifted. {error} {AS_IT_IS}") from None
