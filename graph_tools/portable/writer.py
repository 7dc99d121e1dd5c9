"""The decoder's steps, written in standard operators."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.compressor import Compressor
from stillshape.graph_tools.onnx_files.saving import ExternalDataFile, save
from stillshape.graph_tools.onnx_files.static_graph import (
    ATTENTION_MASK,
    CACHE_AXIS,
    DEFAULT_SEQUENCE_LENGTH,
    INPUT_IDS,
    LOGITS,
    POSITION_IDS,
    Lengths,
    default_chunk_length,
    present_name,
)
from stillshape.graph_tools.passes.cache_outputs import new_rows
from stillshape.graph_tools.passes.editing import Builder
from stillshape.graph_tools.passes.int8_matrix import Int8Matrix, store_int8
from stillshape.graph_tools.portable.sparse_int8 import integer_product
from stillshape.patches import steps, wiring
from stillshape.patches.layers import Activation, Attention, Rotary

DEFAULT_PRECISION = "float32"
PRECISIONS = ("float32", "int8")

_OPSET = 17  # the first with LayerNormalization; DeepSparse reads up to 18
_MASKED = -1e30  # finite, so that a padding row that sees nothing holds no NaN


def write(
    checkpoint: Checkpoint,
    folder: Path,
    precision: str,
    sequence_length: int | None,
    compressor: Compressor | None = None,
) -> dict[str, Any]:
    check_precision(precision)
    steps.require_methods(wiring.stages(checkpoint.architecture), _PortableForm, "portable")
    length = sequence_length or min(checkpoint.architecture.max_positions, DEFAULT_SEQUENCE_LENGTH)
    lengths, weights = Lengths(length, default_chunk_length(length)), ExternalDataFile(folder)
    save(_PortableForm(checkpoint, weights, precision, lengths, compressor).write(), weights, lengths)
    return {"sparsity": compressor.sparsity} if compressor else {}


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise StillshapeError(
            f"The portable form, which DeepSparse and OpenVINO run, is {' or '.join(PRECISIONS)}, not {precision}."
        )


class _PortableForm:
    """Hidden states are [batch * tokens, width]. No length is written into a node: each is read from an input."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: ExternalDataFile,
        precision: str,
        lengths: Lengths,
        compressor: Compressor | None,
    ) -> None:
        self.checkpoint, self.model, self.compressor = checkpoint, checkpoint.architecture, compressor
        self.weights, self.precision, self.lengths = weights, precision, lengths
        self.graph = gs.Graph(name=self.model.name, opset=_OPSET)
        self.op = Builder(self.graph, "inputs")
        self.matrices: dict[str, gs.Constant | Int8Matrix] = {}
        self.masks: dict[int, gs.Variable] = {}  # by window
        self.angles: dict[Rotary, tuple[gs.Variable, gs.Variable]] = {}
        self.norms: dict[str, gs.Variable] = {}  # two steps may share one
        self.caches: dict[int, tuple[gs.Variable, gs.Variable]] = {}  # each layer's keys and values, past and new

        self.ids, self.mask, self.positions = (
            self.input(name, "int64") for name in (INPUT_IDS, ATTENTION_MASK, POSITION_IDS)
        )
        self.batch_and_tokens = self.op("Shape", self.ids)

    def write(self) -> gs.Graph:
        x = embedded = None
        for stage in track(wiring.stages(self.model), "Writing layers"):
            self.op.scope = stage[0].name.rpartition(".")[0] or stage[0].name
            x = steps.run(stage, self, x, embedded)
            embedded = x if embedded is None else embedded
        self.output(LOGITS, self.by_token(x, self.model.vocabulary), (self.model.vocabulary,))
        self.graph.outputs.insert(0, self.graph.outputs.pop())
        return self.graph

    def lookup(self, step: steps.Lookup, residual: gs.Variable | None = None) -> gs.Variable:
        op, by_token = self.op, step.by == "token"
        table = self.matrix(step.name) if by_token else self.vector(f"{step.name}.weight")
        indices = op("Reshape", self.ids if by_token else self.positions, [-1])
        y = table.rows(op, indices) if isinstance(table, Int8Matrix) else op("Gather", table, indices)
        return self.added(residual, y if step.scale == 1 else op("Mul", y, step.scale))

    def norm(self, step: steps.Norm, x: gs.Variable, residual: gs.Variable | None = None) -> gs.Variable:
        y = self.added(residual, self.normed(step.name, x, step.epsilon))
        return self.op("Mul", y, self.vector(f"{step.scale}.weight")) if step.scale else y

    def linear(
        self, step: steps.Linear, x: gs.Variable, residual: gs.Variable | None = None, times: gs.Variable | None = None
    ) -> gs.Variable:
        x = self.normed(step.norm, x, step.epsilon)
        y = self.product(step.name, x, step.matrix)
        if step.gate:
            y = self.op("Mul", self.activate(step.activation, self.product(step.gate, x, step.gate)), y)
        else:
            y = self.activate(step.activation, y, step.limit)
        return self.added(residual, y if times is None else self.op("Mul", y, times))

    def attend(self, step: steps.Attend, x: gs.Variable, gates: gs.Variable | None = None) -> gs.Variable:
        attention, op, edges = step.attention, self.op, np.cumsum([0, *step.attention.widths]).tolist()

        def heads(part: int, norm: str | None, rotary: Rotary | None) -> gs.Variable:
            """[batch, heads, tokens, head size]"""
            rows = op("Slice", x, [edges[part]], [edges[part + 1]], [1])
            if attention.qk_norm == "all_heads":
                # As one wide head: DeepSparse's AVX-512 compiler fails on the norm of a slice that has two axes.
                rows = self.by_token(self.normed(norm, self.by_token(rows, 1, -1)), -1, attention.head_size)
            else:
                rows = self.normed(norm, self.by_token(rows, -1, attention.head_size))
            return self.rotate(rotary, op("Transpose", rows, perm=[0, 2, 1, 3]), attention.head_size)

        def regroup(x: gs.Variable, count: int) -> gs.Variable:
            return x if attention.heads == attention.kv_heads else op("Reshape", x, [0, count, -1, 0])

        queries = op("Mul", heads(0, step.q_norm, attention.rotary), self.score_scale(attention))
        if attention.keys_of is None:
            keys = self.cached(step, "key", heads(1, step.k_norm, attention.rotary))
            self.caches[step.cache] = keys, self.cached(step, "value", heads(2, step.v_norm, None))
        keys, values = self.caches[step.cache]
        # The query heads that share a key head are stacked as rows, so keys and values are never repeated.
        scores = op("MatMul", regroup(queries, attention.kv_heads), op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = self.activate("soft_cap" if attention.soft_cap else None, scores, attention.soft_cap)
        scores = op("Add", regroup(scores, attention.heads), self.attention_bias(attention.window))
        mixed = op("MatMul", regroup(op("Softmax", scores, axis=-1), attention.kv_heads), values)
        mixed = op("Transpose", regroup(mixed, attention.heads), perm=[0, 2, 1, 3])
        if gates is not None:
            mixed = op("Mul", mixed, self.by_token(gates, attention.heads, 1))
        return op("Reshape", mixed, [-1, attention.widths[0]])

    def score_scale(self, attention: Attention) -> gs.Variable | float:
        if not attention.growth:
            return attention.scale
        op = self.op
        periods = op.cast(op("Div", op("Unsqueeze", self.positions, [1, 3]), attention.growth_period), np.float32)
        return op(
            "Add", op("Mul", op("Log", op("Add", periods, 1.0)), attention.growth * attention.scale), attention.scale
        )

    def added(self, residual: gs.Variable | None, y: gs.Variable) -> gs.Variable:
        return y if residual is None else self.op("Add", residual, y)

    def cached(self, step: steps.Attend, kind: str, rows: gs.Variable) -> gs.Variable:
        name, sizes = f"past_key_values.{step.cache}.{kind}", (0, step.attention.kv_heads, 0, step.attention.head_size)
        past = self.input(name, "float32", sizes)
        joined = self.op("Concat", past, rows, axis=CACHE_AXIS)
        self.output(present_name(name), new_rows(self.op, past, joined), sizes)
        return joined

    def attention_bias(self, window: int) -> gs.Variable:
        """[batch, 1, tokens, past + tokens]: 0 where a token may look."""
        if window in self.masks:
            return self.masks[window]
        op = self.op
        slots = op("Range", 0, op.size(self.mask, 1), 1)
        past = op("Sub", op.size(self.mask, 1), op.size(self.ids, 1))
        own_slots = op("Reshape", op("Range", past, op.size(self.mask, 1), 1), [-1, 1])
        hidden = op.cast(op("Greater", slots, own_slots), np.float32)
        hidden = op("Add", hidden, op("Sub", 1.0, op.cast(op("Unsqueeze", self.mask, [1, 2]), np.float32)))
        if window:  # measured in positions: a past slot holds the position of its own index
            shape = op("Concat", op.size(self.ids, [0]), op("Reshape", past, [1]), axis=0)
            seen = op("Concat", op("Expand", op("Range", 0, past, 1), shape), self.positions, axis=1)
            own, seen = op.cast(self.positions, np.float32), op.cast(seen, np.float32)
            distance = op("Sub", op("Unsqueeze", own, [1, 3]), op("Unsqueeze", seen, [1, 2]))
            hidden = op("Add", hidden, op("Relu", op("Sub", distance, float(window - 1))))
        self.masks[window] = op("Mul", hidden, _MASKED)
        return self.masks[window]

    def rotary_angles(self, rotary: Rotary) -> tuple[gs.Variable, gs.Variable]:
        """Cosine and signed sine, [batch, 1, tokens, rotated features]."""
        op, frequencies = self.op, np.array(rotary.frequencies * 2, np.float32)
        angles = op("Mul", op.cast(op("Unsqueeze", self.positions, [1, 3]), np.float32), frequencies)
        signs = np.repeat(np.array([-rotary.scale, rotary.scale], np.float32), len(rotary.frequencies))
        return op("Mul", op("Cos", angles), float(rotary.scale)), op("Mul", op("Sin", angles), signs)

    def rotate(self, rotary: Rotary | None, x: gs.Variable, size: int) -> gs.Variable:
        if rotary is None:
            return x
        if rotary not in self.angles:
            self.angles[rotary] = self.rotary_angles(rotary)
        op, half, (cos, sin) = self.op, len(rotary.frequencies), self.angles[rotary]

        def features(start: int, stop: int) -> gs.Variable:
            return x if (start, stop) == (0, size) else op("Slice", x, [start], [stop], [3])

        swapped = op("Concat", features(half, 2 * half), features(0, half), axis=3)
        turned = op("Add", op("Mul", features(0, 2 * half), cos), op("Mul", swapped, sin))
        return turned if 2 * half == size else op("Concat", turned, features(2 * half, size), axis=3)

    def activate(self, activation: Activation | None, x: gs.Variable, limit: float = 0.0) -> gs.Variable:
        op = self.op
        match activation:
            case None:
                return x
            case "sigmoid":
                return op("Sigmoid", x)
            case "soft_cap":
                return op("Mul", op("Tanh", op("Div", x, limit)), limit)
            case "relu":
                return op("Relu", x)
            case "relu2":
                return op("Mul", positive := op("Relu", x), positive)
            case "silu":
                return op("Mul", x, op("Sigmoid", x))
            case "quick_gelu":
                return op("Mul", x, op("Sigmoid", op("Mul", x, 1.702)))
            case "gelu":
                curve = op("Erf", op("Div", x, math.sqrt(2)))
            case "gelu_tanh":
                cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
                curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", x, 0.5), op("Add", curve, 1.0))

    def normed(self, name: str | None, x: gs.Variable, epsilon: float | None = None) -> gs.Variable:
        if name is None or name in self.norms:
            return self.norms[name] if name else x
        op, gain = self.op, self.vector(f"{name}.weight")
        epsilon = float(self.model.norm_epsilon if epsilon is None else epsilon)
        if self.model.norm == "layer":
            self.norms[name] = op("LayerNormalization", x, gain, *self.bias(name), axis=-1, epsilon=epsilon)
        else:
            size = op("Sqrt", op("Add", op("ReduceMean", op("Pow", x, 2.0), axes=[-1]), epsilon))
            self.norms[name] = op("Mul", op("Div", x, size), gain)
        return self.norms[name]

    def product(self, name: str, x: gs.Variable, matrix_of: str) -> gs.Variable:
        if self.compressor and (compressed := self.compressor.take(name)):
            product = integer_product(self.op, self.weights, f"{name}.weight", compressed, x)
            return self.op("Add", product, *bias) if (bias := self.bias(name)) else product
        matrix = self.matrix(matrix_of)
        if isinstance(matrix, Int8Matrix):
            return self.op("Gemm", x, matrix.whole(self.op), *self.bias(name))
        return self.op("Gemm", x, matrix, *self.bias(name), transB=1)

    def matrix(self, module: str) -> gs.Constant | Int8Matrix:
        name = f"{module}.weight"
        if name not in self.matrices:
            shape, bands = self.checkpoint.shape(name), self.checkpoint.bands(name)
            if self.precision == "int8":
                self.matrices[name] = store_int8(self.weights, name, bands)
            else:
                self.matrices[name] = self.weights.constant(name, "float32", shape, bands)
        return self.matrices[name]

    def vector(self, name: str) -> gs.Constant:
        return gs.Constant(name, self.checkpoint.read(name))

    def bias(self, module: str) -> list[gs.Constant]:
        return [self.vector(f"{module}.bias")] if f"{module}.bias" in self.checkpoint else []

    def by_token(self, x: gs.Variable, *sizes: int) -> gs.Variable:
        """[batch * tokens, width] -> [batch, tokens, *sizes]"""
        return self.op("Reshape", x, self.op("Concat", self.batch_and_tokens, list(sizes), axis=0))

    def input(self, name: str, dtype: str, sizes: tuple[int, ...] = ()) -> gs.Variable:
        self.graph.inputs.append(gs.Variable(name, np.dtype(dtype), self.lengths.shape(name, sizes)))
        return self.graph.inputs[-1]

    def output(self, name: str, tensor: gs.Variable, sizes: tuple[int, ...]) -> None:
        tensor.name, tensor.dtype, tensor.shape = name, np.dtype(np.float32), self.lengths.shape(name, sizes)
        self.graph.outputs.append(tensor)
