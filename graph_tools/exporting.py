"""A checkpoint in, a model folder out. Also the conversions that the pipeline keeps."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stillshape import cache, patches
from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice
from stillshape.files import read_json
from stillshape.folder import GENERATION_CONFIG_FILE, NARROW_PRECISIONS, Manifest, ModelFolder, write_manifest
from stillshape.graph_tools.checkpoint.generation_config import write_generation_config
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN, describe_codes
from stillshape.graph_tools.gguf_names import is_gguf
from stillshape.graph_tools.sentence_files import read_task
from stillshape.graph_tools.source import AdaptedSource, Source
from stillshape.graph_tools.source_kinds import CHECKPOINT, UNPATCHED, check_length, classify, describe_unsupported
from stillshape.identity import folder_identity
from stillshape.parallel import working_threads

if TYPE_CHECKING:  # opening a converted model must not pay for these
    from stillshape.arrays import Array
    from stillshape.graph_tools.checkpoint.reader import Checkpoint
    from stillshape.graph_tools.compression.options import CompressionOptions
    from stillshape.graph_tools.compression.progress import Progress

# Given a written folder and its source, it may add to the manifest's details.
Appraise = Callable[[ModelFolder, "Checkpoint"], None]

# A writer module has DEFAULT_PRECISION and write(checkpoint, folder, precision, sequence_length) -> manifest details.
# Where the form can be calibrated, a Compressor may follow those arguments.
# The details may have `checksums`, of files that were hashed as they were written.
_WRITERS = {
    "fused": "stillshape.graph_tools.fused.writer",
    "portable": "stillshape.graph_tools.portable.writer",
    "coreml": "stillshape.graph_tools.coreml.writer",
}
_TO_KEEP_CODES = "The fused form with no precision given keeps its codes"


def find_writer(form: str) -> ModuleType:
    return importlib.import_module(_WRITERS[check_choice("form", form, _WRITERS)])


def export_to_cache(
    source: Source,
    form: str,
    precision: str | None,
    sequence_length: int | None = None,
    appraise: Appraise | None = None,
) -> Path:
    """The converted model, converting only if this source has not been with these options.

    With no `precision`, a graph keeps its own, and a quantized checkpoint its codes.
    """
    keeps_codes = precision is None and form == "fused"

    def convert(folder: Path) -> None:
        _fetch_if_convertible(source, form, sequence_length)
        goal = "the fused form" if keeps_codes else precision or "static shapes"
        notice(f"converting {source.name} to {goal}, once, into {cache.cache_root()}")
        write_folder(source, folder, form, precision, sequence_length, appraise)
        if source.identity() != identity:
            raise StillshapeError(f"{source.name} changed while it was being converted. Try again when it is whole.")

    identity = source.identity()
    key = [identity, form, precision, *([sequence_length] if sequence_length else [])]
    return cache.cached(f"{source.name}-{'kept' if keeps_codes else precision or 'static'}", key, convert)


def quantize_to_cache(portable: ModelFolder, precision: str, *, on_kernels: bool) -> Path:
    """A float32 portable folder's copy at this precision: on our kernels, or in standard operators."""
    name = portable.manifest.source

    def convert(folder: Path) -> None:
        from stillshape.graph_tools.portable.quantizing import write_quantized

        notice(f"converting {name} to {precision}, once, into {cache.cache_root()}")
        write_quantized(portable, folder, precision, on_kernels=on_kernels)

    key = [
        folder_identity(portable),
        read_json(portable.path / GENERATION_CONFIG_FILE, optional=True),
        portable.manifest.max_positions,
        portable.manifest.sequence_length,
        precision,
        OPERATOR_DOMAIN if on_kernels else None,
    ]
    return cache.cached(f"{name}-{precision}", key, convert)


def _fetch_if_convertible(source: Source, form: str, sequence_length: int | None) -> tuple[Path, str]:
    """The source's folder and its kind."""
    from stillshape.graph_tools.foreign.optimum_export import describe_optimum_support, require_optimum

    folder, kind = (outline := source.outline()).folder, classify(outline)
    if kind == CHECKPOINT:
        if not is_gguf(folder):
            if (task := read_task(folder)) != "generate" and (form != "fused" or isinstance(source, AdaptedSource)):
                raise StillshapeError(
                    f"{source.name} does not generate text, so it takes the fused form only, and no adapter. "
                    "An adapter can be merged with PEFT first."
                )
            architecture = patches.describe(read_json(folder / "config.json"), task).architecture
            check_length(sequence_length or 1, architecture.longest(form))
    elif isinstance(source, AdaptedSource):
        raise StillshapeError(f"{describe_unsupported(folder)} For others, merge the adapter with PEFT first.")
    elif kind == UNPATCHED and form == "portable":
        require_optimum(folder)
    elif kind == UNPATCHED:
        raise StillshapeError(
            f"{describe_unsupported(folder)} Others can take the portable form only (--form portable). "
            f"{describe_optimum_support(folder)}"
        )
    elif form != "portable":
        raise StillshapeError(
            f"{folder} holds an ONNX export, not a checkpoint. "
            f"Lift it first: `stillshape export FOLDER OUT --form {form}`."
        )
    return source.fetch(), kind


def write_folder(
    source: Source,
    folder: Path,
    form: str,
    precision: str | None,
    sequence_length: int | None,
    appraise: Appraise | None = None,
    bits: float | None = None,
) -> None:
    origin, kind = _fetch_if_convertible(source, form, sequence_length)
    if kind != CHECKPOINT:
        from stillshape.graph_tools.foreign.importing import write_imported

        return write_imported(origin, source.name, folder, precision, sequence_length)
    checkpoint = _open(source, origin)
    manifest = write_checkpoint(checkpoint, folder, form, precision, sequence_length, bits)
    if appraise:
        appraise(ModelFolder(folder, manifest), checkpoint)
    write_manifest(folder, manifest)


def write_checkpoint(
    checkpoint: "Checkpoint",
    folder: Path,
    form: str,
    precision: str | None,
    sequence_length: int | None,
    bits: float | None = None,
) -> Manifest:
    """Writes all but the manifest. With no `precision`, codes are kept, and floats take the form's default.

    `bits` is the size of a narrow precision, in bits a weight.
    """
    from stillshape.graph_tools.compression.calibration import sample_windows
    from stillshape.graph_tools.compression.compressor import Compressor
    from stillshape.graph_tools.compression.kept_codes import CodeKeeper
    from stillshape.graph_tools.compression.options import CompressionOptions

    writer = find_writer(form)
    check_length(sequence_length or 1, checkpoint.architecture.longest(form))
    write_text_files(checkpoint, folder)
    keeper = CodeKeeper(checkpoint)
    if keeper.has_codes and form == "fused" and precision in (None, f"int{keeper.usual_bits}") and bits is None:
        with working_threads():
            details = writer.write(checkpoint, folder, writer.DEFAULT_PRECISION, sequence_length, keeper=keeper)
        notice(describe_codes(keeper.record))
        return _manifest(checkpoint, form, keeper.precision, sequence_length, details)
    precision = precision or writer.DEFAULT_PRECISION
    if keeper.has_codes and precision.startswith("int"):
        notice(f"{checkpoint.name} is quantized, and {precision} rounds it again. {_TO_KEEP_CODES}")
    if checkpoint.architecture.assists and precision in NARROW_PRECISIONS:
        raise StillshapeError(f"An assistant cannot run alone, so it cannot be fitted to {precision}. Use int8.")
    if form != "fused":
        details = writer.write(checkpoint, folder, precision, sequence_length)
        return _manifest(checkpoint, form, precision, sequence_length, details)
    with working_threads():
        compressor = None
        if precision in NARROW_PRECISIONS:
            windows = sample_windows(folder, checkpoint.architecture)
            compressor = Compressor(checkpoint, windows, CompressionOptions(precision, bits))
        details = writer.write(checkpoint, folder, precision, sequence_length, compressor)
    return _manifest(checkpoint, form, precision, sequence_length, details)


def write_text_files(checkpoint: "Checkpoint", folder: Path) -> None:
    """The tokenizer, the chat template, and the generation settings or the pooling: the same in every form."""
    checkpoint.reader.write_tokenizer(folder)
    if checkpoint.task == "generate":
        write_generation_config(checkpoint.reader.generation_config(), folder)
    else:
        from stillshape.graph_tools.sentence_modules import write_pooling

        write_pooling(checkpoint, folder)


def open_to_calibrate(source: Source, form: str, sequence_length: int | None) -> "Checkpoint":
    if (kind := classify(outline := source.outline())) != CHECKPOINT:
        cause = describe_unsupported(outline.folder) if kind == UNPATCHED else f"{outline.folder} holds an ONNX export."
        raise StillshapeError(f"Calibration needs a checkpoint of a supported architecture. {cause}")
    checkpoint = _open(source, _fetch_if_convertible(source, form, sequence_length)[0])
    if checkpoint.architecture.assists:
        raise StillshapeError("An assistant cannot run alone, so it cannot be calibrated.")
    return checkpoint


def write_calibrated(
    checkpoint: "Checkpoint",
    folder: Path,
    form: str,
    sequence_length: int | None,
    options: "CompressionOptions",
    windows: "Array",
    progress: "Progress",
) -> Manifest:
    """Writes all but the text files and the manifest."""
    from stillshape.graph_tools.compression.compressor import Compressor

    with working_threads():
        compressor = Compressor(checkpoint, windows, options, progress)
        details = find_writer(form).write(checkpoint, folder, options.precision, sequence_length, compressor)
    details["calibration"] = {
        "text": "the model's own" if options.corpus is None else "a file",
        "tokens": windows.size,
        "pruning": options.sparsity and str(options.sparsity),
    }
    return _manifest(checkpoint, form, options.precision, sequence_length, details)


def _open(source: Source, origin: Path) -> "Checkpoint":
    from stillshape.graph_tools.checkpoint.formats import open_source
    from stillshape.graph_tools.checkpoint.reader import Checkpoint

    return Checkpoint(origin, source.name, open_source(source))


def _manifest(
    checkpoint: "Checkpoint", form: str, precision: str, sequence_length: int | None, details: dict[str, Any]
) -> Manifest:
    architecture = checkpoint.architecture
    if checkpoint.task != "generate":
        from stillshape.graph_tools.sentence_modules import read_text_settings

        details["task"], sequence_length = checkpoint.task, sequence_length or read_text_settings(checkpoint).longest
    return Manifest(
        form=form,
        precision=precision,
        source=checkpoint.name,
        vocabulary=architecture.vocabulary,
        max_positions=architecture.max_positions,
        sequence_length=sequence_length,
        end_token_ids=checkpoint.reader.end_token_ids(architecture.vocabulary),
        checksums=details.pop("checksums", {}),
        details=details,
    )
