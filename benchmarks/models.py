"""The checkpoints that are measured."""

import json
import shutil
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from benchmarks import random_models
from benchmarks.cache import CACHE, built

SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL, DRAFT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_TOKENIZER_FILES = ["tokenizer.json", "vocab.json", "merges.txt"]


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
    """A hub id, a folder, or the name of a random model."""
    if name in random_models.CONFIGS:
        return Checkpoint(name, built(CACHE / "checkpoints" / name, partial(_write_random, name)))
    if Path(name).is_dir():
        return Checkpoint(str(Path(name).resolve()), Path(name).resolve())
    return Checkpoint(name, download(name, ["*.json", "merges.txt", "*.jinja", "*.safetensors"]))


def download(hub_id: str, patterns: list[str]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    commit = Path(hf_hub_download(hub_id, "config.json")).parent.name  # a mirror's summary may name another
    return Path(
        snapshot_download(hub_id, revision=commit, allow_patterns=patterns, ignore_patterns=["*/*.safetensors"])
    )


def _write_random(name: str, folder: Path) -> None:
    folder.mkdir()
    random_models.write_weights(random_models.CONFIGS[name], folder)
    gpt2 = download("openai-community/gpt2", _TOKENIZER_FILES)
    for file in _TOKENIZER_FILES:
        shutil.copyfile(gpt2 / file, folder / file)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
