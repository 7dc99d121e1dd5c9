"""Typed reading of a checkpoint's config.json, so that a bad value is refused by name."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from stillshape.errors import StillshapeError
from stillshape.patches.layers import Activation

LAYER_FIELDS = ("num_hidden_layers", "n_layer")
MOST_LAYERS = 1024
_MOST_TAPS = 16  # as in kernels/kernels.h
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
    "silu": "silu",
    "swish": "silu",
}


class Config:
    """Defaults are transformers' own, since it leaves some fields out of the files that it saves."""

    def __init__(self, values: Mapping[str, Any], file: str = "config.json") -> None:
        self.values, self._file = values, file

    def get(self, name: str, default: Any = None) -> Any:
        value = self.values.get(name)
        return default if value is None else value

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fill in absent fields. An explicit null stays, as it does in transformers."""
        return Config({**defaults, **self.values})

    def replace(self, **changes: Any) -> "Config":
        return Config({**self.values, **changes})

    def with_aliases(self, **aliases: str) -> "Config":
        """`n_embd="hidden_size"`: hidden_size, where given, overrides n_embd."""
        found = {name: self.values[alias] for name, alias in aliases.items() if alias in self.values}
        return Config({**self.values, **found})

    def refuse(self, name: str, reason: str) -> NoReturn:
        shown = repr(self.values.get(name))
        raise StillshapeError(f"{self._file} has {name} = {shown[:200]}, which is not supported: {reason}.")

    def count(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or not minimum <= value < 2**31:
            self.refuse(name, f"it must be an integer of at least {minimum}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            self.refuse(name, "it must be a number, not negative")
        return float(value)

    def positive(self, name: str, default: float | None = None) -> float:
        if not 1e-9 < (value := self.number(name, default)) < 1e9:
            self.refuse(name, "it must be between 1e-9 and 1e9")
        return value

    def soft_cap(self, name: str) -> float:
        """0 where there is none."""
        return 0.0 if self.get(name) is None else self.positive(name)

    def layers(self, name: str) -> int:
        if (layers := self.count(name)) > MOST_LAYERS:
            self.refuse(name, f"the limit is {MOST_LAYERS}")
        return layers

    def taps(self, name: str) -> int:
        if (taps := self.count(name)) > _MOST_TAPS:
            self.refuse(name, f"a convolution may span up to {_MOST_TAPS} positions")
        return taps

    def flag(self, name: str, default: bool) -> bool:
        value = self.values.get(name, default)
        if value not in (True, False, None):
            self.refuse(name, "it must be true or false")
        return bool(value)

    def activation(self, name: str, default: str) -> Activation:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in _ACTIVATIONS:
            self.refuse(name, f"the activations are {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[value]

    def head_size(self, hidden: int, heads: int) -> int:
        """For models that cannot have a head size of their own."""
        if hidden % heads:
            raise StillshapeError(f"config.json has {heads} attention heads, which do not divide the width {hidden}.")
        return hidden // heads

    def kv_heads(self, heads: int) -> int:
        kv_heads = self.count("num_key_value_heads", heads)
        if heads % kv_heads:
            self.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
        return kv_heads
