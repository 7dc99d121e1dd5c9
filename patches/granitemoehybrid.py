"""Granite 4: each layer has attention or Mamba-2, and an MLP that experts may join."""

import math

from stillshape.patches import granite, granitemoe, llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Layer, Mixture, Mlp, Recurrence
from stillshape.patches.windows import FULL, read_layer_types

_DEFAULTS = {
    **{"num_local_experts": 8, "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1},
    **{"mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2},
}
_ATTENTION, _MAMBA = (FULL, "attention"), ("linear_attention", "mamba")  # as transformers 5 and 4 name them


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).with_aliases(layer_types="layers_block_type")
    plain = granite.read_architecture(config)
    if config.get("position_embedding_type") != "rope":
        plain = plain.with_attention(rotary=None)
    kinds = read_layer_types(config, _ATTENTION + _MAMBA, ["mamba"] * len(plain.layers))
    width = config.count("shared_intermediate_size")
    feed = granitemoe.read_mixture(config, width) if config.count("num_local_experts", minimum=0) else Mlp(width)
    architecture = plain.with_layers(
        lambda index: Layer(_read_mamba(config) if kinds[index] in _MAMBA else plain.attention(index), feed)
    )
    model, bias = llama.name_norms_and_head(architecture), config.flag("attention_bias", False)
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        if isinstance(mixer := architecture.layers[index].mixer, Recurrence):
            _name_mamba(config, model, layer, f"{source}.mamba", mixer)
        else:
            llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
        for role, rows in ("gate", range(width)), ("up", range(width, 2 * width)):
            model.stack(f"{layer}.{role}", f"{source}.shared_mlp.input_linear", (2 * width, plain.hidden), rows=rows)
        model.linear(f"{layer}.down", f"{source}.shared_mlp.output_linear", bias=False)
        if isinstance(feed, Mixture):
            granitemoe.name_mixture(model, layer, source, feed)
    return granite.scale_logits(config, model)


def _read_mamba(config: Config) -> Recurrence:
    width = config.count("mamba_expand") * config.count("hidden_size")
    heads, groups = config.count("mamba_n_heads"), config.count("mamba_n_groups")
    if width % heads or config.get("mamba_d_head", "auto") not in ("auto", width // heads):
        config.refuse("mamba_n_heads", f"with mamba_d_head it must make up a width of {width}")
    if heads % groups:
        config.refuse("mamba_n_groups", f"it must divide the {heads} heads")
    if config.get("time_step_limit") not in (None, [0, math.inf], (0, math.inf), [0, {"__float__": "Infinity"}]):
        config.refuse("time_step_limit", "transformers applies it to a prompt, and not to new tokens")
    return Recurrence(
        rule="mamba2",
        heads=heads,
        key_heads=groups,
        key_size=config.count("mamba_d_state"),
        value_size=width // heads,
        taps=config.taps("mamba_d_conv"),
        activation=config.activation("hidden_act", "silu"),
        norm_width=width // groups,
        epsilon=config.number("rms_norm_eps", 1e-6),
    )


def _name_mamba(config: Config, model: Description, layer: str, source: str, mixer: Recurrence) -> None:
    """in_proj gives the gate, then x, B and C, which are our values, keys and queries, and then the rates."""
    keys, _, values = mixer.widths
    hidden, channels, bias = model.architecture.hidden, sum(mixer.widths), config.flag("mamba_proj_bias", False)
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
    if config.flag("mamba_conv_bias", True):
        model.tensors[f"{layer}.conv.bias"] = [Part(f"{source}.conv1d.bias", (channels,), rows=order)]
    for name, stored in ("step_bias", "dt_bias"), ("log_rate", "A_log"), ("skip", "D"):
        model.vector(f"{layer}.scan.{name}", f"{source}.{stored}", mixer.heads)
    model.vector(f"{layer}.scan.gains", f"{source}.norm.weight", values)
    model.stack(f"{layer}.out", f"{source}.out_proj", (hidden, values), bias=bias)
