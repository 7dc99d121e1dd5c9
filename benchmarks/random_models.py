"""Checkpoints in the sizes of published models, with seeded noise for weights. Speed does not depend on the values."""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

LFM2, QWEN3_5, LARGE_MIXTURE = "random-lfm2-1.2b", "random-qwen3.5-0.8b", "random-qwen3-moe"
QWEN3_LAYERS = "random-qwen3-4b-layers"

CONFIGS: dict[str, dict[str, Any]] = {
    LFM2: {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "hidden_size": 2048,
        "block_ff_dim": 12288,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "num_hidden_layers": 16,
        "layer_types": ["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)],
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "conv_L_cache": 3,
        "vocab_size": 65536,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
    QWEN3_5: {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
    QWEN3_LAYERS: {  # 4 of Qwen3-4B's 36 layers. Its head is cut less than that, to GPT-2's vocabulary
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 50257,
        "max_position_embeddings": 40960,
        "tie_word_embeddings": True,
    },
    LARGE_MIXTURE: {  # Qwen3-30B-A3B, with 13 of its 48 layers
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 13,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
}
_END_TOKEN = {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}  # GPT-2's, whose tokenizer they get


def llama_config(*, layers: int, hidden: int, inner: int, kv_heads: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": 50257}
    heads = {"num_attention_heads": 32, "num_key_value_heads": kv_heads}
    return {"model_type": "llama", "tie_word_embeddings": True, **sizes, **heads}


def write_weights(config: dict[str, Any], folder: Path, zeros: float | str = 0) -> None:
    """A shard a layer, and config.json. transformers says which tensors there are.

    `zeros` is their share in the layers' matrices, or "2:4".
    """
    import torch
    import transformers
    from safetensors.numpy import save_file

    config = {**config, **_END_TOKEN, "torch_dtype": "float16"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    random = np.random.default_rng(0)
    pool = (random.standard_normal((1 << 24) + 1, np.float32) * 0.02).astype(np.float16)

    def noise(name: str) -> np.ndarray:
        if len(shapes[name]) == 1 and name.endswith("weight"):
            return np.ones(shapes[name], np.float16)
        values = np.resize(np.roll(pool, random.integers(pool.size)), shapes[name])
        if not zeros or ".layers." not in name:
            return values
        draws = random.random(values.shape, np.float32)
        return values * (
            (draws.reshape(-1, 4).argsort() < 2).reshape(values.shape) if zeros == "2:4" else draws >= zeros
        )

    shards = [list(names) for _, names in itertools.groupby(shapes, lambda name: name.split(".")[:3])]
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: noise(name) for name in names}, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
