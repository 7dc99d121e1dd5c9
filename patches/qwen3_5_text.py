"""Qwen3.5: three layers of four have the gated delta rule, and the others have attention with a gate on its result."""

import dataclasses

from stillshape.patches import llama, qwen2_moe
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import Attention, Recurrence
from stillshape.patches.rotary import take_rope_fields
from stillshape.patches.windows import FULL, every_nth_is_full, read_layer_types

_DEFAULTS = {
    **{"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
    **{"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4},
}
_DELTA = "linear_attention"


def describe(config: Config) -> Description:
    return name_weights(config, read_architecture(config))


def read_architecture(config: Config) -> Architecture:
    # The three axes of an image's positions are all the same for text.
    config, _ = take_rope_fields(config.with_defaults(**_DEFAULTS), "mrope_section")
    plain = llama.read_architecture(config, partial_rotary=True).with_attention(qk_norm="each_head", gated=True)
    usual = every_nth_is_full(config, config.count("full_attention_interval"), _DELTA)
    kinds, delta = read_layer_types(config, (FULL, _DELTA), usual), _read_delta(config, plain)
    return plain.with_mixers(lambda index: plain.attention(index) if kinds[index] == FULL else delta)


def _read_delta(config: Config, plain: Architecture) -> Recurrence:
    if (heads := config.count("linear_num_value_heads")) % config.count("linear_num_key_heads"):
        config.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")
    return Recurrence(
        rule="delta",
        heads=heads,
        key_heads=config.count("linear_num_key_heads"),
        key_size=config.count("linear_key_head_dim"),
        value_size=config.count("linear_value_head_dim"),
        taps=config.taps("linear_conv_kernel_dim"),
        activation=plain.activation,
        norm_width=config.count("linear_value_head_dim"),
        epsilon=plain.norm_epsilon,
    )


def name_weights(config: Config, architecture: Architecture) -> Description:
    model = llama.name_norms_and_head(architecture)
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        if isinstance(mixer := architecture.layers[index].mixer, Recurrence):
            _name_delta(model, layer, f"{source}.linear_attn", mixer)
        else:
            _name_attention(model, layer, source, model.attention_of(layer), config.flag("attention_bias", False))
        qwen2_moe.name_feed(model, index)
    model.add_one_to_norms()
    return model


def _name_attention(model: Description, layer: str, source: str, attention: Attention, bias: bool) -> None:
    """q_proj gives each head's query and then its gate."""
    llama.name_attention(model, layer, source, qkv_bias=bias, out_bias=bias)
    size, total = attention.head_size, 2 * attention.widths[0]
    queries, gates = ([row for row in range(total) if row // size % 2 == half] for half in (0, 1))
    shape = total, model.architecture.hidden
    model.stack(f"{layer}.output_gate", f"{source}.self_attn.q_proj", shape, bias=bias, rows=gates)
    for name in ("weight", "bias") if bias else ("weight",):
        (both,) = model.tensors[f"{layer}.output_gate.{name}"]
        model.tensors[f"{layer}.qkv.{name}"][0] = dataclasses.replace(both, rows=queries)


def _name_delta(model: Description, layer: str, source: str, mixer: Recurrence) -> None:
    hidden, channels, values = model.architecture.hidden, sum(mixer.widths), mixer.widths[-1]
    model.stack(f"{layer}.qkv", f"{source}.in_proj_qkv", (channels, hidden))
    model.convolution(f"{layer}.conv", f"{source}.conv1d", channels, mixer.taps)
    model.stack(f"{layer}.output_gate", f"{source}.in_proj_z", (values, hidden))
    for letter in "ab":
        model.stack(f"{layer}.rates", f"{source}.in_proj_{letter}", (mixer.heads, hidden))
    for name, stored in ("step_bias", "dt_bias"), ("log_rate", "A_log"):
        model.vector(f"{layer}.scan.{name}", f"{source}.{stored}", mixer.heads)
    model.tensors[f"{layer}.scan.gains"] = [Part(f"{source}.norm.weight", (mixer.value_size,))] * mixer.heads
    model.stack(f"{layer}.out", f"{source}.out_proj", (hidden, values))
