"""Granite 4: each layer has attention or Mamba-2, and an MLP that experts may join."""

from stillshape.patches import granite, granitemoe, llama, mamba2
from stillshape.patches.config import Config
from stillshape.patches.description import Description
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
            biases = {"bias": config.flag("mamba_proj_bias", False), "conv_bias": config.flag("mamba_conv_bias", True)}
            mamba2.name_weights(model, layer, f"{source}.mamba", mixer, **biases)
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
    mamba2.require_free_steps(config, "time_step_limit")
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
