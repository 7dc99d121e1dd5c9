"""A checkpoint in, a model folder out. Also the conversions that the pipeline keeps."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stillshape import cache, patches
from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice
from stillshape.files import read_json
from stillshape.folder import Manifest, ModelFolder, is_model_folder, write_manifest
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN
from stillshape.graph_tools.source import LocalSource, Outline, Source, require_config
from stillshape.identity import folder_identity

if TYPE_CHECKING:  # opening a converted model must not pay for these
    from stillshape.arrays import Array
    from stillshape.graph_tools.checkpoint.reader import Checkpoint
    from stillshape.graph_tools.compression.options import CompressionOptions

# A writer module has DEFAULT_PRECISION and write(checkpoint, folder, precision, sequence_length) -> manifest details.
# Where the form can be calibrated, a Compressor may follow those arguments.
_WRITERS = {
    "fused": "stillshape.graph_tools.fused.writer",
    "portable": "stillshape.graph_tools.portable.writer",
    "coreml": "stillshape.graph_tools.coreml.writer",
}
# The kinds of source. Only the first can be written in every form; the others become portable folders.
CHECKPOINT, UNPATCHED, ONNX_EXPORT = "checkpoint", "checkpoint of another architecture", "ONNX export"


def find_writer(form: str) -> ModuleType:
    return importlib.import_module(_WRITERS[check_choice("form", form, _WRITERS)])


def export_to_cache(source: Source, form: str, precision: str | None, sequence_length: int | None = None) -> Path:
    """The converted model, converting only if this source has not been with these options.

    `precision` may be None for a source that is not a `CHECKPOINT`: its graph keeps its own.
    """

    def convert(folder: Path) -> None:
        _fetch_if_convertible(source, form, sequence_length)
        notice(f"converting {source.name} to {precision or 'static shapes'}, once, into {cache.cache_root()}")
        write_folder(source, folder, form, precision, sequence_length)
        if source.identity() != identity:
            raise StillshapeError(f"{source.name} changed while it was being converted. Try again when it is whole.")

    identity = source.identity()
    key = [identity, form, precision, *([sequence_length] if sequence_length else [])]
    return cache.cached(f"{source.name}-{precision or 'static'}", key, convert)


def quantize_to_cache(portable: ModelFolder, precision: str, *, on_kernels: bool) -> Path:
    """A float32 portable folder's copy at this precision: on our kernels, or in standard operators."""
    name = portable.manifest.source

    def convert(folder: Path) -> None:
        from stillshape.graph_tools.portable.quantizing import write_quantized

        notice(f"converting {name} to {precision}, once, into {cache.cache_root()}")
        write_quantized(portable, folder, precision, on_kernels=on_kernels)

    key = [
        folder_identity(portable),
        portable.manifest.max_positions,
        portable.manifest.sequence_length,
        precision,
        OPERATOR_DOMAIN if on_kernels else None,
    ]
    return cache.cached(f"{name}-{precision}", key, convert)


def source_kind(source: Source) -> str:
    """A hub model's is remembered, so that its conversion still opens when its download has been deleted."""
    if isinstance(source, LocalSource):
        return _judge(source.outline())
    key = ["kind", source.identity(), patches.MODEL_TYPES, cache.CONVERTER_REVISION]
    if (kind := cache.recall(key)) is None:
        cache.remember(key, kind := _judge(source.outline()))
    return kind


def no_kernels_for(checkpoint: Path) -> str:
    name = read_json(checkpoint / "config.json").get("model_type")
    supported = ", ".join(patches.MODEL_TYPES)
    return f"The architecture {name!r} is not supported by Stillshape's kernels, which run {supported}."


def check_length(sequence_length: int, max_positions: int) -> None:
    if sequence_length > max_positions:
        raise StillshapeError(
            f"sequence_length {sequence_length} is past this model's limit of {max_positions} positions."
        )


def _judge(outline: Outline) -> str:
    """The kind of source, or its refusal. Neither needs the weights, which may be a long download."""
    folder = outline.folder
    if is_model_folder(folder):
        raise StillshapeError(f"{folder} is already converted. Export from the original checkpoint.")
    if outline.has_onnx and not outline.has_checkpoint:
        return ONNX_EXPORT
    require_config(folder)
    if (folder / "adapter_config.json").exists():
        raise StillshapeError(
            f"{folder} holds an adapter (adapter_config.json) beside its model, and adapters are not supported. "
            "Merge it into the model first, or move it away to run the model without it."
        )
    config = read_json(folder / "config.json")
    generates = any(name in str(config.get("architectures")) for name in ("ForCausalLM", "LMHeadModel"))
    if generates and not (patches.has_patch(config) or config.get("auto_map")):
        return UNPATCHED
    patches.describe(config)
    return CHECKPOINT


def _fetch_if_convertible(source: Source, form: str, sequence_length: int | None) -> tuple[Path, str]:
    """The source's folder and its kind."""
    from stillshape.graph_tools.portable.optimum_export import require_optimum

    folder, kind = (outline := source.outline()).folder, _judge(outline)
    if kind == CHECKPOINT:
        architecture = patches.describe(read_json(folder / "config.json")).architecture
        check_length(sequence_length or 1, architecture.max_positions)
    elif form != "portable":
        cause = no_kernels_for(folder) if kind == UNPATCHED else f"{folder} holds an ONNX export, not a checkpoint."
        remedy = "which the optimum extra exports" if kind == UNPATCHED else "by `stillshape rewrite`"
        raise StillshapeError(f"{cause} It can take the portable form only (--form portable), {remedy}.")
    elif kind == UNPATCHED:
        require_optimum(folder)
    return source.fetch(), kind


def write_folder(source: Source, folder: Path, form: str, precision: str | None, sequence_length: int | None) -> None:
    origin, kind = _fetch_if_convertible(source, form, sequence_length)
    if kind != CHECKPOINT:
        from stillshape.graph_tools.portable.importing import write_imported

        return write_imported(origin, source.name, folder, precision, sequence_length)
    assert precision
    checkpoint = _begin(origin, source.name, folder)
    details = find_writer(form).write(checkpoint, folder, precision, sequence_length)
    _finish(checkpoint, folder, form, precision, sequence_length, details)


def write_compressed(
    source: Source, folder: Path, form: str, sequence_length: int | None, options: "CompressionOptions"
) -> tuple["Checkpoint", "Array"]:
    """Returns the checkpoint, and windows of calibration text that the weights were not fitted to."""
    from stillshape.graph_tools.compression.calibration import cut_windows
    from stillshape.graph_tools.compression.compressor import Compressor

    if (kind := _judge(outline := source.outline())) != CHECKPOINT:
        cause = no_kernels_for(outline.folder) if kind == UNPATCHED else f"{outline.folder} holds an ONNX export."
        raise StillshapeError(f"Calibration needs a checkpoint of a supported architecture. {cause}")
    checkpoint = _begin(_fetch_if_convertible(source, form, sequence_length)[0], source.name, folder)
    windows = cut_windows(options.corpus, folder, checkpoint.architecture)
    compressor = Compressor(checkpoint, windows.fitted, options)
    details = find_writer(form).write(checkpoint, folder, options.precision, sequence_length, compressor)
    details["calibration"] = {"tokens": windows.fitted.size, "pruning": options.sparsity and str(options.sparsity)}
    _finish(checkpoint, folder, form, options.precision, sequence_length, details)
    return checkpoint, windows.held_out


def _begin(origin: Path, name: str, folder: Path) -> "Checkpoint":
    from stillshape.graph_tools.checkpoint.reader import Checkpoint
    from stillshape.graph_tools.checkpoint.tokenizer_files import write_tokenizer

    checkpoint = Checkpoint(origin, name)
    write_tokenizer(origin, folder)
    return checkpoint


def _finish(
    checkpoint: "Checkpoint",
    folder: Path,
    form: str,
    precision: str,
    sequence_length: int | None,
    details: dict[str, Any],
) -> None:
    from stillshape.graph_tools.checkpoint.tokenizer_files import read_end_token_ids

    architecture = checkpoint.architecture
    manifest = Manifest(
        form=form,
        precision=precision,
        source=checkpoint.name,
        vocabulary=architecture.vocabulary,
        max_positions=architecture.max_positions,
        sequence_length=sequence_length,
        end_token_ids=read_end_token_ids(checkpoint.folder, architecture.vocabulary),
        details=details,
    )
    write_manifest(folder, manifest)
