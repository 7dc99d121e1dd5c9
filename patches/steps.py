"""The coarse steps that every form runs or writes. wiring.py makes them from an architecture.

A step's name is that of its weights, and of its result. Its operands, such as `x` and `residual`, name earlier results
of its stage. A step that keeps something between tokens does so in the cache, at the place of its own name.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from stillshape.errors import StillshapeError
from stillshape.patches.layers import Activation, Attention, LatentAttention, Mixture, Recurrence

INPUT = "input"  # the result of the stage before
EMBEDDED = "embedded"  # the result of the first stage
PREDICTOR = "predictor"  # begins the names of a prediction head's steps
EXPERT_ROLES = ("gate", "up", "down")
_OPERANDS = ("x", "residual", "times", "scores", "gates", "rates", "turning", "latents", "more")


@dataclass(frozen=True)
class Lookup:
    """residual + scale * table[token, position or token type]"""

    name: str
    by: Literal["token", "position", "type"]
    residual: str | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """scale * (residual + norm(x)), for a norm that is more than the start of a Linear step."""

    name: str
    x: str
    residual: str | None = None
    scale: str | None = None  # a module whose weight is one number
    epsilon: float | None = None  # None means the model's


@dataclass(frozen=True)
class Join:
    """Each row of x, followed by that of `more`."""

    name: str
    x: str
    more: str


@dataclass(frozen=True)
class Linear:
    """residual + times * v, where v is activation(n W + bias) or activation(gate(n)) * (n W + bias), n = norm(x)."""

    name: str
    x: str
    norm: str | None = None
    gate: str | None = None
    activation: Activation | None = None
    residual: str | None = None
    tied_to: str | None = None
    times: str | None = None  # as wide as the result, or one wide
    limit: float = 0.0  # of the activations that have one: see kernels/kernels.h
    exact: bool = False  # small and sensitive, as a router is, so it stays float32
    epsilon: float | None = None  # of its norm. None means the model's
    heads: int = 1  # x is so many equal parts, and each goes through its own rows of the matrix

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
    cache: int  # the layer whose keys and values it reads
    attention: Attention
    q_norm: str | None
    k_norm: str | None
    v_norm: str | None
    gates: str | None = None  # a factor for each head's result


@dataclass(frozen=True)
class AttendLatent:
    """softmax(scale * q k^T) v, where all heads have v = norm(latent), and k is the rotated features and then v.

    x holds each query's latent features, and `turning` its rotated ones. `latents` has the key's, then the latent.
    """

    name: str
    x: str
    turning: str
    latents: str
    norm: str
    attention: LatentAttention


@dataclass(frozen=True)
class Experts:
    """residual + the sum, over the experts that `scores` choose for a token, of share * expert(x)."""

    name: str
    x: str
    scores: str
    mixture: Mixture
    norm: str | None
    activation: Activation
    residual: str | None
    gated: bool = True

    def expert(self, index: int) -> tuple[Linear, Linear]:
        at, limit = f"{self.name}.{index}", self.mixture.swiglu_limit or 0.0
        up = Linear(f"{at}.up", self.x, self.norm, f"{at}.gate" if self.gated else None, self.activation, limit=limit)
        return up, Linear(f"{at}.down", up.name)


@dataclass(frozen=True)
class ShortConv:
    """activation(bias + the sum over ages of weight[age] * x so many positions back), for each channel alone."""

    name: str
    x: str
    taps: int
    width: int
    activation: Activation | None = None


@dataclass(frozen=True)
class Scan:
    """x holds all query heads, then keys, then values. `rates` say how fast each head forgets and learns."""

    name: str
    x: str
    gates: str
    rates: str
    recurrence: Recurrence


Step = Lookup | Norm | Join | Linear | Attend | AttendLatent | Experts | ShortConv | Scan
Stage = list[Step]  # it gives its last step's result

_METHODS = {
    **{Lookup: "lookup", Norm: "norm", Linear: "linear", Attend: "attend", AttendLatent: "attend_latent"},
    **{Join: "join", Experts: "experts", ShortConv: "short_conv", Scan: "scan"},
}


def require_methods(stages: Iterable[Stage], form: object, form_name: str) -> None:
    for step in (step for stage in stages for step in stage):
        if not hasattr(form, _METHODS[type(step)]):
            raise StillshapeError(
                f"The {form_name} form has no {type(step).__name__} step, which {step.name} needs. Use the fused form."
            )


def run(stage: Stage, form: object, x: Any, embedded: Any = None) -> Any:
    """A form has a method for each kind of step, named after it: `linear(step, x, residual)` and so on."""
    values = {INPUT: x, EMBEDDED: embedded}
    for index, step in enumerate(stage):
        method = getattr(form, _METHODS[type(step)])
        x = values[step.name] = method(step, **{role: values[name] for role, name in operands(step).items()})
        needed = {name for later in stage[index + 1 :] for name in operands(later).values()}
        values = {name: value for name, value in values.items() if name in needed}
    return x


def operands(step: Step) -> dict[str, str]:
    return {role: name for role in _OPERANDS if (name := getattr(step, role, None))}


def products(stage: Stage) -> list[Linear]:
    """Its Linear steps and its experts', in order of use."""
    found: list[Linear] = []
    for step in stage:
        if isinstance(step, Linear):
            found.append(step)
        elif isinstance(step, Experts):
            found += [product for index in range(step.mixture.experts) for product in step.expert(index)]
    return found


def stack_name(name: str) -> str:
    """An expert's module or tensor without the expert's number. Any other name stays as it is."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name)
