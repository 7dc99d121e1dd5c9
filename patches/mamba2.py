"""Mamba-2's layer, as Granite 4 and Nemotron-H both store it."""

import math

from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Recurrence


def require_free_steps(config: Config, name: str) -> None:
    if config.get(name) not in (None, [0, math.inf], (0, math.inf), [0, {"__float__": "Infinity"}]):
        config.refuse(name, "transformers applies it to a prompt, and not to new tokens")


def name_weights(
    model: Description, layer: str, source: str, mixer: Recurrence, *, bias: bool, conv_bias: bool
) -> None:
    """in_proj gives the gate, then x, B and C, which are our values, keys and queries, and then the rates."""
    keys, _, values = mixer.widths
    hidden, channels = model.architecture.hidden, sum(mixer.widths)
    order = [*range(values + keys, channels), *range(values, values + keys), *range(values)]
    total = values + channels + mixer.heads
    parts = {
        "qkv": [values + row for row in order],
        "output_gate": range(values),
        "rates": range(values + channels, total),
    }
    for role, rows in parts.items():
        model.stack(f"{layer}.{role}", f"{source}.in_proj", (total, hidden), bias=bias, rows=rows)
    model.convolution(f"{layer}.conv", f"{source}.conv1d", channels, mixer.taps, order)
    if conv_bias:
        model.tensors[f"{layer}.conv.bias"] = [Part(f"{source}.conv1d.bias", (channels,), rows=order)]
    for name, stored in ("step_bias", "dt_bias"), ("log_rate", "A_log"), ("skip", "D"):
        model.vector(f"{layer}.scan.{name}", f"{source}.{stored}", mixer.heads)
    model.vector(f"{layer}.scan.gains", f"{source}.norm.weight", values)
    model.stack(f"{layer}.out", f"{source}.out_proj", (hidden, values), bias=bias)
