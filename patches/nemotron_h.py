"""Nemotron-H and Nemotron 3: each layer is only one of Mamba-2, attention with no rotation, an MLP, or experts.

Neither the MLPs nor the experts have a gate.
"""

import dataclasses

from stillshape.patches import experts, llama, mamba2
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import MOST_LAYERS, Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Layer, Mixture, Mlp, Recurrence

_DEFAULTS = {
    **{"max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 21504},
    **{"ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "layer_norm_epsilon": 1e-5},
    **{"moe_shared_expert_intermediate_size": 7688},
}
_ALIASES = {
    **{"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "use_conv_bias": "mamba_conv_bias"},
    **{"layers_block_type": "layer_types", "n_routed_experts": "num_local_experts"},
}
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).with_aliases(**_ALIASES)
    model, bias = Description(architecture := _read_architecture(config)), config.flag("mlp_bias", False)
    model.embedding_and_head("model.embeddings", "lm_head")
    model.norm("final_norm", "model.norm_f")
    for own, (layer, source) in zip(architecture.layers, llama.layer_names(model), strict=True):
        model.norm(f"{layer}.{'attention_norm' if own.mixer else 'mlp_norm'}", f"{source}.norm")
        source = f"{source}.mixer"
        if isinstance(own.mixer, Recurrence):
            biases = {"bias": config.flag("use_bias", False), "conv_bias": config.flag("use_conv_bias", True)}
            mamba2.name_weights(model, layer, source, own.mixer, **biases)
        elif own.mixer:
            model.separate_qkv(layer, source, bias=False)
            model.linear(f"{layer}.out", f"{source}.o_proj", bias=False)
        elif isinstance(own.feed, Mixture):
            _name_mixture(model, layer, source, own.feed, bias)
            source = f"{source}.shared_experts"
        for role in ("up", "down") if own.feed else ():
            model.linear(f"{layer}.{role}", f"{source}.{role}_proj", bias=bias)
    return model


def _read_architecture(config: Config) -> Architecture:
    for name, reason in (
        ("sliding_window", "transformers' cache follows it, and its mask does not"),
        ("block_configs", "all layers of a kind must be alike"),
    ):
        if config.get(name) is not None:
            config.refuse(name, reason)
    if config.flag("tie_word_embeddings", False):
        config.refuse("tie_word_embeddings", "transformers never ties this model's head")
    pattern, epsilon = _read_pattern(config), config.number("layer_norm_epsilon")
    usual = {"num_hidden_layers": len(pattern), "rms_norm_eps": epsilon, "hidden_act": None}
    unrotated = dict.fromkeys(("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"))
    plain = llama.read_architecture(config.replace(**usual, **unrotated))

    def layer_at(index: int) -> Layer:
        if pattern[index] in "M*":
            return Layer(_read_mamba(config) if pattern[index] == "M" else plain.attention(index, rotary=None), None)
        return Layer(None, _read_mixture(config) if pattern[index] == "E" else Mlp(plain.intermediate))

    activation = config.activation("mlp_hidden_act", "relu2")
    return dataclasses.replace(plain.with_layers(layer_at), activation=activation, gated=False)


def _read_pattern(config: Config) -> str:
    """A letter for each layer."""
    name = "hybrid_override_pattern" if config.get("layers_block_type") is None else "layers_block_type"
    kinds = config.get(name, "ME*-")
    pattern = "".join(_LETTERS.get(str(kind), "?") for kind in kinds) if isinstance(kinds, list) else str(kinds)
    if set(pattern) - set("M*-E") or not set(pattern) & set("M*") or len(pattern) > MOST_LAYERS:
        config.refuse(name, f"it must list up to {MOST_LAYERS} layers, among which is Mamba or attention")
    return pattern


def _read_mamba(config: Config) -> Recurrence:
    heads, size, groups = map(config.count, ("mamba_num_heads", "mamba_head_dim", "n_groups"))
    if heads % groups:
        config.refuse("n_groups", f"it must divide the {heads} heads")
    for name in "time_step_limit", "mamba_dt_limit":
        mamba2.require_free_steps(config, name)
    return Recurrence(
        rule="mamba2",
        heads=heads,
        key_heads=groups,
        key_size=config.count("ssm_state_size"),
        value_size=size,
        taps=config.taps("conv_kernel"),
        activation=config.activation("mamba_hidden_act", "silu"),
        norm_width=heads * size // groups,
        epsilon=config.number("layer_norm_epsilon"),
    )


def _read_mixture(config: Config) -> Mixture:
    mixture = experts.read_grouped_mixture(config, config.count("moe_shared_expert_intermediate_size"))
    return dataclasses.replace(mixture, latent=config.count("moe_latent_size", 0, minimum=0))


def _name_mixture(model: Description, layer: str, source: str, mixture: Mixture, bias: bool) -> None:
    hidden, width = model.architecture.hidden, mixture.width
    experts.name_grouped_router(model, layer, source, mixture)
    if mixture.latent:
        model.stack(f"{layer}.to_latent", f"{source}.fc1_latent_proj", (mixture.latent, hidden), bias=bias)
        model.stack(f"{layer}.from_latent", f"{source}.fc2_latent_proj", (hidden, mixture.latent), bias=bias)
    for expert in range(mixture.experts):
        for role, shape in ("up", (width, mixture.latent or hidden)), ("down", (mixture.latent or hidden, width)):
            alone, whole = Part(f"{source}.experts.{expert}.{role}_proj.weight", shape), (mixture.experts, *shape)
            stacked = Part(f"{source}.experts.{role}_proj", shape, whole_shape=whole, key=(expert,), otherwise=alone)
            model.tensors[f"{layer}.experts.{expert}.{role}.weight"] = [stacked]
