"""The user's own graph, run a token at a time and with no padding. Whatever is made from it is checked against this."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.graph_tools.foreign.onnx_export import OnnxExport, head_size
from stillshape.graph_tools.onnx_files.reading import read_graph, reporting_graph_errors, serialize_in_place
from stillshape.graph_tools.onnx_files.static_graph import (
    ATTENTION_MASK,
    CACHE_AXIS,
    INPUT_IDS,
    LOGITS,
    PAST,
    POSITION_IDS,
    present_name,
)
from stillshape.graph_tools.passes.cache_branch import SWITCH, drop_cache_branch
from stillshape.graph_tools.passes.float_activations import unround_activations
from stillshape.graph_tools.passes.genai_options import declare_head_size
from stillshape.graph_tools.passes.sparseml_inputs import CAUSAL_MASK, POSITIONS
from stillshape.graph_tools.running.session import CPU_PROVIDER, explained, low_memory_options, map_external_weights

_NUMPY_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


class Original:
    """One token a step is the one use that every with-past export is made for. A graph with no cache rereads all."""

    def __init__(self, export: OnnxExport, *, unrounded: bool = False) -> None:
        """`unrounded` takes the rounding of activations out, where there is any: see passes/unrounding.py."""
        self._name = export.graph.name
        graph = read_graph(export.graph)
        with reporting_graph_errors(export.graph):
            drop_cache_branch(graph)
            declare_head_size(graph, head_size(export.config))
            self.was_unrounded = unrounded and bool(unround_activations(graph).count)
        with explained(self._name):
            self._open(export.graph, graph, edited=_free_lengths(graph) or self.was_unrounded)
            types = {port.name: _NUMPY_TYPES.get(port.type, port.type[7:-1]) for port in self._session.get_inputs()}
            self._types = types
            self.cache: dict[str, Array] = {  # [1, heads, positions, head size]
                tensor.name: np.zeros((1, tensor.shape[1], 0, tensor.shape[3]), types[tensor.name])
                for tensor in graph.inputs
                if PAST.fullmatch(tensor.name)
            }
        self.token_ids: list[int] = []
        self.logits: list[Array] = []
        self._random = np.random.default_rng(0)
        self.extend(1)
        self.vocabulary = len(self.logits[0])

    def extend(self, length: int) -> None:
        """Run on random tokens, and keep their logits, until `length` tokens have been seen."""
        while len(self.token_ids) < length:
            self.logits.append(self.read(int(self._random.integers(len(self.logits[0]))) if self.logits else 1))

    def read(self, token_id: int) -> Array:
        """The logits after one more token."""
        seen = [*self.token_ids, token_id]
        first = len(self.token_ids) if self.cache else 0
        positions, mask = [range(first, len(seen))], [[1] * len(seen)]
        values: dict[str, Any] = {INPUT_IDS: [seen[first:]], ATTENTION_MASK: mask, POSITION_IDS: positions}
        values |= {POSITIONS: positions, CAUSAL_MASK: [[mask]], SWITCH: [True], **self.cache}
        if unknown := sorted(self._types.keys() - values.keys()):
            raise StillshapeError(f"{self._name} has an input that Stillshape cannot fill: {unknown[0]}.")
        with explained(self._name):
            feeds = {name: np.asarray(values[name], dtype) for name, dtype in self._types.items()}
            logits, *cache = self._session.run([LOGITS, *map(present_name, self.cache)], feeds)
        if logits.ndim != 3 or not logits.size:
            raise StillshapeError(f"{self._name} gives logits of shape {list(logits.shape)}, not a decoder's.")
        if not np.isfinite(logits).all():
            raise StillshapeError(f"{self._name} gives NaN or infinite logits as it is: the export is damaged.")
        self.cache = dict(zip(self.cache, cache, strict=True))
        self.token_ids.append(token_id)
        return np.asarray(logits[0, -1])

    def cut_back(self, length: int) -> None:
        del self.token_ids[length:], self.logits[length:]
        self.cache = {name: np.ascontiguousarray(rows[:, :, :length]) for name, rows in self.cache.items()}

    def _open(self, path: Path, graph: gs.Graph, *, edited: bool) -> None:
        # MatMulNBits rounds its input only if it may keep a packed copy of its weights.
        options = low_memory_options(prepack=any(node.attrs.get("accuracy_level") for node in graph.nodes))
        options.enable_mem_reuse = False  # it goes by the exporter's notes on shapes, and some are wrong
        model, files = serialize_in_place(graph) if edited else (str(path), [])
        self._mapped = map_external_weights(options, files)  # they must outlive the session
        self._session = onnxruntime.InferenceSession(model, options, [CPU_PROVIDER])


def _free_lengths(graph: gs.Graph) -> bool:
    """Let the cache grow from nothing. False if it can already.

    SparseML declares the length that it traced with, and DeepSparse writes its own lengths into the file. GenAI may ask
    for cache buffers of a window's size. None of this bears on what the graph computes.
    """
    windowed = [node for node in graph.nodes if node.attrs.pop("sliding_window_cache", 0)]
    has_cache = any(PAST.fullmatch(tensor.name) for tensor in graph.inputs)

    def is_fixed(tensor: gs.Variable) -> bool:
        sizes = (tensor.shape or [])[CACHE_AXIS if PAST.fullmatch(tensor.name) else 1 :]
        one_token = has_cache and tensor.name in (INPUT_IDS, POSITION_IDS) and list(sizes) == [1]
        return bool(sizes) and isinstance(sizes[0], int) and not one_token

    if not windowed and not any(map(is_fixed, graph.inputs)):
        return False
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Variable):
            is_cache = PAST.fullmatch(tensor.name) and len(tensor.shape or []) == 4
            tensor.shape = ["batch", tensor.shape[1], "past", tensor.shape[3]] if is_cache else None
    return True
