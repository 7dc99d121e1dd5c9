"""How far a model's predictions of a text are from a reference's."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.folder import ModelFolder
from stillshape.pipelines.engines import open_engine_to_check
from stillshape.pipelines.engines.protocol import Engine, Segment
from stillshape.pipelines.opening.loading import choose_settings

RUINED_KL = 0.7  # nats a token: about what doubles perplexity


def opened(folder: ModelFolder, engine_type: str, length: int) -> contextlib.closing[Engine]:
    return contextlib.closing(open_engine_to_check(engine_type, folder, choose_settings(folder, length, slots=1)))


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
    losses: list[Array] = []  # of each window: [ours and the reference's, tokens]

    def pairs() -> Iterator[tuple[Floats, Floats]]:
        for window, logits, expected in windows:
            following = np.arange(len(logits)), window[-len(logits) :]
            losses.append(-np.stack([_log_softmax(logits)[following], _log_softmax(expected)[following]]))
            yield logits, expected

    agreed = agreement(pairs())
    scored = np.concatenate(losses, axis=1)
    perplexity, reference = np.exp(np.minimum(scored.mean(axis=1), 700)).tolist()  # JSON has no infinity
    return {"tokens": scored.shape[1], "perplexity": perplexity, "reference_perplexity": reference, **agreed}


def agreement(pairs: Iterable[tuple[Floats, Floats]]) -> dict[str, float]:
    divergences, same = [], []
    for logits, expected in pairs:
        reference = _log_softmax(expected)
        divergences.append((np.exp(reference) * (reference - _log_softmax(logits))).sum(-1))
        same.append(logits.argmax(-1) == expected.argmax(-1))
    return {"kl": float(np.concatenate(divergences).mean()), "same_top_token": float(np.concatenate(same).mean())}


def _log_softmax(logits: Floats) -> Array:
    shifted = (logits - logits.max(-1, keepdims=True)).astype(np.float64)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
