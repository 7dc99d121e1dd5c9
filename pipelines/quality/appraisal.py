"""Saying what an export lost: a short comparison with its source, printed and kept in the manifest.

An export that lost too much is refused.
"""

import math
from typing import Any

from stillshape.arrays import Array
from stillshape.console import notice, track
from stillshape.errors import StillshapeError
from stillshape.folder import NARROW_PRECISIONS, ModelFolder
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.calibration import built_in_windows
from stillshape.graph_tools.compression.forward import Forward
from stillshape.parallel import working_threads
from stillshape.patches import wiring
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.engines.protocol import Engine
from stillshape.pipelines.quality.scoring import RUINED_KL, opened, read_logits, score
from stillshape.pipelines.quality.vector_appraisal import appraise_vectors

_MOST_TOKENS = 512  # in all windows
_CONTEXT_SHARE = 8  # the first eighth of a window is only read
_WORDS = {0.005: "negligible", 0.04: "slight", 0.15: "noticeable", RUINED_KL: "heavy"}  # each up to this KL


def appraise_if_lossy(folder: ModelFolder, checkpoint: Checkpoint) -> None:
    """Plain int8 loses next to nothing, and measuring it would double its time. Kept codes lose nothing more."""
    manifest = folder.manifest
    if manifest.form == "fused" and manifest.precision in NARROW_PRECISIONS and "codes" not in manifest.details:
        appraise(folder, checkpoint)


def appraise(
    folder: ModelFolder, checkpoint: Checkpoint, held_out: Array | None = None, *, max_kl: float | None = None
) -> None:
    """On windows of text that the weights did not see: by default a built-in one."""
    windows = built_in_windows("measured", folder.path, checkpoint.architecture) if held_out is None else held_out
    if windows is None:
        return _report_unmeasured("that needs the model's tokenizer.", max_kl)
    if folder.manifest.task != "generate":
        return appraise_vectors(folder, checkpoint, windows, max_kl)
    windows = windows[:, : min(max(folder.manifest.sequence_length or _MOST_TOKENS, 4), _MOST_TOKENS // len(windows))]
    try:
        opening = opened(folder, DEFAULT_ENGINE, windows.shape[1])
    except StillshapeError as error:  # a model may be exported for a machine with more memory than this one
        return _report_unmeasured(f"the model cannot run here. {error}", max_kl)
    with opening as engine, working_threads():
        quality = _measure(engine, checkpoint, windows)
    if not quality["kl"] < math.inf:
        raise StillshapeError("The compressed model's logits are not finite, so it was not saved. Use float32.")
    word = next((word for limit, word in _WORDS.items() if quality["kl"] <= limit), "ruinous")
    folder.manifest.details["quality"] = {"loss": word, **quality, "ruined": word == "ruinous"}
    notice(
        f"the loss is {word}: KL {quality['kl']:.2g} from the source, same top token {quality['same_top_token']:.0%}, "
        f"perplexity {quality['perplexity']:.2f} against {quality['reference_perplexity']:.2f}, "
        f"on {quality['tokens']:,} {'tokens of a built-in text' if held_out is None else 'held-out tokens'}"
    )
    if quality["kl"] > (limit := RUINED_KL if max_kl is None else max_kl):
        raise StillshapeError(
            f"The converted model's KL of {quality['kl']:.3g} is past the limit of {limit:g}, so it was not saved. "
            f"{_remedy(folder)} To accept the loss, run `stillshape export` with a higher --max-kl."
        )
    if word in ("noticeable", "heavy", "ruinous"):
        notice(_remedy(folder))


def _report_unmeasured(cause: str, max_kl: float | None) -> None:
    if max_kl is not None and max_kl < math.inf:
        raise StillshapeError(f"The loss cannot be held to max_kl, since {cause} Leave max_kl out.")
    notice(f"the loss was not measured, since {cause}")


def _remedy(folder: ModelFolder) -> str:
    if (calibration := folder.manifest.details.get("calibration")) is None:
        if folder.manifest.precision in NARROW_PRECISIONS:
            return "To lose less, export with --calibration self or more --bits, or use int8."
        return "To lose less, export with a float precision."
    return (
        f"To lose less, use {'less sparsity, or int4 with none' if calibration['pruning'] else 'more bits, or int8'}."
    )


def _measure(engine: Engine, checkpoint: Checkpoint, windows: Array) -> dict[str, Any]:
    """The reference runs a layer at a time, so it needs neither the memory nor the disk of a float32 model."""
    reference, first = Forward(checkpoint), windows.shape[1] // _CONTEXT_SHARE
    x = reference.embed(windows)
    for index, _ in enumerate(track(wiring.stages(checkpoint.architecture)[1:-1], "Measuring the loss")):
        x = reference.layer(index, x)
    pairs = zip(windows.tolist(), reference.head_input(x)[:, first:-1], strict=True)
    return score((ids, read_logits(engine, ids[:-1], first), reference.logits(rows)) for ids, rows in pairs)
