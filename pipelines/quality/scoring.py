"""How far a model's predictions of a text are from a reference's."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.source_kinds import check_length
from stillshape.parallel import in_parallel, pieces
from stillshape.pipelines.engines import open_engine_to_check
from stillshape.pipelines.engines.protocol import Engine, EngineSettings, Segment
from stillshape.resources import usable_cores

RUINED_KL = 0.7  # nats a token: about what doubles perplexity
_TASK_ROWS = 8


def check_max_kl(max_kl: object) -> None:
    if max_kl is not None and (isinstance(max_kl, bool) or not isinstance(max_kl, int | float) or not max_kl >= 0):
        raise StillshapeError(f"max_kl must be a number, not negative, not {max_kl!r}.")


def opened(folder: ModelFolder, engine_type: str, length: int) -> contextlib.closing[Engine]:
    check_length(length, folder.manifest.max_positions)
    return contextlib.closing(
        open_engine_to_check(engine_type, folder, EngineSettings(length, usable_cores(), slots=1))
    )


def read_logits(engine: Engine, token_ids: Sequence[int], first_wanted: int = 0) -> Floats:
    """A new sequence's logits from position `first_wanted` on."""
    capacity, start, parts = engine.capacity, 0, []
    while start < len(token_ids):
        end = min(len(token_ids), start + capacity.rows, max(start, first_wanted) + capacity.logit_rows)
        wanted = max(end - max(start, first_wanted), 0)
        parts.append(engine.step([Segment(0, start, token_ids[start:end], wanted)]).copy())
        start = end
    return np.concatenate(parts)


def scored_logits(engine: Engine, window: Sequence[int]) -> Floats:
    """The second half of a window is scored, so that every scored token has a context."""
    return read_logits(engine, window[:-1], len(window) // 2)


def score(windows: Iterable[tuple[Sequence[int], Floats, Floats]]) -> dict[str, Any]:
    """Each item is a window, and the model's and the reference's logits that predict its last tokens."""
    table = np.hstack([_compare(logits, expected, window[-len(logits) :]) for window, logits, expected in windows])
    kl, same, *losses = table.mean(1).tolist()
    perplexity, reference = np.exp(np.minimum(losses, 700)).tolist()  # JSON has no infinity
    perplexities = {"perplexity": perplexity, "reference_perplexity": reference}
    return {"tokens": table.shape[1], **perplexities, "kl": kl, "same_top_token": same}


def agreement(pairs: Iterable[tuple[Floats, Floats]]) -> dict[str, float]:
    table = np.hstack([_compare(logits, expected, [0] * len(logits)) for logits, expected in pairs])
    return {"kl": float(table[0].mean()), "same_top_token": float(table[1].mean())}


def _compare(logits: Floats, expected: Floats, following: Sequence[int]) -> Array:
    """[4, rows]: KL, whether the top tokens agree, and the model's and the reference's loss on the following tokens."""

    def compare(rows: slice) -> Array:
        ours, reference = _log_softmax(logits[rows]), _log_softmax(expected[rows])
        kl, same = (
            (np.exp(reference) * (reference - ours)).sum(-1),
            logits[rows].argmax(-1) == expected[rows].argmax(-1),
        )
        chosen = np.arange(len(ours)), following[rows]
        return np.stack([kl, same, -ours[chosen], -reference[chosen]])

    return np.hstack(in_parallel(compare, pieces(len(logits), _TASK_ROWS)))


def _log_softmax(logits: Floats) -> Array:
    shifted = (logits - logits.max(-1, keepdims=True)).astype(np.float64)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
