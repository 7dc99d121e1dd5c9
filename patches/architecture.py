"""A model as data: its layers, and what stands around them. wiring.py turns it into steps."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from stillshape.patches.layers import Activation, Attention, Feed, Layer, Mixer, Rotary

Block = Literal["sequential", "parallel", "shared_norm", "post_norm", "sandwich", "output_norm"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    vocabulary: int
    max_positions: int
    hidden: int
    layers: tuple[Layer, ...]
    activation: Activation
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    tied_head: bool
    output: Literal["logits", "hidden"] = "logits"  # a model with no head gives hidden states, of whole texts
    block: Block = "sequential"
    gated: bool = False
    final_norm: bool = True
    learned_positions: bool = False
    padding_id: int | None = None  # a token that positions pass over. Its own row is the last of their table
    token_types: int = 0  # rows of a table that tells the two texts of a pair apart
    embedding_norm: bool = False  # in a sequential block it stands for the first layer's first norm too
    projected_embedding: int | None = None  # the embedding's width, where project_in and project_out exist
    embedding_scale: float = 1.0
    output_norm_epsilon: float | None = None  # of the norms after a branch, where they have their own
    # LongRoPE: a sequence longer than max_positions has these frequencies at every position, up to this limit.
    long_frequencies: tuple[float, ...] = ()
    long_positions: int = 0
    predictor: Layer | None = None  # that of its prediction head
    assists: int = 0  # of an assistant, which cannot run alone: the width of the model that it drafts for
    logit_cap: float = 0.0  # logits become logit_cap * tanh(logit / logit_cap)

    @property
    def intermediate(self) -> int:
        """The width of its widest MLP or expert."""
        return max((layer.feed.width for layer in self.layers if layer.feed), default=0)

    def longest(self, form: str) -> int:
        """The most positions that may be asked for. Only the fused form chooses its frequencies at load."""
        return max(self.max_positions, self.long_positions if form == "fused" else 0)

    def attention(self, index: int, **changes: Any) -> Attention:
        """That of a layer which has one."""
        mixer = self.layers[index].mixer
        assert isinstance(mixer, Attention)
        return dataclasses.replace(mixer, **changes)

    def with_layers(self, layer_at: Callable[[int], Layer]) -> "Architecture":
        return dataclasses.replace(self, layers=tuple(map(layer_at, range(len(self.layers)))))

    def with_mixers(self, mixer_at: Callable[[int], Mixer]) -> "Architecture":
        return self.with_layers(lambda index: dataclasses.replace(self.layers[index], mixer=mixer_at(index)))

    def with_feeds(self, feed_at: Callable[[int], Feed]) -> "Architecture":
        return self.with_layers(lambda index: dataclasses.replace(self.layers[index], feed=feed_at(index)))

    def with_attention(self, **changes: Any) -> "Architecture":
        """The same changes in every layer."""
        return self.with_mixers(lambda index: self.attention(index, **changes))

    def with_windows(self, windows: Sequence[int]) -> "Architecture":
        return self.with_mixers(lambda index: self.attention(index, window=windows[index]))

    def with_window_rotary(self, rotary: Rotary | None) -> "Architecture":
        """Another rotation in the layers that have a window."""
        return self.with_mixers(
            lambda index: dataclasses.replace(own, rotary=rotary) if (own := self.attention(index)).window else own
        )
