"""A reader that wraps another, and gives its tensors as PEFT would use them with the adapter on."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from stillshape import patches
from stillshape.errors import StillshapeError
from stillshape.files import read_json, write_json
from stillshape.folder import GENERATION_CONFIG_FILE, TOKENIZER_FILE
from stillshape.graph_tools.checkpoint import tokenizer_files
from stillshape.graph_tools.checkpoint.hugging_face import list_tensors
from stillshape.graph_tools.checkpoint.lora import merging
from stillshape.graph_tools.checkpoint.lora.settings import AdapterSettings
from stillshape.graph_tools.checkpoint.protocol import Reader, Tensor
from stillshape.graph_tools.source_files import ADAPTER_FILES
from stillshape.patches.wrappers import text_name

_HEAD = "lm_head.weight"
_ROWS_AT_ONCE = 1024
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.(?:token_adapter\.)?base_layer|\.modules_to_save)?\.(?P<part>"
    r"lora_[AB]\.(?:weight|bias)|lora_embedding_[AB]|lora_magnitude_vector|token_adapter\.trainable_tokens_delta|[^.]+"
    r")(?:(?<=magnitude_vector)\.weight)?"
)
_NOT_OF_TEXT = re.compile(r"vision|visual|audio|multi_modal")
Changes = dict[str, Tensor]  # of one module, by the rest of their names


class AdaptedReader:
    def __init__(self, base: Reader, folder: Path) -> None:
        self._base, self._folder, self._settings = base, folder, AdapterSettings(folder)
        description = patches.describe(base.config())
        parts = [part for each in description.tensors.values() for part in each]
        self._flipped = {part.name for part in parts if part.transposed}
        self._tensors = {text_name(name): tensor for name, tensor in base.tensors().items()}
        (embedding,), (head,) = description.tensors["embedding.weight"], description.tensors["head.weight"]
        self._embedding, self._head = self._stored_name(embedding.name), _HEAD if _HEAD in self._tensors else head.name
        self._aliases = {head.name: self._head, _HEAD: self._head}
        self._is_tied = description.architecture.tied_head
        if self._is_tied and self._embedding in self._tensors:  # an adapter may change one of the two alone
            self._tensors.setdefault(self._head, self._tensors[self._embedding])
        before = self._tensors.get(self._embedding)
        self._merge_all(self._read_changes())
        self._added_tokens = self._tensors[self._embedding].shape[0] - before.shape[0] if before else 0

    def config(self) -> dict[str, Any]:
        config = self._base.config()
        if not self._added_tokens:
            return config
        size = {"vocab_size": self._tensors[self._embedding].shape[0]}
        return config | ({"text_config": config["text_config"] | size} if "text_config" in config else size)

    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    def end_token_ids(self, vocabulary: int) -> list[int]:
        """A tuned model often ends with a token of its own, which only its tokenizer names."""
        ends = {*self._base.end_token_ids(vocabulary), *tokenizer_files.read_end_token_ids(self._folder, vocabulary)}
        named = read_json(self._folder / "tokenizer_config.json", optional=True).get("eos_token")
        text = named.get("content") if isinstance(named, dict) else named
        added = read_json(self._folder / TOKENIZER_FILE, optional=True).get("added_tokens", [])
        return sorted(ends | {token["id"] for token in added if token["content"] == text and token["id"] < vocabulary})

    def write_tokenizer(self, folder: Path) -> None:
        if any((self._folder / name).exists() for name in (TOKENIZER_FILE, "vocab.json")):
            return tokenizer_files.write_tokenizer(self._folder, folder)
        self._base.write_tokenizer(folder)

    def generation_config(self) -> dict[str, Any]:
        return self._base.generation_config() | read_json(self._folder / GENERATION_CONFIG_FILE, optional=True)

    def write_config(self, folder: Path) -> None:
        write_json(folder / "config.json", self.config())

    def _read_changes(self) -> dict[str, Changes]:
        file = next((self._folder / name for name in ADAPTER_FILES if (self._folder / name).exists()), None)
        if file is None:
            raise StillshapeError(f"{self._folder} has an adapter's config, and no {' or '.join(ADAPTER_FILES)}.")
        changes: dict[str, Changes] = {}
        for name, tensor in list_tensors(file).items():
            if ".original_module." in name:  # what a saved module replaces
                continue
            if not ((key := _KEY.fullmatch(name)) and tensor.is_float and tensor.shape and min(tensor.shape)):
                self._refuse(f"its {name} is {tensor.dtype} {list(tensor.shape)}")
            bands = np.array_split(np.arange(tensor.shape[0]), -(-tensor.shape[0] // _ROWS_AT_ONCE))
            if not all(np.isfinite(tensor.read(rows)).all() for rows in bands):
                self._refuse(f"its {name} holds NaN or infinity, so its training probably diverged")
            changes.setdefault(key["module"], {})[key["part"]] = tensor
            if ".base_layer." in name and self._is_tied and self._target(key["module"]) == self._embedding:
                changes[key["module"]]["shared"] = tensor
        if not changes:
            self._refuse("it has no tensors")
        return changes

    def _merge_all(self, changes: dict[str, Changes]) -> None:
        of_text = {module: own for module, own in changes.items() if not _NOT_OF_TEXT.search(module)}
        for own in of_text.values():
            if "shared" in own:  # it is loaded into the one tensor that both use
                self._tensors[self._head] = own.pop("shared")
        for module, own in of_text.items():
            for part in [part for part in own if not part.startswith(("lora_", "token_adapter."))]:
                self._replace(self._target(module, part), own.pop(part))
        targets = {self._target(module) for module, own in of_text.items() if own}
        for module, own in of_text.items():
            if own:
                self._merge(module, own, head_follows=self._is_tied and self._head not in targets)

    def _replace(self, name: str, saved: Tensor) -> None:
        shape = self._require(name).shape
        if saved.shape != shape and (name not in (self._embedding, self._head) or saved.shape[1:] != shape[1:]):
            self._refuse(f"its {name} is {list(saved.shape)}, and the base's is {list(shape)}")
        self._tensors[name] = saved

    def _merge(self, module: str, own: Changes, *, head_follows: bool) -> None:
        name = self._target(module)
        base, flipped = self._require(name), any(self._stored_name(each) == name for each in self._flipped)
        if len(base.shape) != 2:
            self._refuse(f"it changes {name}, which is no matrix")
        outputs, inputs = base.shape[::-1] if flipped else base.shape
        if rows := own.pop("token_adapter.trainable_tokens_delta", None):
            self._check(name, rows, rows.shape[0], inputs)
            ids = self._settings.trained_tokens(module, rows.shape[0], outputs)
            for table in [name, self._head] if head_follows and name == self._embedding else [name]:
                self._tensors[table] = merging.with_rows(self._tensors[table], ids, rows)
        elif "lora_embedding_A" in own and not self._settings.uses_dora:
            rank = own["lora_embedding_A"].shape[0]
            by_token, by_feature = (
                self._take(name, own, "lora_embedding_A", rank, outputs),
                self._take(name, own, "lora_embedding_B", inputs, rank),
            )
            self._tensors[name] = merging.with_table_product(
                base, by_token, by_feature, self._settings.scaling(module, rank)
            )
        elif "lora_A.weight" in own:
            rank = own["lora_A.weight"].shape[0]
            right, left = (
                self._take(name, own, "lora_A.weight", rank, inputs),
                self._take(name, own, "lora_B.weight", outputs, rank),
            )
            magnitudes = self._take(name, own, "lora_magnitude_vector", outputs) if self._settings.uses_dora else None
            scaling = self._settings.scaling(module, rank)
            self._tensors[name] = merging.with_product(base, left, right, scaling, magnitudes, flipped=flipped)
            if "lora_B.bias" in own:
                bias = self._target(module, "bias")
                added = self._take(name, own, "lora_B.bias", outputs)
                self._tensors[bias] = merging.with_sum(self._require(bias), added, scaling)
        if own:
            self._refuse(f"its {module}.{min(own)} cannot be merged")

    def _take(self, name: str, own: Changes, part: str, *shape: int) -> Tensor:
        if part not in own:
            self._refuse(f"it has no {part} for {name}")
        return self._check(f"{part} for {name}", own.pop(part), *shape)

    def _check(self, name: str, tensor: Tensor, *shape: int) -> Tensor:
        if tensor.shape != shape:
            self._refuse(f"its {name} is {list(tensor.shape)}, and the base needs {list(shape)}")
        return tensor

    def _target(self, module: str, part: str = "weight") -> str:
        name = text_name(f"{module}.{part}")
        return self._aliases.get(name) or self._stored_name(name)

    def _stored_name(self, name: str) -> str:
        """A checkpoint of the bare model lacks the first component, such as "transformer."."""
        return name if name in self._tensors or name.count(".") < 2 else name.partition(".")[2]

    def _require(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._refuse(f"it changes {name}, which the base does not have")
        return self._tensors[name]

    def _refuse(self, reason: str) -> NoReturn:
        raise StillshapeError(f"The adapter in {self._folder} cannot be merged into this model: {reason}.")
