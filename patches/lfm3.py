"""LFM3: LFM2 with windows, a gate on each attention head, and a norm on each side of each branch."""

import dataclasses

from stillshape.patches import lfm2, llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Convolution, Mixer
from stillshape.patches.rotary import read_rotary, replace_rope_fields, rope_of_kind, take_rope_fields
from stillshape.patches.windows import FULL, SLIDING, read_layer_types

_DEFAULTS = {
    **{"max_position_embeddings": 128000, "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 256},
    **{"intermediate_size": 7680, "conv_L_cache": 7, "tie_word_embeddings": True, "norm_eps": 1e-5},
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
_OUTPUT_NORMS = {"attention_output_norm": "post_operator_norm", "mlp_output_norm": "post_ffn_norm"}


def describe(config: Config) -> Description:
    config = config.with_defaults(**_DEFAULTS).with_aliases(norm_eps="rms_norm_eps")
    architecture, bias = _read_architecture(config), config.flag("attention_bias", False)
    output_norms = _OUTPUT_NORMS if architecture.block == "sandwich" else {}
    model = llama.name_norms_and_head(architecture, lfm2.NORMS | output_norms)
    model.norm("final_norm", "model.embedding_norm")
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        llama.name_mlp(model, layer, f"{source}.feed_forward", names=lfm2.MLP_NAMES)
        if isinstance(mixer := architecture.layers[index].mixer, Convolution):
            lfm2.name_convolution(config, model, layer, source, mixer)
            continue
        llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
        if (attention := architecture.attention(index)).head_gates:
            shape = attention.heads, architecture.hidden
            published = Part(f"{source}.self_attn.gate_proj.weight", shape)
            renamed = Part(f"{source}.self_attn.g_proj.weight", shape, otherwise=published)
            model.tensors[f"{layer}.head_gates.weight"] = [renamed]
    return model


def _read_architecture(config: Config) -> Architecture:
    ropes = config.get("rope_parameters", _ROPES)
    config = config.replace(rope_parameters=ropes, rms_norm_eps=config.number("norm_eps"), hidden_act="silu")
    plain = llama.read_architecture(_rope_of(config, FULL))
    plain = plain.with_attention(qk_norm="each_head", head_gates=config.flag("use_attention_gate", True))
    usual = [{0: SLIDING, 2: FULL}.get(index % 4, "conv") if index else "conv" for index in range(len(plain.layers))]
    kinds, sliding = read_layer_types(config, (FULL, SLIDING, "conv"), usual), _rope_of(config, SLIDING)
    local, limit = read_rotary(sliding, plain.attention(0).head_size, plain.max_positions, partial=False)

    def mixer_at(index: int) -> Mixer:
        if kinds[index] == SLIDING:
            return plain.attention(index, window=config.count("sliding_window"), rotary=local)
        return plain.attention(index) if kinds[index] == FULL else Convolution(config.taps("conv_L_cache"))

    architecture = dataclasses.replace(plain.with_mixers(mixer_at), max_positions=limit)
    return (
        dataclasses.replace(architecture, block="sandwich") if config.flag("use_sandwich_norm", True) else architecture
    )


def _rope_of(config: Config, kind: str) -> Config:
    """The released configs call their partial rotation "default". Their own code and llama.cpp make it proportional."""
    own = rope_of_kind(config, kind, 1e6)
    is_default = take_rope_fields(own)[1].get("rope_type", "default") == "default"
    return replace_rope_fields(own, rope_type="proportional", factor=1.0) if is_default else own
