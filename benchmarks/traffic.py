"""The bytes that one token's step reads. With many cores, they decide decode speed."""

from pathlib import Path

from stillshape import StillshapeError
from stillshape.folder import is_model_folder, open_folder
from stillshape.graph_tools.checkpoint.gguf_files.header import read_header
from stillshape.graph_tools.fused.layout import FusedLayout
from stillshape.pipelines.engines.cache_layout import plan_places


def bytes_per_token(model: Path, weights: Path) -> int:
    """Without the tables that are only looked up, and the experts that are not chosen.

    That is known of our fused folders and of llama.cpp's own types. Of anything else it is the size of the weights.
    """
    if is_model_folder(model) and (folder := open_folder(model)).manifest.form == "fused":
        return FusedLayout.of(folder).bytes_per_token
    try:
        return _of_gguf(model) if model.suffix == ".gguf" else weights.stat().st_size
    except StillshapeError:
        return weights.stat().st_size


def cache_bytes(folder: Path, tokens: int, precision: str = "int16") -> int:
    """What a step reads of the cache after so many tokens, for a fused model with no windows."""
    places = plan_places(FusedLayout.of(open_folder(folder)).architecture, tokens, 1, precision)
    return tokens * sum(place.position_bytes for place in places)


def _of_gguf(file: Path) -> int:
    header = read_header(file)
    entries, prefix = (
        sorted(header.entries.values(), key=lambda entry: entry.offset),
        header.metadata["general.architecture"],
    )
    chosen = header.metadata.get(f"{prefix}.expert_used_count", 1) / (
        header.metadata.get(f"{prefix}.expert_count") or 1
    )
    looked_up = {"position_embd.weight", "per_layer_token_embd.weight"}
    looked_up |= {"token_embd.weight"} if "output.weight" in header.entries else set()
    ends = [*(entry.offset for entry in entries[1:]), file.stat().st_size]
    shares = (0 if entry.name in looked_up else chosen if "_exps." in entry.name else 1 for entry in entries)
    return round(sum((end - entry.offset) * share for entry, end, share in zip(entries, ends, shares, strict=True)))
