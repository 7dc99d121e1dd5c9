"""adapter_config.json. A field that is set is one that merging honours, one that only training reads, or is refused."""

import math
import re
from pathlib import Path
from typing import NoReturn

from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.graph_tools.source_files import ADAPTER_CONFIG

# The tensors in the file show what these chose. PEFT overrides fan_in_fan_out by the kind of layer, and so do we.
_SHOWN_BY_TENSORS = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "lora_bias", "fan_in_fan_out"),
)
_OF_TRAINING = (
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config", "unsloth_fixed"),
)
_HONOURED = (
    *("peft_type", "task_type", "init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("trainable_token_indices", "ensure_weight_tying"),
)
_BASE_KEEPING_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterSettings:
    def __init__(self, folder: Path) -> None:
        self._path = folder / ADAPTER_CONFIG
        self._values = values = read_json(self._path)
        if values.get("peft_type") != "LORA":
            self.refuse("peft_type", "only LoRA can be merged")
        if values.get("task_type") not in (None, "CAUSAL_LM"):
            self.refuse("task_type", "this adapter was not trained to generate text")
        if str(values.get("init_lora_weights", True)).lower() not in _BASE_KEEPING_STARTS:
            self.refuse("init_lora_weights", "it changed the base's weights too")
        for name in sorted(values.keys() - {*_SHOWN_BY_TENSORS, *_OF_TRAINING, *_HONOURED}):
            if values[name]:
                self.refuse(name, "it may change what the adapter computes")
        self.uses_dora = bool(values.get("use_dora"))

    def scaling(self, module: str, rank: int) -> float:
        patterns = self._values.get("alpha_pattern") or {}
        try:
            chosen = [alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", module)]
        except (re.error, AttributeError):
            self.refuse("alpha_pattern", "it must give a number for each pattern of names")
        alpha = chosen[0] if chosen else self._values.get("lora_alpha", 8)
        if type(alpha) not in (int, float):
            self.refuse("alpha_pattern" if chosen else "lora_alpha", "alpha must be a number")
        return float(alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank))

    def trained_tokens(self, module: str, count: int, vocabulary: int) -> list[int]:
        """The ids of the `count` rows that the adapter replaces in this table."""
        ids = self._values.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((each for name, each in ids.items() if module.endswith(name)), next(iter(ids.values()), None))
        if not (
            isinstance(ids, list) and len(ids) == count and all(type(i) is int and 0 <= i < vocabulary for i in ids)
        ):
            self.refuse("trainable_token_indices", f"it must list {count} of the {vocabulary} token ids")
        return ids

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise StillshapeError(
            f"{self._path} has {name} = {self._values.get(name)!r:.200}, which is not supported: {reason}. "
            "Merge the adapter with PEFT, and give the result."
        )
