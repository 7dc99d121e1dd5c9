"""Phi-3: Llama with qkv and gate-up stored as single matrices, a window, and LongRoPE."""

import dataclasses

from stillshape.patches import llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.rotary import replace_rope_fields, take_rope_fields
from stillshape.patches.windows import read_windows


def describe(config: Config) -> Description:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    architecture = _with_long_factors(config, _read_architecture(config))
    architecture = architecture.with_windows(read_windows(config))
    model = llama.name_norms_and_head(architecture)
    inner = architecture.intermediate
    for index in range(len(architecture.layers)):
        layer, source = f"layers.{index}", f"model.layers.{index}"
        model.linear(f"{layer}.qkv", f"{source}.self_attn.qkv_proj", bias=False)
        model.linear(f"{layer}.out", f"{source}.self_attn.o_proj", bias=False)
        for name, rows in ("gate", range(inner)), ("up", range(inner, 2 * inner)):
            shape = (2 * inner, architecture.hidden)
            model.stack(f"{layer}.{name}", f"{source}.mlp.gate_up_proj", shape, bias=False, rows=rows)
        model.linear(f"{layer}.down", f"{source}.mlp.down_proj", bias=False)
    return model


def _read_architecture(config: Config) -> Architecture:
    """Early checkpoints called LongRoPE by other names."""
    return llama.read_architecture(config, partial_rotary=True, rope_synonyms={"su": "longrope", "yarn": "longrope"})


def _with_long_factors(config: Config, short: Architecture) -> Architecture:
    rope, limit = take_rope_fields(config)[1], config.count("max_position_embeddings")
    if limit <= short.max_positions or rope.get("long_factor") in (None, rope.get("short_factor")):
        return short
    if not isinstance(factors := rope.get("long_factor"), list) or len(factors) != len(rope.get("short_factor")):
        rope.refuse("long_factor", "it must list as many numbers as short_factor")
    long = _read_architecture(replace_rope_fields(config, short_factor=factors)).attention(0).rotary
    return dataclasses.replace(short, long_frequencies=long.frequencies, long_positions=limit) if long else short
