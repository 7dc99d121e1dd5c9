"""genai_config.json, which ONNX Runtime GenAI's folders have in place of config.json. Nothing here imports onnx."""

from pathlib import Path
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.files import read_json

GENAI_CONFIG_FILE = "genai_config.json"
_EXPORTER = "ONNX Runtime GenAI"
_SAMPLING_FIELDS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


def is_genai(config: dict[str, Any]) -> bool:
    return config.get("exporter") == _EXPORTER


def read_genai_config(home: Path) -> dict[str, Any]:
    """What it says of the model, under transformers' names. Only the graph knows the rest."""
    path = home / GENAI_CONFIG_FILE
    model = read_json(path).get("model")
    decoder = model.get("decoder") if isinstance(model, dict) else None
    if not isinstance(model, dict) or not isinstance(decoder, dict):
        raise StillshapeError(f"{path} describes no decoder: it has no model.decoder.")
    if decoder.get("pipeline"):
        raise StillshapeError(f"{path} splits the decoder into a pipeline of graphs. Build the model for the CPU.")
    file, ends = decoder.get("filename", "model.onnx"), model.get("eos_token_id", [])
    ends = ends if isinstance(ends, list) else [ends]
    if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
        raise StillshapeError(f"{path} names the graph {file!r}, which is not a file in its folder.")
    if not all(type(token) is int for token in ends):
        raise StillshapeError(f"{path} has eos_token_id = {model['eos_token_id']!r}, which is not token ids.")

    def count(fields: dict[str, Any], name: str) -> int:
        if type(value := fields.get(name)) is not int or not 0 < value < 2**31:
            raise StillshapeError(f"{path} has {name} = {value!r}, which is not a positive integer.")
        return value

    return {
        "exporter": _EXPORTER,
        "graph_file": file,
        "model_type": str(model.get("type")),
        "max_position_embeddings": count(model, "context_length"),
        "head_dim": count(decoder, "head_size"),
        "eos_token_id": ends,
    }


def read_search_settings(home: Path) -> dict[str, Any]:
    """Its sampling settings, which have transformers' names."""
    search = read_json(path := home / GENAI_CONFIG_FILE).get("search", {})
    if not isinstance(search, dict):
        raise StillshapeError(f"{path} has search = {search!r:.80}, which is not a set of settings.")
    settings = {name: search[name] for name in _SAMPLING_FIELDS if search.get(name) is not None}
    if settings.get("top_k") == 1 and not settings.get("do_sample"):
        del settings["top_k"]  # it only repeats that the default is greedy, and would keep every call from sampling
    if settings.get("top_p") == 0:  # GenAI's way of turning it off
        del settings["top_p"]
    return settings
