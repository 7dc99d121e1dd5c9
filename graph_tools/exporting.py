"""`stillshape.export`: a checkpoint in, a model folder out."""

import importlib
from pathlib import Path

from stillshape import cache
from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import PRECISIONS, Manifest, is_model_folder, write_manifest
from stillshape.graph_tools.source import ModelPath, Source, find_source, require_config
from stillshape.publishing import publish

# A writer module has DEFAULT_PRECISION and write(checkpoint, folder, precision, sequence_length) -> manifest details.
_WRITERS = {"fused": "stillshape.graph_tools.fused.writer"}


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


def export_to_cache(source: Source, form: str, precision: str) -> Path:
    """The converted model, converting only if this source has not been with these options."""

    def convert(folder: Path) -> None:
        notice(f"converting {source.name} to {precision}, once, into {cache.cache_root()}")
        _write(source, folder, form, precision, None)

    return cache.cached(f"{source.name}-{precision}", [source.identity(), form, precision], convert)


def check_length(sequence_length: int, max_positions: int) -> None:
    if sequence_length > max_positions:
        raise StillshapeError(
            f"sequence_length {sequence_length} is past this model's limit of {max_positions} positions."
        )


def _write(source: Source, folder: Path, form: str, precision: str, sequence_length: int | None) -> None:
    from stillshape.graph_tools.checkpoint.reader import Checkpoint
    from stillshape.graph_tools.checkpoint.tokenizer_files import read_end_token_ids, write_tokenizer

    origin = source.fetch()
    if is_model_folder(origin):
        raise StillshapeError(f"{origin} is already converted. Export from the original checkpoint.")
    require_config(origin)
    checkpoint = Checkpoint(origin)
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
