"""The decoder, written once: an architecture as a list of coarse steps, which every form runs or writes.

A step's name is that of its weights, and of its result. Its `x` and `residual` name earlier results of its stage.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from stillshape.errors import StillshapeError
from stillshape.patches.description import Activation, Architecture, Rotary

INPUT = "input"  # the result of the stage before


@dataclass(frozen=True)
class Lookup:
    """residual + scale * table[token or position]"""

    name: str
    by: Literal["token", "position"]
    residual: str | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """residual + norm(x), for a norm that is more than the start of a Linear step."""

    name: str
    x: str
    residual: str | None = None


@dataclass(frozen=True)
class Linear:
    """With n = norm(x): residual + activation(n W + bias), or residual + activation(gate(n)) * (n W + bias)."""

    name: str
    x: str
    norm: str | None = None
    gate: str | None = None
    activation: Activation | None = None
    residual: str | None = None
    tied_to: str | None = None

    @property
    def matrix(self) -> str:
        return self.tied_to or self.name

    @property
    def group(self) -> tuple[str, ...]:
        """Its matrices, which all read one input."""
        return (self.gate, self.matrix) if self.gate else (self.matrix,)


@dataclass(frozen=True)
class Attend:
    """softmax(scale * q k^T) v. x holds all query heads, then keys, then values. q and k are normed, then rotated."""

    name: str
    x: str
    cache: int  # its own place for keys and values
    scale: float
    window: int  # positions that a token sees, its own included; 0 means all
    rotary: Rotary | None
    q_norm: str | None
    k_norm: str | None


Step = Lookup | Norm | Linear | Attend
Stage = list[Step]  # it takes one value, and gives its last step's
Value = TypeVar("Value")


def stages(model: Architecture) -> list[Stage]:
    """The embedding, each layer, and the head."""
    return [_embedding(model), *(_layer(model, index) for index in range(model.layers)), _head(model)]


def steps_of(model: Architecture, kind: type[Value]) -> Iterator[Value]:
    return (step for stage in stages(model) for step in stage if isinstance(step, kind))


def head_of(model: Architecture) -> Linear:
    *_, head = steps_of(model, Linear)
    return head


def run(stage: Stage, form: object, x: Any) -> Any:
    """A form has a method for each kind of step, named after it: `linear(step, x, residual)` and so on."""
    values = {INPUT: x}
    for index, step in enumerate(stage):
        kind = type(step).__name__
        if (method := getattr(form, kind.lower(), None)) is None:
            raise StillshapeError(f"This form has no {kind} step, which {step.name} needs. Use the fused form.")
        x = values[step.name] = method(step, **{role: values[name] for role, name in _operands(step).items()})
        needed = {name for later in stage[index + 1 :] for name in _operands(later).values()}
        values = {name: value for name, value in values.items() if name in needed}
    return x


def _operands(step: Step) -> dict[str, str]:
    return {role: name for role in ("x", "residual") if (name := getattr(step, role, None))}


def _embedding(model: Architecture) -> Stage:
    stage: Stage = [Lookup("embedding", "token", scale=model.embedding_scale)]
    if model.projected_embedding:
        stage.append(Linear("project_in", "embedding"))
    if model.learned_positions:
        stage.append(Lookup("positions", "position", residual=stage[-1].name))
    return stage


def _head(model: Architecture) -> Stage:
    norm, tied_to = "final_norm" if model.final_norm else None, "embedding" if model.tied_head else None
    if model.projected_embedding:
        return [Linear("project_out", INPUT, norm), Linear("head", "project_out", tied_to=tied_to)]
    return [Linear("head", INPUT, norm, tied_to=tied_to)]


def _layer(model: Architecture, index: int) -> Stage:
    at = f"layers.{index}"
    out, down, attention_norm, mlp_norm = f"{at}.out", f"{at}.down", f"{at}.attention_norm", f"{at}.mlp_norm"

    def attention(norm: str | None, residual: str | None) -> Stage:
        scale = model.attention_scales[index] if model.attention_scales else model.head_size**-0.5
        window = model.windows[index] if model.windows else 0
        rotary = model.window_rotary if window and model.window_rotary else model.rotary
        q_norm, k_norm = (f"{at}.{letter}_norm" if model.qk_norm else None for letter in "qk")
        return [
            Linear(f"{at}.qkv", INPUT, norm),
            Attend(f"{at}.attention", f"{at}.qkv", index, float(scale), window, rotary, q_norm, k_norm),
            Linear(out, f"{at}.attention", residual=residual),
        ]

    def mlp(x: str, norm: str | None, residual: str | None) -> Stage:
        gate = f"{at}.gate" if model.gated else None
        return [Linear(f"{at}.up", x, norm, gate, model.activation), Linear(down, f"{at}.up", residual=residual)]

    match model.block:
        case "sequential":
            return [*attention(attention_norm, INPUT), *mlp(out, mlp_norm, out)]
        case "parallel":
            return [*attention(attention_norm, INPUT), *mlp(INPUT, mlp_norm, out)]
        case "shared_norm":
            return [*attention(attention_norm, INPUT), *mlp(INPUT, attention_norm, out)]
        case "post_norm":
            attended = [*attention(None, INPUT), Norm(attention_norm, out)]
            return [*attended, *mlp(attention_norm, None, attention_norm), Norm(mlp_norm, down)]
        case "sandwich":
            summed = f"{at}.attention_output_norm"
            attended = [*attention(attention_norm, None), Norm(summed, out, INPUT)]
            return [*attended, *mlp(summed, mlp_norm, None), Norm(f"{at}.mlp_output_norm", down, summed)]
    raise ValueError(f"there is no block {model.block!r}")
