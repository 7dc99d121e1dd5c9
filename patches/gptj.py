"""GPT-J: attention and MLP side by side after one layer norm, with neighbouring features rotated."""

import dataclasses

from stillshape.patches import gpt2
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.layers import Rotary
from stillshape.patches.rotary import base_frequencies, half_split_rows


def describe(config: Config) -> Description:
    model, rotated_rows = describe_without_qkv(config)
    shape = (model.architecture.hidden, model.architecture.hidden)
    for index in range(len(model.architecture.layers)):
        for letter, rows in ("q", rotated_rows), ("k", rotated_rows), ("v", None):
            source = f"transformer.h.{index}.attn.{letter}_proj"
            model.stack(f"layers.{index}.qkv", source, shape, bias=False, rows=rows)
    return model


def describe_without_qkv(config: Config) -> tuple[Description, list[int]]:
    """The rest of the model, and the order in which to take the rows of its queries and keys."""
    architecture = gpt2.read_architecture(config)
    attention, features = architecture.attention(0), config.with_defaults(rotary_dim=64).count("rotary_dim")
    if features % 2 or features > attention.head_size:
        config.refuse("rotary_dim", f"it must be even and at most the head size, {attention.head_size}")
    rotary = Rotary(tuple(base_frequencies(features, 10000.0).tolist()))
    model = Description(dataclasses.replace(architecture.with_attention(rotary=rotary), block="shared_norm"))
    model.embedding_and_head("transformer.wte", "lm_head", head_bias=True)
    model.norm("final_norm", "transformer.ln_f")
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"transformer.h.{index}"
        model.norm(f"{layer}.attention_norm", f"{source}.ln_1")
        model.linear(f"{layer}.out", f"{source}.attn.out_proj", bias=False)
        model.linear(f"{layer}.up", f"{source}.mlp.fc_in", bias=True)
        model.linear(f"{layer}.down", f"{source}.mlp.fc_out", bias=True)
    return model, half_split_rows(attention.heads, attention.head_size, features)
