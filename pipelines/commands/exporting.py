"""`stillshape.export`. It stands above the writers because a lossy export runs what they wrote, to measure it."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from stillshape.arrays import Array
from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import PRECISIONS, Manifest, ModelFolder, write_manifest
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.allocation import Allocation
from stillshape.graph_tools.compression.calibration import cut_windows, require_tokenizer, tokens_needed
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.compression.progress import Progress, keeping_progress
from stillshape.graph_tools.exporting import (
    Appraise,
    find_writer,
    open_to_calibrate,
    write_calibrated,
    write_checkpoint,
    write_folder,
    write_text_files,
)
from stillshape.graph_tools.source import ModelPath, Source, find_source
from stillshape.graph_tools.source_kinds import CHECKPOINT, ONNX_EXPORT, check_length, source_kind
from stillshape.pipelines.quality.appraisal import appraise, appraise_if_lossy
from stillshape.pipelines.quality.scoring import check_max_kl
from stillshape.publishing import publishing
from stillshape.resources import using_threads

_OWN_TEXT = "text"  # in the progress


def export(
    model: ModelPath,
    out: ModelPath,
    *,
    precision: str | None = None,
    form: str = "fused",
    sequence_length: int | None = None,
    sparsity: float | str | None = None,
    calibration: ModelPath | None = None,
    bits: float | None = None,
    num_threads: int | None = None,
    adapter: ModelPath | None = None,
    measure: bool | None = None,
    max_kl: float | None = None,
) -> Path:
    """Convert a checkpoint folder or hub id into the model folder `out`, which appears whole or not at all.

    Of an ONNX export, the weights are lifted out and checked against its graph. See docs/lifting.md.
    `calibration` names a text file to fit the weights to, or is "self" for text that the model writes. With it,
    `sparsity` prunes (a share of zeros, or "2:4"). `bits` sets the size in bits a weight, with or without it.
    `measure` compares the result with its source: by default if it is under int8 or calibrated. One whose KL is past
    `max_kl` is refused. That limit is 0.7 unless given, and giving it implies `measure`. See docs/compression.md.
    """
    find_writer(form)
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    if not isinstance(measure, bool | None):
        raise StillshapeError(f"measure must be True, False or None, not {measure!r}.")
    check_max_kl(max_kl)
    if max_kl is not None:
        if measure is False:
            raise StillshapeError("max_kl limits the measured loss, so it cannot go with measure=False (--no-measure).")
        measure = True
    length = None if sequence_length is None else check_integer("sequence_length", sequence_length)
    options = CompressionOptions.check(form, precision, sparsity, calibration, bits)
    precision, bits = (options.precision, options.bits_per_weight) if options else (precision, None)
    source, destination = find_source(model, adapter), Path(out).expanduser()
    limited = functools.partial(appraise, max_kl=max_kl)
    appraisal: Appraise | None = appraise_if_lossy if measure is None else limited if measure else None
    with using_threads(num_threads), publishing(destination, source.local_paths()) as path:
        if options and options.is_calibrated:
            checkpoint = _open_to_calibrate(source, form, length)
            with keeping_progress(destination.resolve(), [source.identity(), dataclasses.astuple(options)]) as progress:
                manifest, held_out = _calibrate(checkpoint, path, form, length, options, progress)
                if measure is not False:  # a refusal keeps the progress, so a higher limit needs no new calibration
                    limited(ModelFolder(path, manifest), checkpoint, held_out)
                write_manifest(path, manifest)
        elif form != "portable" and source_kind(source) == ONNX_EXPORT:
            _write_lifted(source, path, form, precision, length, appraisal, bits)
        elif measure and source_kind(source) != CHECKPOINT:
            raise StillshapeError("Measuring needs a checkpoint of a supported architecture. Use `stillshape verify`.")
        else:
            write_folder(source, path, form, precision, length, appraisal, bits)
    return destination


def _write_lifted(
    source: Source,
    path: Path,
    form: str,
    precision: str | None,
    length: int | None,
    appraisal: Appraise | None,
    bits: float | None,
) -> None:
    from stillshape.pipelines.commands.lifting import check_written, lift

    lifted = lift(source, length)
    folder = ModelFolder(path, write_checkpoint(lifted.checkpoint, path, form, precision, length, bits))
    if form == "fused":
        check_written(lifted, folder)
    if appraisal:
        appraisal(folder, lifted.checkpoint)
    write_manifest(path, folder.manifest)


def _open_to_calibrate(source: Source, form: str, length: int | None) -> Checkpoint:
    if source_kind(source) != ONNX_EXPORT:
        return open_to_calibrate(source, form, length)
    from stillshape.pipelines.commands.lifting import lift

    return lift(source, length).checkpoint


def _calibrate(
    checkpoint: Checkpoint,
    path: Path,
    form: str,
    length: int | None,
    options: CompressionOptions,
    progress: Progress,
) -> tuple[Manifest, Array]:
    """Writes all but the manifest. Returns that, and the windows of text that were held out."""
    model, pruning = checkpoint.architecture, options.sparsity is not None
    check_length(length or 1, model.longest(form))
    Allocation(checkpoint, options)  # so that a refusal does not wait for the model to write its text
    if checkpoint.task != "generate" and options.corpus is None:
        raise StillshapeError(f"{checkpoint.name} cannot write text of its own. Give --calibration a text file.")
    write_text_files(checkpoint, path)
    require_tokenizer(path)
    corpus = options.corpus or _own_text(checkpoint, tokens_needed(model, pruning=pruning), progress)
    windows = cut_windows(corpus, path, model, pruning=pruning)
    return write_calibrated(checkpoint, path, form, length, options, windows.fitted, progress), windows.held_out


def _own_text(checkpoint: Checkpoint, tokens: int, progress: Progress) -> str:
    if _OWN_TEXT not in progress:
        from stillshape.pipelines.commands.own_text import write_own_text

        text = write_own_text(checkpoint, tokens, progress.folder / "writer")
        progress.save(_OWN_TEXT, {"utf8": np.frombuffer(text.encode(), np.uint8)})
    return progress.load(_OWN_TEXT)["utf8"].tobytes().decode()
