"""The checkpoints that are measured."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.cache import CACHE, built

HEADLINE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_PHI2 = "random-phi-2"

PHI2_CONFIG = {
    "architectures": ["PhiForCausalLM"],
    "model_type": "phi",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 51200,
    "max_position_embeddings": 2048,
    "partial_rotary_factor": 0.4,
    "rope_theta": 10000.0,
    "hidden_act": "gelu_new",
    "layer_norm_eps": 1e-5,
    "qk_layernorm": False,
    "tie_word_embeddings": False,
    "bos_token_id": 50256,
    "eos_token_id": 50256,
    "torch_dtype": "float16",
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    path: Path

    @property
    def key(self) -> str:
        """Names what is derived from this checkpoint in the cache."""
        return self.name.strip("/").replace("/", "--")


@cache
def checkpoint(name: str) -> Checkpoint:
    """A hub id, a folder, or `RANDOM_PHI2`."""
    if name == RANDOM_PHI2:
        return Checkpoint(name, built(CACHE / "checkpoints" / name, _write_random_phi2))
    if Path(name).is_dir():
        return Checkpoint(str(Path(name).resolve()), Path(name).resolve())
    return Checkpoint(name, _download(name, ["*.json", "merges.txt", "*.jinja", "*.safetensors"]))


def _download(hub_id: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(hub_id, allow_patterns=patterns, ignore_patterns=["*/*"]))


def _write_random_phi2(folder: Path) -> None:
    """Phi-2's shapes (2.78 billion parameters) with seeded noise for weights, a shard a layer."""
    from safetensors.numpy import save_file

    hidden, inner, vocabulary, layers = (
        PHI2_CONFIG[key] for key in ("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers")
    )
    random = np.random.default_rng(0)
    # Speed does not depend on the values, so each matrix is a window on one pool of noise.
    pool = (random.standard_normal(2 * vocabulary * hidden, np.float32) * 0.02).astype(np.float16)

    def noise(*shape: int) -> np.ndarray:
        size = int(np.prod(shape))
        start = random.integers(pool.size - size)
        return pool[start : start + size].reshape(shape)

    def linear(name: str, outputs: int, inputs: int) -> dict[str, np.ndarray]:
        return {f"{name}.weight": noise(outputs, inputs), f"{name}.bias": noise(outputs)}

    def norm(name: str) -> dict[str, np.ndarray]:
        return {f"{name}.weight": np.ones(hidden, np.float16), f"{name}.bias": noise(hidden)}

    shards = [
        {"model.embed_tokens.weight": noise(vocabulary, hidden)},
        linear("lm_head", vocabulary, hidden) | norm("model.final_layernorm"),
    ]
    for layer in (f"model.layers.{index}" for index in range(layers)):
        shard = norm(f"{layer}.input_layernorm")
        shard |= linear(f"{layer}.mlp.fc1", inner, hidden) | linear(f"{layer}.mlp.fc2", hidden, inner)
        for name in ("q_proj", "k_proj", "v_proj", "dense"):
            shard |= linear(f"{layer}.self_attn.{name}", hidden, hidden)
        shards.append(shard)

    folder.mkdir()
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(PHI2_CONFIG, indent=2))
    tokenizer_files = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
    gpt2 = _download("openai-community/gpt2", tokenizer_files)  # Phi-2's tokenizer extends GPT-2's
    for file in tokenizer_files:
        shutil.copyfile(gpt2 / file, folder / file)
