"""A Llama checkpoint of any size, with seeded noise for weights."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HEADS, VOCABULARY = 32, 49152


def write_llama(folder: Path, *, layers: int, hidden: int, inner: int, kv_heads: int, zeros: float | str = 0) -> None:
    """Speed and memory do not depend on the values, so the layers are all alike. The head is tied, and has no zeros.

    `zeros` is their share, or "2:4".
    """
    random = np.random.default_rng(0)

    def noise(shape: tuple[int, int], share: float | str) -> np.ndarray:
        values = random.standard_normal(shape, np.float32) * 0.02
        draws = random.random(shape, np.float32)
        kept = (draws.reshape(-1, 4).argsort() < 2).reshape(shape) if share == "2:4" else draws >= share
        return (values * kept).astype(np.float16)

    matrices = {
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (hidden // HEADS * kv_heads, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "mlp.down_proj": (hidden, inner),
    }
    ones = np.ones(hidden, np.float16)
    layer = {name: noise(shape, zeros) for name, shape in matrices.items()}
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    tensors = {
        f"model.layers.{index}.{name}.weight": values for index in range(layers) for name, values in layer.items()
    }
    tensors |= {"model.embed_tokens.weight": noise((VOCABULARY, hidden), 0), "model.norm.weight": ones}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": HEADS,
        "num_key_value_heads": kv_heads,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
