"""Phi-1.5 and Phi-2: attention and MLP side by side after one layer norm, with part of each head rotated."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description


def describe(config: Config) -> Description:
    config = config.with_defaults(max_position_embeddings=2048, partial_rotary_factor=0.5, hidden_act="gelu_new")
    qk_norm = "each_head" if config.flag("qk_layernorm", False) else None
    architecture = dataclasses.replace(
        llama.read_architecture(config, partial_rotary=True).with_attention(qk_norm=qk_norm),
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        block="shared_norm",
        gated=False,
    )
    model = Description(architecture)
    model.embedding_and_head("model.embed_tokens", "lm_head", head_bias=True)
    model.norm("final_norm", "model.final_layernorm")
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"model.layers.{index}"
        model.norm(f"{layer}.attention_norm", f"{source}.input_layernorm")
        model.separate_qkv(layer, f"{source}.self_attn", bias=True)
        for letter in "qk" if qk_norm else "":
            stored = f"{source}.self_attn.{letter}_layernorm"
            model.norm(f"{layer}.{letter}_norm", stored, width=architecture.attention(index).head_size)
        model.linear(f"{layer}.out", f"{source}.self_attn.dense", bias=True)
        model.linear(f"{layer}.up", f"{source}.mlp.fc1", bias=True)
        model.linear(f"{layer}.down", f"{source}.mlp.fc2", bias=True)
    return model
