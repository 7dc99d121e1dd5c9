"""A random IQ4_XS file of Qwen3-30B-A3B's full size, opened and run: python -m benchmarks.large_file

It needs 33 GB of disk while it runs, and leaves nothing.
"""

import argparse
import math
import tempfile
from pathlib import Path

import gguf
import numpy as np

from benchmarks import machine, report
from benchmarks.cache import CACHE
from benchmarks.random_models import CONFIGS, LARGE_MIXTURE
from benchmarks.scenarios.footprint import in_fresh_process
from benchmarks.traffic import bytes_per_token
from stillshape.resources import usable_cores, usable_memory

_TYPES = gguf.GGMLQuantizationType
_SCALES = {_TYPES.IQ4_XS: (0, 2e-5), _TYPES.Q5_K: (0, 4e-5), _TYPES.Q6_K: (208, 2e-5)}  # where each lies, and its size
_POOL_BLOCKS = 100_003


def tensors_of(config: dict[str, int], layers: int) -> dict[str, tuple[tuple[int, ...], gguf.GGMLQuantizationType]]:
    """With the types that llama-quantize gives them."""
    hidden, head, width, experts = (
        config[name] for name in ("hidden_size", "head_dim", "moe_intermediate_size", "num_experts")
    )
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    floats = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_q_norm": (head,), "attn_k_norm": (head,)}
    codes = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_output": (hidden, queries)}
    codes |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden)) | {
        "ffn_down_exps": (experts, hidden, width)
    }
    layer = {name: (shape, _TYPES.F32) for name, shape in (floats | {"ffn_gate_inp": (experts, hidden)}).items()}
    layer |= {name: (shape, _TYPES.IQ4_XS) for name, shape in codes.items()} | {"attn_v": ((keys, hidden), _TYPES.Q5_K)}
    table = config["vocab_size"], hidden
    ends = {
        "token_embd": (table, _TYPES.IQ4_XS),
        "output": (table, _TYPES.Q6_K),
        "output_norm": ((hidden,), _TYPES.F32),
    }
    return ends | {f"blk.{index}.{name}": each for index in range(layers) for name, each in layer.items()}


def write_file(target: Path, layers: int) -> None:
    config, random = CONFIGS[LARGE_MIXTURE], np.random.default_rng(0)
    writer, tensors = gguf.GGUFWriter(target, "qwen3moe"), tensors_of(config, layers)
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(6144)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(config["num_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_tokenizer_model("none")
    pools = {
        kind: random.integers(0, 256, (_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8) for kind in _SCALES
    }
    for kind, (at, size) in _SCALES.items():
        pools[kind][:, at : at + (4 if kind == _TYPES.Q5_K else 2)].view("<f2")[:] = size
    pools[_TYPES.Q5_K][:, 2:4].view("<f2")[:] *= 15.5  # its minima then centre its codes
    for name, (shape, kind) in tensors.items():
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), math.prod(shape) // size * block_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape, kind in tensors.values():
        if kind == _TYPES.F32:
            writer.write_tensor_data(
                np.ones(shape, "f4") if len(shape) == 1 else random.normal(0, 0.02, shape).astype("f4")
            )
        else:
            writer.write_tensor_data(pools[kind][random.integers(_POOL_BLOCKS, size=math.prod(shape) // 256)])
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=48)
    layers = parser.parse_args().layers
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as home:
        write_file(file := Path(home, "random.gguf"), layers)
        result = in_fresh_process("decode_from_memory", cache=Path(home), model=str(file), new_tokens=128)
        (weights,) = Path(home).glob("models/*/weights.bin")
        sizes = {"The file": file.stat().st_size, "Our weights": weights.stat().st_size}
        sizes |= {
            "Read for a token": bytes_per_token(weights.parent, weights),
            "Private memory": result["private_bytes"],
        }
    print(f"{machine.conditions(usable_cores())} Memory: {usable_memory() / 1e9:.0f} GB.")
    print(
        f"The first open took {result['seconds']:.0f} s.",
        *(f"{name}: {size / 1e6:,.0f} MB." for name, size in sizes.items()),
    )
    rows = [
        [
            name,
            *(f"{result[f'{name}_{speed}']:.1f}" for speed in ("prefill", "decode")),
            f"{result[f'{name}_disk_bytes'] / 1e6:.0f} MB",
        ]
        for name in ("first", "second", "repeated")
    ]
    print(f"\n{report.table(['Answer', 'Prefill, tokens/s', 'Decode, tokens/s', 'Read from the disk'], rows)}")


if __name__ == "__main__":
    main()
