"""Phi-3: Llama with qkv and gate-up stored as single matrices, a window, and LongRoPE."""

from stillshape.patches import llama
from stillshape.patches.config import Config
from stillshape.patches.description import Description
from stillshape.patches.windows import read_windows


def describe(config: Config) -> Description:
    config = config.with_defaults(
        max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    # Early Phi-3 checkpoints called LongRoPE by these names.
    architecture = llama.read_architecture(
        config, partial_rotary=True, rope_synonyms={"su": "longrope", "yarn": "longrope"}
    )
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
