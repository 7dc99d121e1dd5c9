"""GPT-NeoX and Pythia: attention and MLP side by side, part of each head rotated, qkv stored head by head."""

import numpy as np

from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import plain_layers
from stillshape.patches.rotary import read_rotary


def describe(config: Config) -> Description:
    config = config.with_defaults(partial_rotary_factor=0.25).with_aliases(
        partial_rotary_factor="rotary_pct", rope_theta="rotary_emb_base"
    )
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.head_size(hidden, heads)
    if config.count("head_dim", head_size) != head_size:
        config.refuse("head_dim", f"this model's heads have {head_size} features")
    rotary, limit = read_rotary(config, head_size, config.count("max_position_embeddings", 2048), partial=True)
    architecture = Architecture(
        name="gpt_neox",
        vocabulary=config.count("vocab_size"),
        max_positions=limit,
        hidden=hidden,
        layers=plain_layers(
            config.count("num_hidden_layers"),
            heads=heads,
            head_size=head_size,
            width=config.count("intermediate_size"),
            rotary=rotary,
        ),
        activation=config.activation("hidden_act", "gelu"),
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        tied_head=config.flag("tie_word_embeddings", False),
        block="parallel" if config.flag("use_parallel_residual", True) else "sequential",
    )
    model = Description(architecture)
    model.embedding_and_head("gpt_neox.embed_in", "embed_out")
    model.norm("final_norm", "gpt_neox.final_layer_norm")
    rows = np.arange(3 * hidden).reshape(heads, 3, head_size).transpose(1, 0, 2).ravel().tolist()
    bias = config.flag("attention_bias", True)
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"gpt_neox.layers.{index}"
        model.norm(f"{layer}.attention_norm", f"{source}.input_layernorm")
        model.norm(f"{layer}.mlp_norm", f"{source}.post_attention_layernorm")
        model.linear(f"{layer}.qkv", f"{source}.attention.query_key_value", bias=bias, rows=rows)
        model.linear(f"{layer}.out", f"{source}.attention.dense", bias=bias)
        model.linear(f"{layer}.up", f"{source}.mlp.dense_h_to_4h", bias=True)
        model.linear(f"{layer}.down", f"{source}.mlp.dense_4h_to_h", bias=True)
    return model
