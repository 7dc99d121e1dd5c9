"""`stillshape.export`: a checkpoint in, a model folder out. Also the conversions that the pipeline keeps."""

import importlib
from pathlib import Path

from stillshape import cache, patches
from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.files import read_json
from stillshape.folder import PRECISIONS, Manifest, ModelFolder, is_model_folder, write_manifest
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN
from stillshape.graph_tools.source import (
    LocalSource,
    ModelPath,
    Source,
    find_source,
    has_checkpoint,
    has_onnx,
    require_config,
)
from stillshape.publishing import publish

# A writer module has DEFAULT_PRECISION and write(checkpoint, folder, precision, sequence_length) -> manifest details.
_WRITERS = {
    "fused": "stillshape.graph_tools.fused.writer",
    "portable": "stillshape.graph_tools.portable.writer",
    "coreml": "stillshape.graph_tools.coreml.writer",
}
# The kinds of source. Only the first can be written in every form; the others become portable folders.
CHECKPOINT, UNPATCHED, ONNX_EXPORT = "checkpoint", "checkpoint with no patch", "ONNX export"


def export(
    model: ModelPath,
    out: ModelPath,
    *,
    precision: str | None = None,
    form: str = "fused",
    sequence_length: int | None = None,
) -> Path:
    """Convert a checkpoint folder or hub id into the model folder `out`, which appears whole or not at all."""
    writer = importlib.import_module(_WRITERS[check_choice("form", form, _WRITERS)])
    chosen = check_choice("precision", writer.DEFAULT_PRECISION if precision is None else precision, PRECISIONS)
    length = None if sequence_length is None else check_integer("sequence_length", sequence_length)
    source, destination = find_source(model), Path(out).expanduser()
    publish(destination, lambda folder: _write(source, folder, form, chosen, length))
    return destination


def export_to_cache(source: Source, form: str, precision: str | None, sequence_length: int | None = None) -> Path:
    """The converted model, converting only if this source has not been with these options.

    `precision` may be None for a source that is not a `CHECKPOINT`: its graph keeps its own.
    """

    def convert(folder: Path) -> None:
        notice(f"converting {source.name} to {precision or 'static shapes'}, once, into {cache.cache_root()}")
        _write(source, folder, form, precision, sequence_length)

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


def _write(source: Source, folder: Path, form: str, precision: str | None, sequence_length: int | None) -> None:
    from stillshape.graph_tools.checkpoint.reader import Checkpoint
    from stillshape.graph_tools.checkpoint.tokenizer_files import read_end_token_ids, write_tokenizer

    origin = source.fetch()
    if is_model_folder(origin):
        raise StillshapeError(f"{origin} is already converted. Export from the original checkpoint.")
    if (kind := _kind_of(origin)) != CHECKPOINT:
        if form != "portable":
            cause = missing_patch(origin) if kind == UNPATCHED else f"{origin} holds an ONNX export, not a checkpoint."
            remedy = "which the optimum extra exports" if kind == UNPATCHED else "by `stillshape rewrite`"
            raise StillshapeError(f"{cause} It can take the portable form only (--form portable), {remedy}.")
        from stillshape.graph_tools.portable.importing import write_imported

        return write_imported(origin, source.name, folder, precision, sequence_length)
    assert precision
    require_config(origin)
    checkpoint = Checkpoint(origin, source.name)
    architecture = checkpoint.architecture
    check_length(sequence_length or 1, architecture.max_positions)
    write_tokenizer(origin, folder)
    details = importlib.import_module(_WRITERS[form]).write(checkpoint, folder, precision, sequence_length)
    manifest = Manifest(
        form=form,
        precision=precision,
        source=source.name,
        vocabulary=architecture.vocabulary,
        max_positions=architecture.max_positions,
        sequence_length=sequence_length,
        end_token_ids=read_end_token_ids(origin, architecture.vocabulary),
        details=details,
    )
    write_manifest(folder, manifest)
