"""Getting a fused folder's graph and weights, ready for a session."""

import contextlib
import mmap
from pathlib import Path

from stillshape import cache
from stillshape.errors import StillshapeError
from stillshape.files import read_bytes
from stillshape.folder import ModelFolder
from stillshape.graph_tools.fused.layout import GRAPH_FILE, GRAPH_VERSION, WEIGHTS_FILE, FusedLayout, checksum


def read_graph(folder: ModelFolder, layout: FusedLayout) -> bytes:
    """The folder's own graph, unless it is of another version or lacks an assistant. Then one is derived and cached."""
    record = folder.manifest.details.get("graph")
    is_current = isinstance(record, dict) and record.get("operators") == GRAPH_VERSION
    if record and is_current and not layout.assistant and (folder.path / GRAPH_FILE).exists():
        graph = read_bytes(folder.require(GRAPH_FILE))
        if checksum(graph) != record.get("checksum"):
            raise StillshapeError(
                f"{folder.path / GRAPH_FILE} is truncated or damaged. Delete that file, and it will be rebuilt."
            )
        return graph

    def rebuild(entry: Path) -> None:
        from stillshape.graph_tools.fused.graph import build_graph

        try:
            graph = build_graph(layout)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise StillshapeError(f"The manifest of {folder.path} is damaged: {error!r}.") from None
        (entry / GRAPH_FILE).write_bytes(graph)

    key = [
        folder.manifest.details["checksum"],
        GRAPH_VERSION,
        *([layout.assistant.to_json()["checksum"]] if layout.assistant else []),
    ]
    return read_bytes(cache.cached(f"{folder.manifest.source}-graph", key, rebuild) / GRAPH_FILE)


def map_weights(folder: ModelFolder, layout: FusedLayout) -> mmap.mmap:
    """Read-only, so that every process shares one copy."""
    path = folder.require(WEIGHTS_FILE)
    try:
        if (size := path.stat().st_size) != layout.weights_bytes:
            raise StillshapeError(
                f"{path} is truncated or damaged: it has {size} bytes, not {layout.weights_bytes}. "
                "Export the model again."
            )
        with path.open("rb") as file:
            weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise StillshapeError(f"Cannot read {path}: {error.strerror}.") from None
    with contextlib.suppress(AttributeError, OSError):  # fewer address translations, where the file system allows
        weights.madvise(mmap.MADV_HUGEPAGE)
    return weights
