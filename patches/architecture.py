"""A model's departures from a plain decoder. steps.py turns them into steps, and a manifest records them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from stillshape.patches.layers import Activation, Attention, Convolution, Layer, Mixture, Mlp, Recurrence, Rotary

Block = Literal["sequential", "parallel", "shared_norm", "post_norm", "sandwich", "output_norm"]

# A manifest leaves these out at their defaults. A model's identity hashes that record, so a new field belongs here.
_OPTIONAL_FIELDS = ("window_rotary", "embedding_scale", "logit_cap", "own_layers")
_LAYER_PARTS = {kind.__name__: kind for kind in (Attention, Convolution, Recurrence, Mlp, Mixture)}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    vocabulary: int
    max_positions: int
    layers: int
    hidden: int
    activation: Activation
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    tied_head: bool
    block: Block = "sequential"
    gated: bool = False
    final_norm: bool = True
    learned_positions: bool = False
    projected_embedding: int | None = None  # the embedding's width, where project_in and project_out exist
    embedding_scale: float = 1.0
    logit_cap: float = 0.0  # logits become logit_cap * tanh(logit / logit_cap)

    # Plain layers, of attention and an MLP. Read these through `layer`.
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    qk_norm: bool = False  # a norm over each query and key head
    rotary: Rotary | None = None
    attention_scales: tuple[float, ...] = ()  # one a layer; none means 1 / sqrt(head_size)
    windows: tuple[int, ...] = ()  # one a layer
    window_rotary: Rotary | None = None  # in place of `rotary`, in the layers that have a window
    own_layers: tuple[Layer, ...] = ()  # all of them, where the fields above cannot say what they are

    def layer(self, index: int) -> Layer:
        return self.own_layers[index] if self.own_layers else Layer(self.attention(index), Mlp(self.intermediate))

    def attention(self, index: int, **changes: Any) -> Attention:
        """That of a plain layer, for a patch to start from."""
        window = self.windows[index] if self.windows else 0
        plain = Attention(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            scale=float(self.attention_scales[index] if self.attention_scales else self.head_size**-0.5),
            window=window,
            rotary=self.window_rotary if window and self.window_rotary else self.rotary,
            qk_norm="each_head" if self.qk_norm else None,
        )
        return dataclasses.replace(plain, **changes)

    def with_layers(self, layer_at: Callable[[int], Layer]) -> "Architecture":
        layers = tuple(map(layer_at, range(self.layers)))
        unchanged = all(layer == self.layer(index) for index, layer in enumerate(layers))
        return self if unchanged else dataclasses.replace(self, own_layers=layers)

    def with_attention(self, changes_at: Callable[[int], dict[str, Any]]) -> "Architecture":
        return self.with_layers(lambda index: Layer(self.attention(index, **changes_at(index)), self.layer(index).feed))

    def with_feeds(self, feed_at: Callable[[int], Mlp | Mixture]) -> "Architecture":
        return self.with_layers(lambda index: dataclasses.replace(self.layer(index), feed=feed_at(index)))

    def to_json(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        for layer, entry in zip(self.own_layers, content["own_layers"], strict=True):
            entry["mixer"]["kind"], entry["feed"]["kind"] = type(layer.mixer).__name__, type(layer.feed).__name__
        unused = [name for name in _OPTIONAL_FIELDS if getattr(self, name) == getattr(Architecture, name)]
        return {name: value for name, value in content.items() if name not in unused}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Architecture":
        def part(entry: dict[str, Any]) -> Any:
            fields = _fields_from_json(entry)
            return _LAYER_PARTS[fields.pop("kind")](**fields)

        layers = [
            Layer(**entry | {"mixer": part(entry["mixer"]), "feed": part(entry["feed"])})
            for entry in content.get("own_layers", ())
        ]
        return cls(**_fields_from_json(content | {"own_layers": layers}))


def _fields_from_json(content: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in content.items()}
    for name in "rotary", "window_rotary":
        if rotary := content.get(name):
            fields[name] = Rotary(tuple(rotary["frequencies"]), rotary["scale"])
    return fields
