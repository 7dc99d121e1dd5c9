"""GPT-2: learned positions, layer norms, and matrices stored transposed."""

import dataclasses

from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import plain_layers


def describe(config: Config) -> Description:
    if config.flag("add_cross_attention", False):
        config.refuse("add_cross_attention", "a decoder that attends to an encoder cannot run alone")
    plain = read_architecture(config.with_defaults(n_positions=1024, tie_word_embeddings=True))
    scale = plain.attention(0).scale if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    architecture = plain.with_mixers(lambda index: plain.attention(index, scale=scale / (index + 1 if by_depth else 1)))
    model = Description(dataclasses.replace(architecture, learned_positions=True))
    model.embedding_and_head("transformer.wte", "lm_head")
    model.table("positions", "transformer.wpe", architecture.max_positions, architecture.hidden)
    model.norm("final_norm", "transformer.ln_f")
    matrices = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"transformer.h.{index}"
        model.norm(f"{layer}.attention_norm", f"{source}.ln_1")
        model.norm(f"{layer}.mlp_norm", f"{source}.ln_2")
        for name, stored in matrices.items():
            model.linear(f"{layer}.{name}", f"{source}.{stored}", bias=True, transposed=True)
    return model


def read_architecture(config: Config) -> Architecture:
    config = config.with_aliases(
        n_embd="hidden_size",
        n_head="num_attention_heads",
        n_layer="num_hidden_layers",
        n_positions="max_position_embeddings",
    )
    hidden, heads = config.count("n_embd"), config.count("n_head")
    return Architecture(
        name=config.get("model_type"),
        vocabulary=config.count("vocab_size"),
        max_positions=config.count("n_positions", 2048),
        hidden=hidden,
        layers=plain_layers(
            config.count("n_layer"),
            heads=heads,
            head_size=config.head_size(hidden, heads),
            width=config.count("n_inner", 4 * hidden),
        ),
        activation=config.activation("activation_function", "gelu_new"),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        tied_head=config.flag("tie_word_embeddings", False),
    )
