"""What a patch says about a model, in terms that every graph writer shares.

`Architecture` lists its departures from a plain decoder, and steps.py turns that into steps.

Tensors are named `MODULE.weight` and `MODULE.bias`, with `layers.N.` before a layer's modules. Any bias may be absent.
Matrices are [outputs, inputs].
With `tied_head` there is no `head.weight`: the head multiplies by `embedding.weight`.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "silu"]
Block = Literal["sequential", "parallel", "shared_norm", "post_norm", "sandwich"]

_SINCE_VERSION_2 = ("window_rotary", "embedding_scale")


@dataclass(frozen=True)
class Rotary:
    """With n frequencies, feature i of a head turns with feature i + n. Features from 2n on stay as they are."""

    frequencies: tuple[float, ...]  # radians a position, exact in float32
    scale: float = 1.0  # multiplies cosine and sine


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    vocabulary: int
    max_positions: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    activation: Activation
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    tied_head: bool
    block: Block = "sequential"
    gated: bool = False
    final_norm: bool = True
    qk_norm: bool = False  # a norm over each query and key head
    rotary: Rotary | None = None
    learned_positions: bool = False
    projected_embedding: int | None = None  # the embedding's width, where project_in and project_out exist
    attention_scales: tuple[float, ...] = ()  # one a layer; none means 1 / sqrt(head_size)
    windows: tuple[int, ...] = ()  # one a layer: positions that a token sees, its own included; 0 means all
    window_rotary: Rotary | None = None  # in place of `rotary`, in the layers that have a window
    embedding_scale: float = 1.0

    @property
    def format_version(self) -> int:
        """The lowest that can hold it, so that older releases open whatever they can run."""
        return 2 if self.block == "sandwich" or self.to_json().keys() & _SINCE_VERSION_2 else 1

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    def to_json(self) -> dict[str, Any]:
        unused = [name for name in _SINCE_VERSION_2 if getattr(self, name) == getattr(Architecture, name)]
        return {name: value for name, value in dataclasses.asdict(self).items() if name not in unused}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Architecture":
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in content.items()}
        for name in "rotary", "window_rotary":
            if rotary := content.get(name):
                fields[name] = Rotary(tuple(rotary["frequencies"]), rotary["scale"])
        return cls(**fields)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Part:
    """Rows taken from one checkpoint tensor."""

    name: str
    shape: tuple[int, ...]  # expected, after any transposition
    transposed: bool = False
    rows: Sequence[int] | None = None  # which rows, in which order; None means all
    fill: float | None = None  # set where the model has no such parameter: every value is this constant
    added: float = 0.0  # to every stored value


@dataclass
class Description:
    """An architecture, and for each of its tensors the parts to stack."""

    architecture: Architecture
    tensors: dict[str, list[Part]] = field(default_factory=dict)

    def table(self, module: str, source: str, rows: int, width: int, *, skip: int = 0) -> None:
        self.tensors[f"{module}.weight"] = [
            Part(f"{source}.weight", (rows + skip, width), rows=range(skip, rows + skip))
        ]

    def norm(self, module: str, source: str, *, width: int | None = None, learned: bool = True) -> None:
        shape = (width or self.architecture.hidden,)
        self.tensors[f"{module}.weight"] = [Part(f"{source}.weight", shape, fill=None if learned else 1.0)]
        if learned and self.architecture.norm == "layer":
            self.tensors[f"{module}.bias"] = [Part(f"{source}.bias", shape)]

    def linear(
        self, module: str, source: str, *, bias: bool, transposed: bool = False, rows: Sequence[int] | None = None
    ) -> None:
        """A matrix that is one checkpoint matrix, perhaps with its rows in another order."""
        self.stack(module, source, self.matrix_shape(module), bias=bias, transposed=transposed, rows=rows)

    def stack(
        self,
        module: str,
        source: str,
        shape: tuple[int, int],
        *,
        bias: bool,
        transposed: bool = False,
        rows: Sequence[int] | None = None,
    ) -> None:
        """Append rows of a checkpoint matrix of this shape to the module's matrix."""
        self.tensors.setdefault(f"{module}.weight", []).append(Part(f"{source}.weight", shape, transposed, rows))
        if bias:
            self.tensors.setdefault(f"{module}.bias", []).append(Part(f"{source}.bias", shape[:1], rows=rows))

    def separate_qkv(self, layer: str, source: str, *, bias: bool) -> None:
        """Attention whose checkpoint has q_proj, k_proj and v_proj."""
        for letter, width in zip("qkv", self.architecture.qkv_widths, strict=True):
            self.stack(f"{layer}.qkv", f"{source}.{letter}_proj", (width, self.architecture.hidden), bias=bias)

    def embedding_and_head(self, embedding: str, head: str, *, head_bias: bool = False) -> None:
        """The head is listed even when tied: whether it really is depends on the checkpoint."""
        self.table("embedding", embedding, *self.matrix_shape("head"))
        self.linear("head", head, bias=head_bias)

    def matrix_shape(self, module: str) -> tuple[int, int]:
        model = self.architecture
        embedding = model.projected_embedding or model.hidden
        return {
            "qkv": (sum(model.qkv_widths), model.hidden),
            "out": (model.hidden, model.qkv_widths[0]),
            "gate": (model.intermediate, model.hidden),
            "up": (model.intermediate, model.hidden),
            "down": (model.hidden, model.intermediate),
            "project_in": (model.hidden, embedding),
            "project_out": (embedding, model.hidden),
            "head": (model.vocabulary, embedding),
        }[module.rpartition(".")[2]]
