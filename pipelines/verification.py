"""`stillshape.verify`: do two models, or two engines, compute the same thing?"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.files import read_text
from stillshape.folder import TOKENIZER_FILE, ModelFolder
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.engines import DEFAULT_ENGINE, engine_to_check, open_engine_to_check
from stillshape.pipelines.engines.protocol import Engine, Segment
from stillshape.pipelines.loading import check_requests, choose_settings, find_folder
from stillshape.pipelines.tokenizer import Tokenizer

_PROMPT = (
    "A lighthouse keeper kept a list of every ship that passed the point. On the first morning of winter, the list"
)
_PROMPT_TOKENS, _NEW_TOKENS = 40, 24
_WINDOWS, _WINDOW_TOKENS = 16, 512

# The error that rounding explains, relative to the spread of the reference's logits. Unrelated models score about 1.4.
_ALLOWED_ERROR = {"float32": 0.005, "float16": 0.05, "int8": 0.25, "int4": 0.7}


def verify(
    model: ModelPath,
    reference: ModelPath,
    *,
    engine_type: str = DEFAULT_ENGINE,
    reference_engine: str = DEFAULT_ENGINE,
    precision: str | None = None,
    sequence_length: int | None = None,
    text: ModelPath | None = None,
) -> dict[str, Any]:
    """A JSON-ready comparison of logits and greedy text. A checkpoint given as the reference is run in float32.

    `text` names a file on which to measure perplexity and KL divergence too. `"ok"` is the verdict.
    """
    check_requests(sequence_length, None, None, None)
    corpus = None if text is None else read_text(Path(text).expanduser())
    ours = find_folder(model, engine_type, precision, sequence_length)
    theirs = find_folder(reference, reference_engine, None, sequence_length, checkpoint_precision="float32")
    length = sequence_length or min(_WINDOW_TOKENS, *(choose_settings(one).sequence_length for one in (ours, theirs)))
    if length < 4:
        raise StillshapeError(f"A sequence_length of {length} leaves nothing to compare. Use at least 4.")
    prompt = _choose_prompt(ours, theirs)[: min(_PROMPT_TOKENS, length // 2)]
    count = min(_NEW_TOKENS, length - len(prompt))
    windows = [] if corpus is None else _cut_windows(Tokenizer(theirs).encode(corpus), min(length, _WINDOW_TOKENS))

    with _opened(ours, engine_type, length) as engine, _opened(theirs, reference_engine, length) as oracle:
        expected_ids, expected = _decode(oracle, prompt, count)
        _, logits = _decode(engine, prompt, count, forced=expected_ids)
        same_choices = logits[len(prompt) - 1 :].argmax(-1).tolist() == expected_ids
        token_ids = expected_ids if same_choices else _decode(engine, prompt, count)[0]
        quality = {"text": _score(engine, oracle, windows)} if windows else {}

    difference = _centred(logits) - _centred(expected)
    error = math.sqrt(np.square(difference).mean() / max(np.square(_centred(expected)).mean(), 1e-30))
    allowed = max(_ALLOWED_ERROR[folder.manifest.precision] for folder in (ours, theirs))
    pairs = zip(token_ids, expected_ids, strict=True)
    return {
        "ok": error <= allowed,
        "model": _describe(ours, engine_type, token_ids),
        "reference": _describe(theirs, reference_engine, expected_ids),
        "relative_error": error,
        "allowed_error": allowed,
        "max_logit_difference": float(np.abs(logits - expected).max()),
        **_agreement([(logits, expected)]),
        "greedy_tokens": count,
        "greedy_tokens_matching": next((index for index, (a, b) in enumerate(pairs) if a != b), count),
        **quality,
    }


def _opened(folder: ModelFolder, engine_type: str, length: int) -> contextlib.closing[Engine]:
    return contextlib.closing(open_engine_to_check(engine_type, folder, choose_settings(folder, length, slots=1)))


def _has_tokenizer(folder: ModelFolder) -> bool:
    return TOKENIZER_FILE in folder.manifest.files


def _choose_prompt(ours: ModelFolder, theirs: ModelFolder) -> list[int]:
    vocabulary = theirs.manifest.vocabulary
    if ours.manifest.vocabulary != vocabulary:
        raise StillshapeError(
            f"These are different models: their vocabularies have {ours.manifest.vocabulary} and {vocabulary} tokens."
        )
    prompts = [Tokenizer(folder).encode(_PROMPT) for folder in (ours, theirs) if _has_tokenizer(folder)]
    if prompts and prompts[0] != prompts[-1]:
        raise StillshapeError("These are different models: their tokenizers turn the same text into different ids.")
    if prompts and prompts[0] and max(prompts[0]) < vocabulary:
        return prompts[0]
    return [int(token) for token in np.random.default_rng(0).integers(vocabulary, size=_PROMPT_TOKENS)]


def _describe(folder: ModelFolder, engine_type: str, token_ids: list[int]) -> dict[str, Any]:
    manifest = folder.manifest
    text = Tokenizer(folder).decode(token_ids) if _has_tokenizer(folder) else None
    identity = {"source": manifest.source, "form": manifest.form, "precision": manifest.precision}
    return {**identity, "engine": engine_to_check(engine_type, folder), "greedy_ids": token_ids, "greedy_text": text}


def _read(engine: Engine, token_ids: Sequence[int], first_wanted: int = 0) -> Floats:
    """A new sequence's logits from position `first_wanted` on."""
    capacity, start, parts = engine.capacity, 0, []
    while start < len(token_ids):
        end = min(len(token_ids), start + capacity.rows, max(start, first_wanted) + capacity.logit_rows)
        wanted = max(end - max(start, first_wanted), 0)
        parts.append(engine.step([Segment(0, start, token_ids[start:end], wanted)]).copy())
        start = end
    return np.concatenate(parts)


def _decode(engine: Engine, prompt: list[int], count: int, forced: Sequence[int] = ()) -> tuple[list[int], Floats]:
    """New tokens, a step each, and the logits of every position. Faults of the cache show only in such steps."""
    parts, chosen = [_read(engine, prompt)], []
    for index in range(count):
        chosen.append(forced[index] if forced else int(parts[-1][-1].argmax()))
        if index < count - 1:
            parts.append(engine.step([Segment(0, len(prompt) + index, chosen[-1:], 1)]).copy())
    return chosen, np.concatenate(parts)


def _cut_windows(token_ids: list[int], size: int) -> list[list[int]]:
    size = min(size, len(token_ids))
    if size < 4:
        raise StillshapeError(f"The text has {len(token_ids)} tokens, which is too few to score.")
    return [token_ids[start : start + size] for start in range(0, len(token_ids) - size + 1, size)[:_WINDOWS]]


def _score(engine: Engine, oracle: Engine, windows: list[list[int]]) -> dict[str, Any]:
    """The second half of each window is scored, so that every scored token has a context."""
    losses: list[Array] = []  # of each window: [ours and the reference's, tokens]

    def pairs() -> Iterator[tuple[Floats, Floats]]:
        for window in track(windows, "Scoring the text"):
            half = len(window) // 2
            logits, expected = _read(engine, window[:-1], half), _read(oracle, window[:-1], half)
            following = np.arange(len(logits)), window[half + 1 :]
            losses.append(-np.stack([_log_softmax(logits)[following], _log_softmax(expected)[following]]))
            yield logits, expected

    agreement = _agreement(pairs())
    scored = np.concatenate(losses, axis=1)
    perplexity, reference = np.exp(scored.mean(axis=1)).tolist()
    return {"tokens": scored.shape[1], "perplexity": perplexity, "reference_perplexity": reference, **agreement}


def _agreement(pairs: Iterable[tuple[Floats, Floats]]) -> dict[str, float]:
    divergences, same = [], []
    for logits, expected in pairs:
        reference = _log_softmax(expected)
        divergences.append((np.exp(reference) * (reference - _log_softmax(logits))).sum(-1))
        same.append(logits.argmax(-1) == expected.argmax(-1))
    return {"kl": float(np.concatenate(divergences).mean()), "same_top_token": float(np.concatenate(same).mean())}


def _centred(logits: Floats) -> Array:
    """Adding a constant to a row changes no probability."""
    return np.asarray(logits - logits.mean(-1, keepdims=True, dtype=np.float64))


def _log_softmax(logits: Floats) -> Array:
    shifted = (logits - logits.max(-1, keepdims=True)).astype(np.float64)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
