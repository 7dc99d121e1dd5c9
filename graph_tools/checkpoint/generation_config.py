"""Carrying a source's own generation settings into a model folder, under transformers' names."""

from pathlib import Path
from typing import Any

from stillshape.files import read_json, write_json
from stillshape.folder import GENERATION_CONFIG_FILE

_SAMPLING_FIELDS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def read_generation_config(source: Path) -> dict[str, Any]:
    """As in transformers, config.json counts only where there is no such file, and its outer fields come first."""
    if (source / GENERATION_CONFIG_FILE).exists():
        return read_json(source / GENERATION_CONFIG_FILE)
    config = read_json(source / "config.json", optional=True)
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    given = inner | {name: value for name, value in config.items() if value is not None}
    settings = {name: given[name] for name in (*_SAMPLING_FIELDS, *_TOKEN_FIELDS) if given.get(name) is not None}
    return settings if settings.keys() & _SAMPLING_FIELDS else {}


def write_generation_config(settings: dict[str, Any], folder: Path) -> None:
    if settings:
        write_json(folder / GENERATION_CONFIG_FILE, settings)
