"""From the user's arguments to a model folder and the settings to run it with."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import (
    INTEGER_PRECISIONS,
    NARROW_PRECISIONS,
    PRECISIONS,
    ModelFolder,
    is_model_folder,
    open_folder,
)
from stillshape.graph_tools.exporting import export_to_cache, quantize_to_cache
from stillshape.graph_tools.foreign.onnx_export import check_fits, find_home, read_config
from stillshape.graph_tools.fused.layout import FusedLayout
from stillshape.graph_tools.gguf_names import is_gguf
from stillshape.graph_tools.onnx_files.static_graph import DEFAULT_SEQUENCE_LENGTH
from stillshape.graph_tools.source import LocalSource, ModelPath, Source, find_source
from stillshape.graph_tools.source_kinds import (
    CHECKPOINT,
    ONNX_EXPORT,
    check_length,
    may_have_codes,
    source_kind,
    source_task,
)
from stillshape.patches.pooled import Task
from stillshape.pipelines.engines import EngineType, find_engine_type
from stillshape.pipelines.engines.cache_plan import FusedOptions, longest_sequence
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.resources import check_threads, usable_cores

if TYPE_CHECKING:
    from stillshape.graph_tools.checkpoint.reader import Checkpoint

_TASKS = {
    "generate": ("a generator", "TextGenerationPipeline, or `stillshape generate`"),
    "embed": ("an embedder", "EmbeddingPipeline, or `stillshape embed`"),
    "rerank": ("a reranker", "RerankPipeline, or /v1/rerank of `stillshape serve`"),
}


def find_folder(
    model: ModelPath,
    engine_type: str,
    precision: str | None,
    sequence_length: int | None = None,
    *,
    checkpoint_precision: str | None = None,
    adapter: ModelPath | None = None,
    task: Task | None = "generate",
) -> ModelFolder:
    """The folder itself if it is converted, and otherwise its conversion in the cache.

    With no `precision`, a graph keeps its own, and a checkpoint takes `checkpoint_precision` or the engine's default.
    A quantized one keeps its codes rather than take another integer precision.
    A model that is not for `task` is refused. None takes any.
    """
    engine = find_engine_type(engine_type)
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    source = find_source(model, adapter)
    if isinstance(source, LocalSource) and is_model_folder(source.folder):
        _require_task(source, (folder := open_folder(source.folder)).manifest.task, task)
        return _at_precision(folder, engine, precision)

    _require_task(source, source_task(source), task)
    engine.require_available()  # before a long conversion
    kind, appraise = source_kind(source), _appraise if precision in NARROW_PRECISIONS else None
    has_codes = kind == CHECKPOINT and "fused" in engine.openers and may_have_codes(source)
    if kind != ONNX_EXPORT and not (has_codes and checkpoint_precision in (None, *INTEGER_PRECISIONS)):
        precision = precision or checkpoint_precision or engine.default_precision
    if kind == CHECKPOINT or "portable" not in engine.openers:
        length = None if engine.binds_length else sequence_length
        return open_folder(export_to_cache(source, next(iter(engine.openers)), precision, length, appraise))
    folder = open_folder(export_to_cache(source, "portable", None))
    if sequence_length and sequence_length > folder.manifest.max_positions:
        config = read_config(find_home(source.outline().folder))
        check_fits(config, sequence_length)  # names a sliding window
    return _at_precision(folder, engine, precision)


def find_task(model: ModelPath, adapter: ModelPath | None = None) -> Task:
    """Nothing is converted, and no weights are downloaded."""
    source = find_source(model, adapter)
    if isinstance(source, LocalSource) and is_model_folder(source.folder):
        return cast(Task, open_folder(source.folder).manifest.task)
    return source_task(source)


def _require_task(source: Source, own: Task, wanted: Task | None) -> None:
    if wanted not in (None, "generate") and not (isinstance(source, LocalSource) and is_model_folder(source.folder)):
        kind = source_kind(source)  # so that what cannot run at all says so
        if kind == ONNX_EXPORT or (own == "generate" and is_gguf(source.outline().folder)):
            raise StillshapeError(
                f"{source.name} is a GGUF file or an ONNX export, and those are opened only by TextGenerationPipeline. "
                "For an embedder or a reranker, give its Hugging Face checkpoint."
            )
    if wanted not in (None, own):
        raise StillshapeError(f"{source.name} is not {_TASKS[wanted][0]}, but {_TASKS[own][0]}. Use {_TASKS[own][1]}.")


def _appraise(folder: ModelFolder, checkpoint: "Checkpoint") -> None:
    from stillshape.pipelines.quality.appraisal import appraise_if_lossy  # only a conversion pays for the import

    appraise_if_lossy(folder, checkpoint)


def _at_precision(folder: ModelFolder, engine: EngineType, precision: str | None) -> ModelFolder:
    manifest = folder.manifest
    if precision is None or precision == manifest.precision:
        return folder
    offered = ("int8", "int4") if engine.has_kernels else ("int8",)
    if (manifest.form, manifest.precision) != ("portable", "float32"):
        raise StillshapeError(
            f"{folder.path} was exported as {manifest.precision}. For {precision}, give the original checkpoint."
        )
    if precision not in offered:
        raise StillshapeError(f"This engine runs an ONNX graph as float32 or {' or '.join(offered)}, not {precision}.")
    return open_folder(quantize_to_cache(folder, precision, on_kernels=engine.has_kernels))


def check_requests(sequence_length: int | None, threads: int | None, slots: int | None, options: object) -> None:
    """What can be refused before a long conversion."""
    for name, value in ("sequence_length", sequence_length), ("slots", slots):
        if value is not None:
            check_integer(name, value)
    if threads is not None:
        check_threads(threads)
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
    asked = sequence_length or manifest.sequence_length
    usual = manifest.max_positions if manifest.form == "fused" else min(manifest.max_positions, DEFAULT_SEQUENCE_LENGTH)
    check_length(length := int(asked or usual), longest_allowed(folder) if asked else manifest.max_positions)
    settings = EngineSettings(
        length, int(threads or usable_cores()), int(slots) if slots else None, dict(options or {})
    )
    return settings if asked else within_memory(folder, settings)


def longest_allowed(folder: ModelFolder) -> int:
    """A LongRoPE model goes past its usual limit if it is asked to."""
    long = FusedLayout.of(folder).architecture.long_positions if folder.manifest.form == "fused" else 0
    return max(folder.manifest.max_positions, long)


def within_memory(folder: ModelFolder, settings: EngineSettings) -> EngineSettings:
    """With a shorter sequence, if a fused model's cache has no memory for this one."""
    if folder.manifest.form != "fused":
        return settings
    longest = longest_sequence(FusedLayout.of(folder), settings, FusedOptions.read(folder, settings.options))
    return dataclasses.replace(settings, sequence_length=longest)
