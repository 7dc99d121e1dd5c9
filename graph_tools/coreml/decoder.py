"""The decoder's steps as MIL operators.

T is the tokens of a call and S the cache's length. Every shape and every slice is fixed.
"""

import itertools
from typing import Any, Protocol

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.coreml.layout import INPUT_IDS, LOGIT_ROW, POSITIONS
from stillshape.graph_tools.coreml.ranges import RESTORED, Ranges
from stillshape.patches import steps, wiring
from stillshape.patches.layers import Attention, Rotary

Value = Any  # a MIL variable, or an array

MASK = -10000.0  # finite in float16, and its exponential is 0
_GELU_MODES = {"gelu": "EXACT", "gelu_tanh": "TANH_APPROXIMATION", "quick_gelu": "SIGMOID_APPROXIMATION"}


class Graph(Protocol):
    """Where the operators go: into a MIL function, or straight to numpy."""

    def apply(self, kind: str, name: str, *, float32: bool = False, feeds: str = "", **arguments: Any) -> Value:
        """One MIL operator. `float32` forbids float16. `feeds` names the softmax input that it helps to compute."""

    def linear(self, module: str, x: Value, *, feeds: str = "") -> Value: ...

    def look_up(self, module: str, indices: Value, rows: int) -> Value:
        """From the first `rows` rows of a table."""

    def update_cache(self, state: str, keep: Value, fresh: Value) -> Value:
        """Overwrite a state wherever `keep` is false, and return all of it."""


class Decoder:
    def __init__(self, checkpoint: Checkpoint, length: int, ranges: Ranges, *, all_float32: bool = False) -> None:
        self._checkpoint, self._model, self._length = checkpoint, checkpoint.architecture, length
        self._ranges, self._all_float32 = ranges, all_float32
        self._stages, self._attentions = wiring.stages(self._model), list(wiring.steps_of(self._model, steps.Attend))
        steps.require_methods(self._stages, self, "Core ML")
        self._rotary = next((step.attention.rotary for step in self._attentions if step.attention.rotary), None)
        _refuse_other_steps(self._stages, self._rotary)
        # The softmax input that each Linear step helps to compute.
        self._feeds = {step.x: f"{_scope(step)}.scores" for step in self._attentions}
        self._feeds |= {step.name: "head" for step in self._stages[-1]}

    def states(self) -> dict[str, tuple[int, int, int]]:
        return {
            name: (step.attention.kv_heads, self._length, step.attention.head_size)
            for step in self._attentions
            for kind in ("key", "value")
            for name in self._parts(step, kind)
        }

    def emit(self, graph: Graph, inputs: dict[str, Value]) -> Value:
        """The logits of the rows in `logit_row`, which a single token does without."""
        self._graph, self._apply, self._inputs = graph, graph.apply, inputs
        self._norms: dict[str, Value] = {}  # two steps may share one
        (self._tokens,), x = inputs[INPUT_IDS].shape, None
        self._locate(inputs[POSITIONS])
        for stage in self._stages[:-1]:
            x = steps.run(stage, self, x)
        if self._tokens > 1:
            x = self._apply("gather", "chosen_row", x=x, indices=inputs[LOGIT_ROW], axis=0)
        return steps.run(self._stages[-1], self, x)

    def _locate(self, positions: Value) -> None:
        """All that the layers need to know about positions."""
        apply, rotary = self._apply, self._rotary
        slots = np.arange(self._length, dtype=np.int32)
        start = apply("slice_by_size", "start", x=positions, begin=[0], size=[1])
        self._keep = apply("less", "kept_slots", x=slots.reshape(1, -1, 1), y=start)  # [1, S, 1]
        if self._tokens > 1:
            # Slots past the chunk get copies of its last row, so nothing of an earlier sequence survives in them.
            rows = apply("maximum", "slot_rows_floor", x=apply("sub", "slot_offsets", x=slots, y=start), y=0)
            self._slot_rows = apply("minimum", "slot_rows", x=rows, y=self._tokens - 1)  # [S]

        column = apply("reshape", "position_column", x=positions, shape=[1, self._tokens, 1])
        ages = apply("sub", "ages", x=column, y=slots.reshape(1, 1, -1))  # [1, T, S]
        self._visible = {0: apply("greater_equal", "causal", x=ages, y=0)}
        for window in sorted({step.attention.window for step in self._attentions} - {0}):
            recent = apply("less", f"recent_{window}", x=ages, y=min(window, self._length))
            self._visible[window] = apply("logical_and", f"window_{window}", x=self._visible[0], y=recent)

        if rotary:
            angles = slots.astype(np.float32)[:, None, None] * np.array(rotary.frequencies, np.float32)
            self._cos, self._sin = (  # [T, 1, frequencies]
                apply("gather", f"rotary_{wave.__name__}", x=wave(angles) * rotary.scale, indices=positions, axis=0)
                for wave in (np.cos, np.sin)
            )

    def lookup(self, step: steps.Lookup, residual: Value = None) -> Value:
        indices, rows = (INPUT_IDS, self._model.vocabulary) if step.by == "token" else (POSITIONS, self._length)
        return self._added(step.name, residual, self._graph.look_up(step.name, self._inputs[indices], rows))

    def norm(self, step: steps.Norm, x: Value) -> Value:
        return self._normed(step.name, x)

    def linear(self, step: steps.Linear, x: Value, residual: Value = None) -> Value:
        apply, at, x = self._apply, _scope(step), self._normed(step.norm, x)
        y = self._graph.linear(step.gate or step.name, x, feeds=self._feeds.get(step.name, ""))
        if step.activation in _GELU_MODES:
            y = apply("gelu", f"{at}.activation", x=y, mode=_GELU_MODES[step.activation])
        elif step.activation == "relu2":
            y = apply("mul", f"{at}.activation", x=(positive := apply("relu", f"{at}.relu", x=y)), y=positive)
        elif step.activation:
            y = apply(step.activation, f"{at}.activation", x=y)
        if step.gate:
            y = apply("mul", f"{at}.gated", x=y, y=self._graph.linear(step.name, x))
        return self._added(step.name, residual, y)

    def _added(self, name: str, residual: Value, y: Value) -> Value:
        # Only norms and other sums read the residual stream, so float32 costs no extra cast.
        return y if residual is None else self._apply("add", f"{name}.sum", x=residual, y=y, float32=True)

    def _normed(self, module: str | None, x: Value) -> Value:
        if module and module not in self._norms:
            self._norms[module] = self._norm(module, x)
        return self._norms[module] if module else x

    def _norm(self, module: str, x: Value) -> Value:
        apply, epsilon = self._apply, self._model.norm_epsilon
        gain = self._checkpoint.read(f"{module}.weight")
        if self._model.norm == "layer":
            bias = self._checkpoint.read(f"{module}.bias") if f"{module}.bias" in self._checkpoint else 0 * gain
            return apply("layer_norm", module, x=x, axes=[-1], gamma=gain, beta=bias, epsilon=epsilon, float32=True)
        squares = apply("mul", f"{module}.squares", x=x, y=x, float32=True)
        mean = apply("reduce_mean", f"{module}.mean", x=squares, axes=[-1], keep_dims=True, float32=True)
        inverse = apply("rsqrt", f"{module}.inverse", x=mean, epsilon=epsilon, float32=True)
        return apply(
            "mul", module, x=apply("mul", f"{module}.unit", x=x, y=inverse, float32=True), y=gain, float32=True
        )

    def attend(self, step: steps.Attend, x: Value) -> Value:
        apply, attention, tokens, at = self._apply, step.attention, self._tokens, _scope(step)
        feeds, size = f"{at}.scores", attention.head_size
        qkv = apply("reshape", f"{at}.heads", x=x, shape=[tokens, -1, size])
        query = self._take_heads(step, "query", qkv, 0, attention.heads)
        key = self._take_heads(step, "key", qkv, attention.heads, attention.kv_heads)
        value = self._take_heads(step, "value", qkv, attention.heads + attention.kv_heads, attention.kv_heads)
        keys, values = self._remember(step, "key", key), self._remember(step, "value", value)  # [kv heads, S, size]

        # The query heads that share a key head become rows of one matrix, so the cache is never repeated.
        query = apply("mul", f"{at}.query.scaled", x=query, y=step.attention.scale, feeds=feeds)
        query = apply("reshape", f"{at}.query.grouped", x=query, shape=[attention.kv_heads, -1, size])
        scores = apply("matmul", feeds, x=query, y=keys, transpose_y=True, feeds=feeds)
        weights = self._softmax(at, scores, self._visible[step.attention.window])
        mixed = apply("matmul", f"{at}.mixed", x=weights, y=values)
        mixed = apply("reshape", f"{at}.mixed.heads", x=mixed, shape=[attention.heads, tokens, size])
        mixed = apply("transpose", f"{at}.mixed.tokens", x=mixed, perm=[1, 0, 2])
        return apply("reshape", f"{at}.mixed.rows", x=mixed, shape=[tokens, -1])

    def _take_heads(self, step: steps.Attend, kind: str, qkv: Value, first: int, count: int) -> Value:
        """[count, T, head size], normed and rotated unless they are values."""
        name, size = f"{_scope(step)}.{kind}", [self._tokens, count, step.attention.head_size]
        x = self._apply("slice_by_size", f"{name}.heads", x=qkv, begin=[0, first, 0], size=size)
        x = self._normed({"query": step.q_norm, "key": step.k_norm}.get(kind), x)
        if kind != "value" and (rotary := step.attention.rotary):
            x = self._rotate(name, x, len(rotary.frequencies), feeds=f"{_scope(step)}.scores")
        return self._apply("transpose", name, x=x, perm=[1, 0, 2])

    def _rotate(self, name: str, x: Value, pairs: int, *, feeds: str) -> Value:
        def features(label: str, first: int, count: int) -> Value:
            size = [*x.shape[:2], count]
            return self._apply("slice_by_size", f"{name}.{label}", x=x, begin=[0, 0, first], size=size)

        def turn(label: str, kind: str, own: Value, partner: Value) -> Value:
            own = self._apply("mul", f"{name}.{label}_cos", x=own, y=self._cos, feeds=feeds)
            partner = self._apply("mul", f"{name}.{label}_sin", x=partner, y=self._sin, feeds=feeds)
            return self._apply(kind, f"{name}.{label}_turned", x=own, y=partner, feeds=feeds)

        low, high = features("low", 0, pairs), features("high", pairs, pairs)
        pieces = [turn("low", "sub", low, high), turn("high", "add", high, low)]
        if unturned := x.shape[-1] - 2 * pairs:
            pieces.append(features("unturned", 2 * pairs, unturned))
        return self._apply("concat", f"{name}.rotated", values=pieces, axis=-1)

    def _softmax(self, at: str, scores: Value, visible: Value) -> Value:
        """[kv heads, group * T, S] in and out."""
        apply, grouped = self._apply, list(scores.shape)
        scores = apply("reshape", f"{at}.scores.heads", x=scores, shape=[-1, self._tokens, self._length])
        # Scores can dwarf any constant that float16 holds, so hidden slots are put below their row's lowest score.
        lowest = apply("reduce_min", f"{at}.scores.lowest", x=scores, axes=[-1], keep_dims=True, float32=True)
        hidden = apply("add", f"{at}.scores.hidden", x=lowest, y=MASK, float32=True)
        scores = apply("select", f"{at}.scores.masked", cond=visible, a=scores, b=hidden)
        weights = apply("softmax", f"{at}.softmax", x=scores, axis=-1, float32=True)
        return apply("reshape", f"{at}.softmax.grouped", x=weights, shape=grouped)

    def _parts(self, step: steps.Attend, kind: str) -> list[str]:
        """State must be float16. Where that is too coarse, a second state holds what rounding lost."""
        name = f"{kind}_cache_{step.cache}"
        needs_digits = kind == "key" and self._ranges.too_coarse_for_softmax(f"{_scope(step)}.scores")
        return [name, f"{name}_rest"] if self._all_float32 or needs_digits else [name]

    def _remember(self, step: steps.Attend, kind: str, x: Value) -> Value:
        """Write this call's keys or values, and return those of all S positions."""
        apply, name = self._apply, f"{_scope(step)}.{kind}"
        (state, *rest), scale = self._parts(step, kind), self._ranges.storage_scale(name)
        if scale != 1:
            x = apply("mul", f"{name}.fitted", x=x, y=scale, float32=True)
        rounded = apply("cast", f"{name}.rounded", x=x, dtype="fp16")
        cache = self._write(state, rounded)
        if rest:
            lost = apply("sub", f"{name}.lost", x=x, y=rounded, float32=True)
            lost = self._write(rest[0], apply("cast", f"{name}.lost_rounded", x=lost, dtype="fp16"))
            cache = apply("add", f"{name}.rejoined", x=cache, y=lost, float32=True)
        return cache if scale == 1 else apply("mul", name + RESTORED, x=cache, y=1 / scale, float32=True)

    def _write(self, state: str, x: Value) -> Value:
        if self._tokens > 1:  # a single row is broadcast
            x = self._apply("gather", f"{state}.spread", x=x, indices=self._slot_rows, axis=1)
        return self._graph.update_cache(state, self._keep, x)


def _refuse_other_steps(stages: list[steps.Stage], rotary: Rotary | None) -> None:
    for step in itertools.chain(*stages):
        match step:
            case steps.Lookup(scale=scale) if scale != 1:
                lacking = "scaled Lookup"
            case steps.Norm(residual=str()):
                lacking = "Norm with a residual"
            case steps.Linear(times=str()):
                lacking = "Linear with a factor"
            case steps.Linear(activation="soft_cap"):
                lacking = "Linear with a soft cap"
            case steps.Attend(attention=attention) if attention.rotary not in (rotary, None):
                lacking = "Attend with its own rotation"
            case steps.Attend(attention=attention) if unusual := _unusual_fields(attention):
                lacking = f"Attend with its own {unusual[0]}"
            case _:
                continue
        raise StillshapeError(f"The Core ML form has no {lacking}, which {step.name} needs. Use the fused form.")


def _unusual_fields(attention: Attention) -> list[str]:
    known = ["heads", "kv_heads", "head_size", "scale", "window", "rotary"]
    known += ["qk_norm"] if attention.qk_norm == "each_head" else []
    return [name for name, value in vars(attention).items() if name not in known and value != getattr(Attention, name)]


def _scope(step: steps.Step) -> str:
    return step.name.rpartition(".")[0]
