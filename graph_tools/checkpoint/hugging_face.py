"""A folder that transformers saved: safetensors or torch files, whole or in shards, dense, sparse or quantized."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.files import read_json, refuse_lfs_pointer
from stillshape.graph_tools.checkpoint import tokenizer_files
from stillshape.graph_tools.checkpoint.bitmask import find_bitmask_tensors
from stillshape.graph_tools.checkpoint.generation_config import read_generation_config
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.checkpoint.quantized.detection import find_quantized_tensors
from stillshape.graph_tools.checkpoint.safetensors_file import list_safetensors
from stillshape.graph_tools.checkpoint.stored_tensor import StoredTensor
from stillshape.graph_tools.checkpoint.torch_file import list_torch_tensors
from stillshape.graph_tools.quantization_config import read_quantization
from stillshape.graph_tools.source_files import checkpoint_files


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    refuse_lfs_pointer(file)
    return list_safetensors(file) if file.suffix == ".safetensors" else list_torch_tensors(file)


@dataclass(frozen=True)
class HuggingFaceReader:
    path: Path

    def config(self) -> dict[str, Any]:
        return read_json(self.path / "config.json")

    def tensors(self) -> Mapping[str, Tensor]:
        quantization = read_quantization(self.path)
        tensors: dict[str, StoredTensor] = {}
        for file in checkpoint_files(self.path):
            tensors |= list_tensors(file)
        if adapted := next((name for name in tensors if ".lora_" in name), None):
            raise StillshapeError(
                f"{self.path} holds a LoRA adapter's weights among its own ({adapted}). "
                "Merge the adapter into the model first, or save it apart with PEFT's save_pretrained."
            )
        dense: dict[str, Tensor] = {**tensors, **find_bitmask_tensors(tensors)}
        return {**dense, **find_quantized_tensors(tensors, dense, quantization)} if quantization else dense

    def end_token_ids(self, vocabulary: int) -> list[int]:
        return tokenizer_files.read_end_token_ids(self.path, vocabulary)

    def write_tokenizer(self, folder: Path) -> None:
        tokenizer_files.write_tokenizer(self.path, folder)

    def generation_config(self) -> dict[str, Any]:
        return read_generation_config(self.path)

    def write_config(self, folder: Path) -> None:
        shutil.copyfile(self.path / "config.json", folder / "config.json")
