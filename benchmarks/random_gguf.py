"""GGUF files in the layer sizes of published mixtures, written straight in Q4_0 from noise. They have no tokenizer."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from benchmarks.cache import CACHE, built

_VOCABULARY = 32768  # cut down with the layers, or the head would be most of a step
_FLOATS = ("norm", "ffn_gate_inp", "exp_probs_b", "ssm_a", "ssm_d", "ssm_conv1d")  # as llama.cpp leaves them
_NOISE_BLOCKS = (1 << 18) + 1
Shapes = dict[str, tuple[int, ...]]


class Sizes(NamedTuple):
    architecture: str
    metadata: dict[str, Any]
    layers: list[Shapes]


def _glm_flash() -> Sizes:
    """Its dense layer, and 4 of its 46 with experts."""
    hidden, heads, experts, width = 2048, 20, 64, 1536
    attention = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_output": (hidden, heads * 256)}
    attention |= {"attn_q_a": (768, hidden), "attn_q_a_norm": (768,), "attn_q_b": (heads * 256, 768)}
    attention |= {"attn_kv_a_mqa": (576, hidden), "attn_kv_a_norm": (512,)}
    attention |= {"attn_k_b": (heads, 512, 192), "attn_v_b": (heads, 256, 512)}
    mixture = _mlp("_exps", hidden, width, experts) | _mlp("_shexp", hidden, width) | _router(experts, hidden)
    metadata = {
        **{"embedding_length": hidden, "feed_forward_length": 10240, "leading_dense_block_count": 1},
        **{"attention.head_count": heads, "attention.head_count_kv": 1, "rope.dimension_count": 64},
        **{"attention.q_lora_rank": 768, "attention.kv_lora_rank": 512, "rope.freq_base": 1e6},
        **{"attention.key_length": 576, "attention.value_length": 512},
        **{"attention.key_length_mla": 256, "attention.value_length_mla": 256},
        **{"expert_count": experts, "expert_used_count": 4, "expert_feed_forward_length": width},
        **{"expert_gating_func": 2, "expert_weights_scale": 1.8},
    }
    return Sizes("deepseek2", metadata, [attention | _mlp("", hidden, 10240), *[attention | mixture] * 4])


def _nemotron_nano() -> Sizes:
    """2 of its 23 Mamba layers, 2 of its 23 with experts, and 1 of its 6 with attention."""
    hidden, inner, channels, heads, experts, width = 2688, 4096, 6144, 64, 128, 1856
    mamba = {"ssm_in": (inner + channels + heads, hidden), "ssm_out": (hidden, inner), "ssm_norm": (8, inner // 8)}
    mamba |= {"ssm_conv1d": (channels, 4), "ssm_conv1d.bias": (channels,), "ssm_dt.bias": (heads,)}
    mamba |= {"ssm_a": (heads, 1), "ssm_d": (heads, 1)}
    attention = {"attn_q": (4096, hidden), "attn_k": (256, hidden), "attn_v": (256, hidden)}
    attention |= {"attn_output": (hidden, 4096)}
    feeds = _mlp("_exps", hidden, width, experts) | _mlp("_shexp", hidden, 2 * width)
    mixture = {name: shape for name, shape in feeds.items() if "gate" not in name} | _router(experts, hidden)
    metadata = {
        **{"embedding_length": hidden, "feed_forward_length": [0, width, 0, 0, width]},
        **{"attention.head_count": 32, "attention.head_count_kv": [0, 0, 0, 2, 0]},
        **{"attention.key_length": 128, "attention.value_length": 128, "attention.layer_norm_epsilon": 1e-5},
        **{"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 8},
        **{"ssm.inner_size": inner, "ssm.time_step_rank": heads},
        **{"expert_count": experts, "expert_used_count": 6, "expert_feed_forward_length": width},
        **{"expert_shared_feed_forward_length": 2 * width, "expert_weights_scale": 2.5},
    }
    layers = [{"attn_norm": (hidden,)} | each for each in (mamba, mixture, mamba, attention, mixture)]
    return Sizes("nemotron_h_moe", metadata, layers)


def _mlp(ending: str, hidden: int, width: int, *stack: int) -> Shapes:
    widening = {f"ffn_{role}{ending}": (*stack, width, hidden) for role in ("gate", "up")}
    return widening | {f"ffn_down{ending}": (*stack, hidden, width)}


def _router(experts: int, hidden: int) -> Shapes:
    return {"ffn_gate_inp": (experts, hidden), "exp_probs_b.bias": (experts,)}


MODELS = {"glm-4.7-flash": _glm_flash, "nemotron-3-nano": _nemotron_nano}


def random_gguf(name: str) -> Path:
    return built(CACHE / "gguf" / f"{name}-Q4_0.gguf", lambda target: _write(MODELS[name](), target))


def _write(sizes: Sizes, target: Path) -> None:
    writer, random = gguf.GGUFWriter(target, sizes.architecture), np.random.default_rng(0)
    usual = {"block_count": len(sizes.layers), "context_length": 131072, "vocab_size": _VOCABULARY}
    shared = {"attention.layer_norm_rms_epsilon": 1e-5, "expert_shared_count": 1, "expert_weights_norm": True}
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in (usual | shared | sizes.metadata).items():
        adders[type(value)](f"{sizes.architecture}.{key}", value)
    writer.add_tokenizer_model("none")
    hidden, kind = sizes.metadata["embedding_length"], gguf.GGMLQuantizationType.Q4_0
    shapes = {"token_embd": (_VOCABULARY, hidden), "output": (_VOCABULARY, hidden), "output_norm": (hidden,)}
    shapes |= {
        f"blk.{index}.{name}": shape for index, layer in enumerate(sizes.layers) for name, shape in layer.items()
    }
    noise = random.standard_normal((_NOISE_BLOCKS, 32), np.float32)
    for name, shape in shapes.items():
        stored = name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight"
        if name.endswith(".bias") or any(mark in name for mark in _FLOATS):
            gain = 1 if "norm" in name else -1 if name.endswith("ssm_a") else 0
            writer.add_tensor(stored, random.standard_normal(shape, np.float32) * 0.01 + gain)
            continue
        # Each token's own embedding leads the residual stream, so that tokens spread over all the experts.
        blocks = gguf.quantize(noise * (4 if name == "token_embd" else 0.01), kind)
        data = np.resize(random.permutation(blocks), (*shape[:-1], shape[-1] // 32 * blocks.shape[1]))
        writer.add_tensor(stored, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
