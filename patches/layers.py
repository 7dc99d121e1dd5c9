"""The parts of a layer: a mixer, which looks at earlier tokens, and a feed, which works on each token alone.

A layer may have only one of the two.
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal[
    "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "silu", "sigmoid", "soft_cap", "clamped_swiglu"
]


@dataclass(frozen=True)
class Rotary:
    """With n frequencies, feature i of a head turns with feature i + n. Features from 2n on stay as they are."""

    frequencies: tuple[float, ...]  # radians a position, exact in float32
    scale: float = 1.0  # multiplies cosine and sine


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # positions that a token sees, its own included; 0 means all
    both_ways: bool = False  # a token sees later ones too, and a window lies on each side of it
    reach: int = 0  # set where each head has a bias for each distance below this, either way
    rotary: Rotary | None = None
    qk_norm: Literal["each_head", "all_heads"] | None = None
    v_norm: bool = False
    soft_cap: float = 0.0  # scores become soft_cap * tanh(score / soft_cap)
    growth: float = 0.0  # the scale is multiplied by 1 + growth * ln(1 + position // growth_period)
    growth_period: int = 1
    sinks: bool = False  # each head has one more score, whose value is zero
    gated: bool = False  # the result is multiplied by the sigmoid of a projection of the layer's input
    head_gates: bool = False  # the same, with one number for each head
    keys_of: int | None = None  # the earlier layer whose keys and values it reads, if it has none of its own

    @property
    def widths(self) -> tuple[int, ...]:
        """Of its queries, and of its own keys and values."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return (queries, keys, keys) if self.keys_of is None else (queries,)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Every head's keys and values are projections of one normed latent, and all keys share their rotated features.

    Only those and the latent are cached. So a query is projected into the latent's space, and its result back out.
    """

    heads: int
    latent: int
    query_latent: int  # the width of a normed bottleneck before the queries, or 0
    key_size: int  # without the rotated features
    value_size: int
    scale: float
    rotary: Rotary
    epsilon: float  # of the two latents' norms

    @property
    def turning(self) -> int:
        return 2 * len(self.rotary.frequencies)


@dataclass(frozen=True)
class Convolution:
    """c * convolution(b * x), where b, c and x are projections of the layer's input."""

    taps: int


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A convolution over queries, keys and values, then a scan, a gate and a norm. kernels/kernels.h has the maths."""

    rule: Literal["delta", "mamba2"]
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    activation: Activation  # of the convolution
    norm_width: int  # values that are normed together
    epsilon: float

    @property
    def widths(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.heads * self.value_size


@dataclass(frozen=True)
class Mlp:
    width: int


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """MLPs, of which a router chooses a few for each token."""

    experts: int
    chosen: int
    width: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalized: bool = True  # the chosen experts' shares add up to 1
    scale: float = 1.0  # multiplies the shares
    share_epsilon: float = 1e-6  # added to a sum of sigmoids before it divides them
    groups: int = 1
    chosen_groups: int = 1  # only the groups whose best two experts have the most merit are chosen from
    latent: int = 0  # the width that the experts work in, if it is not the model's
    swiglu_limit: float | None = None  # set where the activation is "clamped_swiglu"
    shared_width: int = 0  # of an MLP that every token goes through as well
    # How that MLP joins the experts: as it is, times a gate of its own, or with a norm on each side of both.
    sharing: Literal["added", "gated", "normed"] = "added"


Mixer = Attention | LatentAttention | Convolution | Recurrence
Feed = Mlp | Mixture


@dataclass(frozen=True)
class Layer:
    mixer: Mixer | None
    feed: Feed | None
    own_input: int = 0  # the width of an embedding for this layer alone, which a third branch takes in
    scaled: bool = False  # its result is multiplied by a learned number


def plain_layers(
    count: int, *, heads: int, head_size: int, width: int, kv_heads: int | None = None, rotary: Rotary | None = None
) -> tuple[Layer, ...]:
    """Attention and an MLP in each, for a patch to start from."""
    attention = Attention(
        heads=heads, kv_heads=kv_heads or heads, head_size=head_size, scale=head_size**-0.5, rotary=rotary
    )
    return (Layer(attention, Mlp(width)),) * count
