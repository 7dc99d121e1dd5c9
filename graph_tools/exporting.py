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
from stillshape.graph_tools.source import LocalSource, Source, has_checkpoint, has_onnx, require_config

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
CHECKPOINT, UNPATCHED, ONNX_EXPORT = "checkpoint", "checkpoint with no patch", "ONNX export"


def find_writer(form: str) -> ModuleType:
    return importlib.import_module(_WRITERS[check_choice("form", form, _WRITERS)])


def export_to_cache(source: Source, form: str, precision: str | None, sequence_length: int | None = None) -> Path:
    """The converted model, converting only if this source has not been with these options.

    `precision` may be None for a source that is not a `CHECKPOINT`: its graph keeps its own.
    """

    def convert(folder: Path) -> None:
        notice(f"converting {source.name} to {precision or 'static shapes'}, once, into {cache.cache_root()}")
        write_folder(source, folder, form, precision, sequence_length)

    key = [source.identity(), form, precision, *([sequence_length] if sequence_length else [])]
    return cache.cached(f"{source.name}-{precision or 'static'}", key, convert)


def quantize_to_cache(portable: ModelFolder, precision: str, *, on_kernels: bool) -> Path:
    """A float32 portable folder's copy at this precision: on our kernels, or in standard operators."""
    name = portable.manifest.source

    def convert(folder: Path) -> None:
        from stillshape.graph_tools.portable.quantizing import write_quantized

        notice(f"converting {name} to {precision}, once, into {cache.cache_root()}")
        write_quantized(portable, folder, precision, on_kernels=on_kernels)

    key = [LocalSource(portable.path).identity(), precision, OPERATOR_DOMAIN if on_kernels else None]
    return cache.cached(f"{name}-{precision}", key, convert)


def source_kind(source: Source) -> str:
    """Remembered, so that a hub model's conversion still opens when its download has been deleted."""
    key = ["kind", source.identity(), patches.MODEL_TYPES]
    if (kind := cache.recall(key)) is None:
        cache.remember(key, kind := _kind_of(source.fetch()))
    return kind


def missing_patch(checkpoint: Path) -> str:
    name = read_json(checkpoint / "config.json").get("model_type")
    return f"The architecture {name!r} is not supported by a patch. Supported: {', '.join(patches.MODEL_TYPES)}."


def check_length(sequence_length: int, max_positions: int) -> None:
    if sequence_length > max_positions:
        raise StillshapeError(
            f"sequence_length {sequence_length} is past this model's limit of {max_positions} positions."
        )


def _kind_of(origin: Path) -> str:
    """Whatever is neither of the others counts as a checkpoint, whose reader says what is wrong with it."""
    if not has_checkpoint(origin):
        return ONNX_EXPORT if has_onnx(origin) else CHECKPOINT
    config = read_json(origin / "config.json", optional=True)
    generates = any(name in str(config.get("architectures")) for name in ("ForCausalLM", "LMHeadModel"))
    return UNPATCHED if generates and not (patches.has_patch(config) or config.get("auto_map")) else CHECKPOINT


def write_folder(source: Source, folder: Path, form: str, precision: str | None, sequence_length: int | None) -> None:
    origin = _fetch(source)
    if (kind := _kind_of(origin)) != CHECKPOINT:
        if form != "portable":
            cause = missing_patch(origin) if kind == UNPATCHED else f"{origin} holds an ONNX export, not a checkpoint."
            remedy = "which the optimum extra exports" if kind == UNPATCHED else "by `stillshape rewrite`"
            raise StillshapeError(f"{cause} It can take the portable form only (--form portable), {remedy}.")
        from stillshape.graph_tools.portable.importing import write_imported

        return write_imported(origin, source.name, folder, precision, sequence_length)
    assert precision
    checkpoint = _begin(origin, source.name, folder, sequence_length)
    details = find_writer(form).write(checkpoint, folder, precision, sequence_length)
    _finish(checkpoint, folder, form, precision, sequence_length, details)


def write_compressed(
    source: Source, folder: Path, form: str, sequence_length: int | None, options: "CompressionOptions"
) -> tuple["Checkpoint", "Array"]:
    """Returns the checkpoint, and windows of calibration text that the weights were not fitted to."""
    from stillshape.graph_tools.compression.calibration import cut_windows
    from stillshape.graph_tools.compression.compressor import Compressor

    if (kind := _kind_of(origin := _fetch(source))) != CHECKPOINT:
        cause = missing_patch(origin) if kind == UNPATCHED else f"{origin} holds an ONNX export."
        raise StillshapeError(f"Calibration needs a checkpoint of a supported architecture. {cause}")
    checkpoint = _begin(origin, source.name, folder, sequence_length)
    windows = cut_windows(options.corpus, folder, checkpoint.architecture)
    compressor = Compressor(checkpoint, windows.fitted, options)
    details = find_writer(form).write(checkpoint, folder, options.precision, sequence_length, compressor)
    details["calibration"] = {"tokens": windows.fitted.size, "pruning": options.sparsity and str(options.sparsity)}
    _finish(checkpoint, folder, form, options.precision, sequence_length, details)
    return checkpoint, windows.held_out


def _fetch(source: Source) -> Path:
    origin = source.fetch()
    if is_model_folder(origin):
        raise StillshapeError(f"{origin} is already converted. Export from the original checkpoint.")
    return origin


def _begin(origin: Path, name: str, folder: Path, sequence_length: int | None) -> "Checkpoint":
    from stillshape.graph_tools.checkpoint.reader import Checkpoint
    from stillshape.graph_tools.checkpoint.tokenizer_files import write_tokenizer

    require_config(origin)
    checkpoint = Checkpoint(origin, name)
    check_length(sequence_length or 1, checkpoint.architecture.max_positions)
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
