"""The generation_config.json that a GGUF file's metadata stands for."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.errors import StillshapeError

_NAMES = {  # under general.sampling, and in transformers
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"


def read_sampling(path: Path, metadata: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, name in _NAMES.items():
        if (value := metadata.get(f"general.sampling.{key}")) is None:
            continue
        if type(value) not in (int, float) or not math.isfinite(value):
            raise StillshapeError(f"{path} is damaged: general.sampling.{key} is {value!r:.80}, and not a number.")
        # llama.cpp turns top_k off with any count below 1. Floats are float32, in which 0.95 reads as 0.949999988.
        settings[name] = max(int(value), 0) if name == "top_k" else float(str(np.float32(value)))
    if metadata.get("general.sampling.penalty_last_n") == 0:  # the penalty covers no token
        settings.pop("repetition_penalty", None)
    suppressed = metadata.get(_SUPPRESSED, [])
    if not isinstance(suppressed, list) or not all(type(token) is int for token in suppressed):
        raise StillshapeError(f"{path} is damaged: {_SUPPRESSED} is {suppressed!r:.80}, and not token ids.")
    if tokens := [token for token in suppressed if 0 <= token < vocabulary]:
        settings["suppress_tokens"] = tokens
    return settings
