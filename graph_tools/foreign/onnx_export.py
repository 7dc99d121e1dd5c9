"""Finding the decoder in a folder that an exporter wrote, and its limits. Nothing here imports onnx."""

import contextlib
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.files import read_json
from stillshape.graph_tools.checkpoint.generation_config import read_generation_config
from stillshape.graph_tools.foreign.genai_config import (
    GENAI_CONFIG_FILE,
    is_genai,
    read_genai_config,
    read_search_settings,
)
from stillshape.graph_tools.foreign.transformers_4 import check_rope_was_read
from stillshape.graph_tools.onnx_files import wire
from stillshape.graph_tools.source_files import DECODER_FILES, ONNX_FOLDERS, require_config
from stillshape.graph_tools.source_kinds import check_length

_LIMIT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length", "n_ctx")
_WINDOW_FIELDS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")
_CONFIGS = (GENAI_CONFIG_FILE, "config.json")
_UNLIMITED = 1 << 20


@dataclass(frozen=True)
class OnnxExport:
    graph: Path
    home: Path  # the folder with the config and the tokenizer
    config: dict[str, Any]  # from `read_config`

    def end_token_ids(self, vocabulary: int) -> list[int]:
        if is_genai(self.config):
            return sorted({token for token in self.config["eos_token_id"] if 0 <= token < vocabulary})
        from stillshape.graph_tools.checkpoint.tokenizer_files import read_end_token_ids

        return read_end_token_ids(self.home, vocabulary)

    def generation_config(self) -> dict[str, Any]:
        settings = read_generation_config(self.home)
        if is_genai(self.config) and (search := read_search_settings(self.home)):
            return settings | search | {"eos_token_id": self.config["eos_token_id"]}
        return settings


def read_config(home: Path, *, optional: bool = False) -> dict[str, Any]:
    """A GenAI folder may hold its checkpoint's config.json too, but its own runtime never reads that."""
    if (home / GENAI_CONFIG_FILE).exists():
        return read_genai_config(home)
    return read_json(home / "config.json", optional=optional)


def max_positions(config: dict[str, Any]) -> int:
    declared = next(iter(_counts(config, _LIMIT_FIELDS)), _UNLIMITED)
    return min(declared, _short_rotation_limit(config) or declared)


def _short_rotation_limit(config: dict[str, Any]) -> int | None:
    """LongRoPE changes its frequencies past the original length, and a traced graph holds only those before it.

    It is told by its factors, since Phi-3's configs have named it longrope, su and yarn.
    """
    for rope in map(config.get, ("rope_scaling", "rope_parameters")):
        if isinstance(rope, dict) and "long_factor" in rope:
            field = ("original_max_position_embeddings",)
            return next(iter(_counts(config, field) + _counts(rope, field)), None)
    return None


def head_size(config: dict[str, Any]) -> int | None:
    sizes = _counts(config, ("hidden_size", "num_attention_heads"))
    return next(iter(_counts(config, ("head_dim",))), sizes[0] // sizes[1] if len(sizes) == 2 else None)


def sliding_window(config: dict[str, Any]) -> int | None:
    """How far back some layer sees, if not to the start."""
    layers = config.get("layer_types") or config.get("attention_layers")
    all_full = isinstance(layers, list) and all(kind in ("full_attention", "global") for kind in layers)
    if all_full or config.get("use_sliding_window") is False:
        return None
    return min(_counts(config, _WINDOW_FIELDS), default=None)


def check_fits(config: dict[str, Any], sequence_length: int) -> None:
    if (original := _short_rotation_limit(config)) and sequence_length > original:
        raise StillshapeError(
            f"This model's LongRoPE changes its rotation past {original} positions, which an ONNX graph with a cache "
            f"cannot follow. Use a sequence_length of at most {original}."
        )
    check_length(sequence_length, max_positions(config))
    if (window := sliding_window(config)) and sequence_length > window:
        raise StillshapeError(
            f"This model attends through a sliding window of {window} positions, which its ONNX graph measures in "
            f"buffer slots, so padding would hide real tokens. Use a sequence_length of at most {window}, or give "
            "Stillshape the original checkpoint if its architecture is supported."
        )


def _counts(config: dict[str, Any], fields: tuple[str, ...]) -> list[int]:
    return [value for value in map(config.get, fields) if type(value) is int and 0 < value < 2**31]


def find_graph(folder: Path) -> Path | None:
    """The first of the usual files that has a cache, else any of them, else a folder's only ONNX file."""
    places = [folder / name for name in ONNX_FOLDERS]
    for place in places:
        if (place / GENAI_CONFIG_FILE).exists():
            if not (named := Path(place, read_genai_config(place)["graph_file"])).is_file():
                raise StillshapeError(f"{place / GENAI_CONFIG_FILE} names the graph {named.name}, which is missing.")
            return named
    found = [place / name for place in places for name in DECODER_FILES if (place / name).is_file()]
    if found:
        return next((path for path in found if _has_cache(path)), found[0])
    others = sorted(path for place in places for path in place.glob("*.onnx"))
    if len(others) > 1:
        raise StillshapeError(
            f"{folder} holds several ONNX files ({', '.join(path.name for path in others[:3])}) and none of "
            f"{', '.join(DECODER_FILES)}. Put the decoder in a folder of its own, with config.json."
        )
    return others[0] if others else None


def open_export(folder: Path) -> OnnxExport:
    graph = find_graph(folder)
    if graph is None:
        raise StillshapeError(
            f"{folder} holds no ONNX file. For a checkpoint, use `stillshape export --form portable`."
        )
    home = find_home(folder)
    if not (home / GENAI_CONFIG_FILE).exists():
        require_config(home)
    check_rope_was_read(config := read_config(home))
    return OnnxExport(graph, home, config)


def find_home(folder: Path) -> Path:
    """Hub repositories keep config.json and the tokenizer either beside the graph or above its folder."""
    above = [folder.parent] if folder.name in ONNX_FOLDERS else []
    places = [*(folder / name for name in ONNX_FOLDERS), *above]
    return next((place for place in places if any((place / name).exists() for name in _CONFIGS)), folder)


def _has_cache(path: Path) -> bool:
    """An unreadable file counts, so that it is the one reported."""
    with (
        contextlib.suppress(OSError, ValueError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
    ):
        inputs = wire.Message.of(mapped).child(wire.MODEL_GRAPH).children(wire.GRAPH_INPUT)
        return any("past" in port.child(1).text() for port in inputs)
    return True
