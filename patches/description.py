"""What a patch says about a checkpoint: its architecture, and where each of that one's tensors is stored.

Tensors are named `MODULE.weight` and `MODULE.bias`, with `layers.N.` before a layer's modules. Any bias may be absent.
Matrices are [outputs, inputs].
With `tied_head` there is no `head.weight`: the head multiplies by `embedding.weight`.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stillshape.patches.architecture import Architecture
from stillshape.patches.layers import Attention, Mlp
from stillshape.patches.pooled import Classifier


@dataclass(frozen=True)
class Part:
    """Rows taken from one checkpoint tensor."""

    name: str
    shape: tuple[int, ...]  # expected, after `key` and any transposition
    transposed: bool = False
    rows: Sequence[int] | None = None  # which rows, in which order; None means all
    fill: float | None = None  # set where the model has no such parameter: every value is this constant
    added: float = 0.0  # to every stored value
    times: float = 1.0  # and then this multiplies it
    whole_shape: tuple[int, ...] | None = None  # set where only tensor[key] is meant, as of a stack of experts
    key: tuple[int | slice, ...] = ()
    otherwise: "Part | None" = None  # where other versions of transformers keep it, or in which other shape

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Of the whole tensor, as a checkpoint holds it."""
        return self.whole_shape or (self.shape[::-1] if self.transposed else self.shape)


@dataclass
class Description:
    """An architecture, and for each of its tensors the parts to stack."""

    architecture: Architecture
    tensors: dict[str, list[Part]] = field(default_factory=dict)
    classifier: Classifier | None = None  # where a checkpoint that is a reranker keeps its head

    def table(self, module: str, source: str, rows: int, width: int, *, skip: int = 0) -> None:
        self.tensors[f"{module}.weight"] = [
            Part(f"{source}.weight", (rows + skip, width), rows=range(skip, rows + skip))
        ]

    def norm(self, module: str, source: str, *, width: int | None = None, learned: bool = True) -> None:
        shape = (width or self.architecture.hidden,)
        self.tensors[f"{module}.weight"] = [Part(f"{source}.weight", shape, fill=None if learned else 1.0)]
        if learned and self.architecture.norm == "layer":
            self.tensors[f"{module}.bias"] = [Part(f"{source}.bias", shape)]

    def vector(self, name: str, source: str, length: int) -> None:
        self.tensors[name] = [Part(source, (length,))]

    def alter(self, name: str, **changes: Any) -> None:
        """Change fields of all a tensor's parts."""
        self.tensors[name] = [dataclasses.replace(part, **changes) for part in self.tensors[name]]

    def add_one_to_norms(self) -> None:
        """For checkpoints that store each norm's weight less 1."""
        for name in self.tensors:
            if name.endswith("norm.weight"):
                self.alter(name, added=1.0)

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
        bias: bool = False,
        transposed: bool = False,
        rows: Sequence[int] | None = None,
    ) -> None:
        """Append rows of a checkpoint matrix of this shape to the module's matrix."""
        self.tensors.setdefault(f"{module}.weight", []).append(Part(f"{source}.weight", shape, transposed, rows))
        if bias:
            self.tensors.setdefault(f"{module}.bias", []).append(Part(f"{source}.bias", shape[:1], rows=rows))

    def separate_qkv(self, layer: str, source: str, *, bias: bool) -> None:
        """Attention whose checkpoint has q_proj, k_proj and v_proj."""
        for letter, width in zip("qkv", self.attention_of(layer).widths, strict=False):
            self.stack(f"{layer}.qkv", f"{source}.{letter}_proj", (width, self.architecture.hidden), bias=bias)

    def convolution(
        self, module: str, source: str, channels: int, taps: int, order: Sequence[int] | None = None
    ) -> None:
        """A Conv1d of [channels, 1, taps] as a vector of [age, channel], with the channels in this order."""
        self.tensors[f"{module}.weight"] = [
            Part(
                f"{source}.weight", (channels,), rows=order, whole_shape=(channels, 1, taps), key=(slice(None), 0, tap)
            )
            for tap in reversed(range(taps))
        ]

    def embedding_and_head(self, embedding: str, head: str, *, head_bias: bool = False) -> None:
        """The head is listed even when tied: whether it really is depends on the checkpoint."""
        self.table("embedding", embedding, *self.matrix_shape("head"))
        self.linear("head", head, bias=head_bias)

    def attention_of(self, layer: str) -> Attention:
        return self.architecture.attention(int(layer.split(".")[1]))

    def matrix_shape(self, module: str) -> tuple[int, int]:
        """Of the head, or of a matrix of attention or of an MLP."""
        model, role = self.architecture, module.rpartition(".")[2]
        hidden, embedding = model.hidden, model.projected_embedding or model.hidden
        if role in ("qkv", "out"):
            widths = self.attention_of(module).widths
            return (sum(widths), hidden) if role == "qkv" else (hidden, widths[0])
        if role in ("gate", "up", "down"):
            feed = model.layers[int(module.split(".")[1])].feed
            assert feed
            width = feed.width if isinstance(feed, Mlp) else feed.shared_width
            return (hidden, width) if role == "down" else (width, hidden)
        return {
            "project_in": (hidden, embedding),
            "project_out": (embedding, hidden),
            "head": (model.vocabulary, embedding),
        }[role]
