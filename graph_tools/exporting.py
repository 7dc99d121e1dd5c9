"""A checkpoint in, a model folder out. Also the conversions that the pipeline keeps."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stillshape import cache, patches
from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice
from stillshape.files import read_json
from stillshape.folder import Manifest, ModelFolder, write_manifest
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN
from stillshape.graph_tools.kinds import CHECKPOINT, UNPATCHED, check_length, judge, no_kernels_for
from stillshape.graph_tools.source import Source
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


def _fetch_if_convertible(source: Source, form: str, sequence_length: int | None) -> tuple[Path, str]:
    """The source's folder and its kind."""
    from stillshape.graph_tools.foreign.optimum_export import optimum_prospects, require_optimum

    folder, kind = (outline := source.outline()).folder, judge(outline)
    if kind == CHECKPOINT:
        architecture = patches.describe(read_json(folder / "config.json")).architecture
        check_length(sequence_length or 1, architecture.max_positions)
    elif kind == UNPATCHED and form == "portable":
        require_optimum(folder)
    elif kind == UNPATCHED:
        raise StillshapeError(
            f"{no_kernels_for(folder)} Others can take the portable form only (--form portable). "
            f"{optimum_prospects(folder)}"
        )
    elif form != "portable":
        raise StillshapeError(
            f"{folder} holds an ONNX export, not a checkpoint. "
            "It can take the portable form only (--form portable), by `stillshape rewrite`."
        )
    return source.fetch(), kind


def write_folder(source: Source, folder: Path, form: str, precision: str | None, sequence_length: int | None) -> None:
    origin, kind = _fetch_if_convertible(source, form, sequence_length)
    if kind != CHECKPOINT:
        from stillshape.graph_tools.foreign.importing import write_imported

        return write_imported(origin, source.name, folder, precision, sequence_length)
    write_manifest(folder, write_checkpoint(_open(origin, source.name), folder, form, precision, sequence_length))


def write_checkpoint(
    checkpoint: "Checkpoint", folder: Path, form: str, precision: str | None, sequence_length: int | None
) -> Manifest:
    """Writes all but the manifest. With no `precision`, codes are kept, and floats take the form's default."""
    writer = find_writer(form)
    precision = precision or writer.DEFAULT_PRECISION
    checkpoint.reader.write_tokenizer(folder)
    details = writer.write(checkpoint, folder, precision, sequence_length)
    return _manifest(checkpoint, form, precision, sequence_length, details)


def write_compressed(
    source: Source, folder: Path, form: str, sequence_length: int | None, options: "CompressionOptions"
) -> tuple[Manifest, "Checkpoint", "Array"]:
    """Returns the manifest, not yet written, the checkpoint, and windows of text that the weights did not see."""
    from stillshape.graph_tools.compression.calibration import cut_windows
    from stillshape.graph_tools.compression.compressor import Compressor

    if (kind := judge(outline := source.outline())) != CHECKPOINT:
        cause = no_kernels_for(outline.folder) if kind == UNPATCHED else f"{outline.folder} holds an ONNX export."
        raise StillshapeError(f"Calibration needs a checkpoint of a supported architecture. {cause}")
    checkpoint = _open(_fetch_if_convertible(source, form, sequence_length)[0], source.name)
    checkpoint.reader.write_tokenizer(folder)
    windows = cut_windows(options.corpus, folder, checkpoint.architecture)
    compressor = Compressor(checkpoint, windows.fitted, options)
    details = find_writer(form).write(checkpoint, folder, options.precision, sequence_length, compressor)
    details["calibration"] = {"tokens": windows.fitted.size, "pruning": options.sparsity and str(options.sparsity)}
    return _manifest(checkpoint, form, options.precision, sequence_length, details), checkpoint, windows.held_out


def _open(origin: Path, name: str) -> "Checkpoint":
    from stillshape.graph_tools.checkpoint.reader import Checkpoint

    return Checkpoint(origin, name)


def _manifest(
    checkpoint: "Checkpoint", form: str, precision: str, sequence_length: int | None, details: dict[str, Any]
) -> Manifest:
    architecture = checkpoint.architecture
    return Manifest(
        form=form,
        precision=precision,
        source=checkpoint.name,
        vocabulary=architecture.vocabulary,
        max_positions=architecture.max_positions,
        sequence_length=sequence_length,
        end_token_ids=checkpoint.reader.end_token_ids(architecture.vocabulary),
        details=details,
        format_version=architecture.format_version if "architecture" in details else 1,
    )
