"""From the user's arguments to a model folder and the settings to run it with."""

from collections.abc import Mapping
from typing import Any

from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import PRECISIONS, ModelFolder, is_model_folder, open_folder
from stillshape.graph_tools.exporting import check_length, export_to_cache
from stillshape.graph_tools.source import LocalSource, ModelPath, find_source
from stillshape.pipelines.engines import find_engine_type
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.resources import usable_cores

_LONGEST_DEFAULT_LENGTH = 2048
_MOST_THREADS = 1024


def find_folder(model: ModelPath, engine_type: str, precision: str | None) -> ModelFolder:
    """The folder itself if it is converted, and otherwise its conversion in the cache."""
    engine = find_engine_type(engine_type)
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    source = find_source(model)
    if not (isinstance(source, LocalSource) and is_model_folder(source.folder)):
        return open_folder(export_to_cache(source, next(iter(engine.classes)), precision or engine.default_precision))
    folder = open_folder(source.folder)
    if precision not in (None, folder.manifest.precision):
        raise StillshapeError(
            f"{folder.path} was exported as {folder.manifest.precision}. For {precision}, give the original checkpoint."
        )
    return folder


def check_requests(sequence_length: int | None, threads: int | None, slots: int | None, options: object) -> None:
    """What can be refused before a long conversion."""
    for name, value in ("sequence_length", sequence_length), ("num_threads", threads), ("slots", slots):
        if value is not None:
            check_integer(name, value)
    if threads and threads > _MOST_THREADS:
        raise StillshapeError(f"num_threads {threads} is past the limit of {_MOST_THREADS}.")
    if not isinstance(options, Mapping | None):
        raise StillshapeError(f"engine_options must be a dict, not {options!r}.")


def choose_settings(
    folder: ModelFolder,
    sequence_length: int | None = None,
    threads: int | None = None,
    slots: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> EngineSettings:
    manifest = folder.manifest
    length = int(sequence_length or manifest.sequence_length or min(manifest.max_positions, _LONGEST_DEFAULT_LENGTH))
    check_length(length, manifest.max_positions)
    return EngineSettings(length, int(threads or usable_cores()), int(slots) if slots else None, dict(options or {}))
