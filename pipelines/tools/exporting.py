"""`stillshape.export`. It stands above the writers because a calibrated export runs what they wrote, to measure it."""

from pathlib import Path
from typing import Any

from stillshape.arrays import Array
from stillshape.console import notice, track
from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.folder import PRECISIONS, Manifest, ModelFolder, write_manifest
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward
from stillshape.graph_tools.compression.options import CompressionOptions
from stillshape.graph_tools.exporting import (
    compress_checkpoint,
    find_writer,
    write_checkpoint,
    write_compressed,
    write_folder,
)
from stillshape.graph_tools.kinds import ONNX_EXPORT, source_kind
from stillshape.graph_tools.source import ModelPath, Source, find_source
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.tools.scoring import RUINED_KL, opened, score, scored_logits
from stillshape.publishing import publishing
from stillshape.resources import using_threads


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
) -> Path:
    """Convert a checkpoint folder or hub id into the model folder `out`, which appears whole or not at all.

    Of an ONNX export, the weights are lifted out and checked against its graph. See docs/lifting.md.
    `calibration` names a text file to fit the weights to. With it, `sparsity` prunes (a share of zeros, or "2:4"), and
    `bits` sets an int4 model's size in bits a weight. See docs/compression.md.
    """
    find_writer(form)
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)
    length = None if sequence_length is None else check_integer("sequence_length", sequence_length)
    options = CompressionOptions.check(form, precision, sparsity, calibration, bits)
    source, destination = find_source(model, adapter), Path(out).expanduser()
    with using_threads(num_threads), publishing(destination) as path:
        if (options or form != "portable") and source_kind(source) == ONNX_EXPORT:
            _write_lifted(source, path, form, precision, length, options)
        elif options is None:
            write_folder(source, path, form, precision, length)
        else:
            _finish_compressed(path, options, *write_compressed(source, path, form, length, options))
    return destination


def _write_lifted(
    source: Source, path: Path, form: str, precision: str | None, length: int | None, options: CompressionOptions | None
) -> None:
    from stillshape.pipelines.tools.lifting import check_written, lift

    lifted = lift(source, length)
    if options:
        manifest, held_out = compress_checkpoint(lifted.checkpoint, path, form, length, options)
        return _finish_compressed(path, options, manifest, lifted.checkpoint, held_out)
    manifest = write_checkpoint(lifted.checkpoint, path, form, precision, length)
    if form == "fused":
        check_written(lifted, ModelFolder(path, manifest))
    write_manifest(path, manifest)


def _finish_compressed(
    path: Path, options: CompressionOptions, manifest: Manifest, checkpoint: Checkpoint, held_out: Array
) -> None:
    manifest.details["quality"] = quality = _measure(ModelFolder(path, manifest), checkpoint, held_out)
    write_manifest(path, manifest)
    _announce(quality, options)


def _measure(folder: ModelFolder, checkpoint: Checkpoint, windows: Array) -> dict[str, Any]:
    """The reference runs a layer at a time, so it needs neither the memory nor the disk of a float32 model."""
    windows = windows[:, : max(folder.manifest.sequence_length or windows.shape[1], 4)]
    reference, size = Forward(checkpoint), windows.shape[1]
    x = reference.embed(windows)
    for index in track(range(checkpoint.architecture.layers), "Measuring on held-out text"):
        x = reference.layer(index, x)
    inputs = reference.head_input(x)[:, size // 2 : -1]
    with opened(folder, DEFAULT_ENGINE, size) as engine:
        pairs = zip(windows.tolist(), inputs, strict=True)
        quality = score((window, scored_logits(engine, window), reference.logits(rows)) for window, rows in pairs)
    if not quality["kl"] < float("inf"):
        raise StillshapeError("The compressed model's logits are not finite, so it was not saved. Use float32.")
    return {**quality, "ruined": quality["kl"] > RUINED_KL}


def _announce(quality: dict[str, Any], options: CompressionOptions) -> None:
    notice(
        f"on {quality['tokens']:,} held-out tokens: perplexity {quality['perplexity']:.2f} against "
        f"{quality['reference_perplexity']:.2f} in float32, KL {quality['kl']:.2g}, "
        f"same top token {quality['same_top_token']:.1%}"
    )
    if quality["ruined"]:
        remedy = "less sparsity, or calibrated int4 with none" if options.sparsity else "more bits, or int8"
        notice(f"WARNING: THIS MODEL IS RUINED. Its KL is past {RUINED_KL}, so expect broken text. Use {remedy}.")
