"""`stillshape.verify`: are a model's weights intact, and does it compute what another model or engine does?"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.console import track
from stillshape.errors import StillshapeError
from stillshape.folder import TOKENIZER_FILE, ModelFolder, folder_bytes, is_model_folder
from stillshape.graph_tools.compression.calibration import read_corpus
from stillshape.graph_tools.source import LocalSource, ModelPath, find_source
from stillshape.graph_tools.source_kinds import ONNX_EXPORT, check_length, source_kind
from stillshape.pipelines.engines import DEFAULT_ENGINE, engine_to_check
from stillshape.pipelines.engines.protocol import Engine, Segment
from stillshape.pipelines.opening.loading import check_requests, choose_settings, find_folder
from stillshape.pipelines.quality.scoring import (
    RUINED_KL,
    agreement,
    check_max_kl,
    opened,
    read_logits,
    score,
    scored_logits,
)
from stillshape.pipelines.text.tokenizer import Tokenizer
from stillshape.resources import using_threads

_PROMPT = (
    "A lighthouse keeper kept a list of every ship that passed the point. On the first morning of winter, the list"
)
_PROMPT_TOKENS, _NEW_TOKENS = 40, 24
_WINDOWS, _WINDOW_TOKENS = 16, 512
_LONGEST_TOKEN = 32  # characters, on average: only so much of a large text is tokenized

# The error that rounding explains, relative to the spread of the reference's logits. Unrelated models score about 1.4.
ALLOWED_ERROR = {"float32": 0.005, "float16": 0.05, "int8": 0.25, "int4": 0.7, "int3": 0.9, "int2": 1.1}


class _Decoded(NamedTuple):
    token_ids: list[int]
    logits: Floats  # of every position
    tokens_per_second: float


class _Side(NamedTuple):
    folder: ModelFolder
    engine_name: str
    bytes: int
    open: Callable[[int], contextlib.AbstractContextManager[Engine]]  # at a sequence length


def verify(
    model: ModelPath,
    reference: ModelPath | None = None,
    *,
    engine_type: str = DEFAULT_ENGINE,
    reference_engine: str = DEFAULT_ENGINE,
    precision: str | None = None,
    sequence_length: int | None = None,
    text: ModelPath | None = None,
    max_kl: float | None = None,
    num_threads: int | None = None,
) -> dict[str, Any]:
    """A JSON-ready report, in which `"ok"` is the verdict. The model's weights must match their checksums.

    With a `reference`, logits and greedy text are compared too. A checkpoint is run in float32, and an ONNX export as
    it is. `text` names a file on which to measure perplexity, and KL divergence instead of on the built-in prompt.
    The KL must be at most `max_kl`, which for a text or a pruned model is 0.7 unless given.
    """
    check_requests(sequence_length, num_threads, None, None)
    check_max_kl(max_kl)
    if reference is None and (text is not None or max_kl is not None):
        raise StillshapeError("A text and a KL limit are for comparing two models. Give a reference too.")
    corpus = (
        None if text is None else read_corpus(Path(text).expanduser())[: _WINDOWS * _WINDOW_TOKENS * _LONGEST_TOKEN]
    )
    with using_threads(num_threads), contextlib.ExitStack() as stack:
        folder = find_folder(
            model, engine_type, precision, sequence_length, task=None if reference is None else "generate"
        )
        damaged = folder.damaged_files()
        if reference is None:
            if damaged is None:
                raise StillshapeError(
                    f"{folder.path} was exported without checksums. Export it again, or give a reference to compare."
                )
            return {"ok": not damaged, "path": str(folder.path), "damaged_files": damaged}
        theirs = _open_reference(reference, reference_engine, sequence_length, stack)
        report = _compare(_converted(folder, engine_type), theirs, sequence_length, corpus, max_kl)
    return report | {"ok": report["ok"] and not damaged, "damaged_files": damaged}


def _converted(folder: ModelFolder, engine_type: str) -> _Side:
    name = engine_to_check(engine_type, folder)
    return _Side(folder, name, folder_bytes(folder.path), functools.partial(opened, folder, engine_type))


def _open_reference(model: ModelPath, engine_type: str, length: int | None, stack: contextlib.ExitStack) -> _Side:
    """A rewrite of an ONNX export could share a fault with the model, so the export's own graph is run."""
    source = find_source(model)
    is_converted = isinstance(source, LocalSource) and is_model_folder(source.folder)
    if is_converted or engine_type != DEFAULT_ENGINE or source_kind(source) != ONNX_EXPORT:
        return _converted(find_folder(model, engine_type, None, length, checkpoint_precision="float32"), engine_type)
    from stillshape.pipelines.commands.original_graph import opened_as_exported

    engine = stack.enter_context(opened_as_exported(source))
    check_length(length or 1, engine.capacity.sequence_length)
    return _Side(engine.folder, engine_type, engine.bytes, lambda _: contextlib.nullcontext(engine))


def _compare(
    model: _Side, reference: _Side, sequence_length: int | None, corpus: str | None, max_kl: float | None
) -> dict[str, Any]:
    ours, theirs = model.folder, reference.folder
    length = sequence_length or min(_WINDOW_TOKENS, *(choose_settings(one).sequence_length for one in (ours, theirs)))
    if length < 4:
        raise StillshapeError(f"A sequence_length of {length} leaves nothing to compare. Use at least 4.")
    prompt = _choose_prompt(ours, theirs)[: min(_PROMPT_TOKENS, length // 2)]
    count = min(_NEW_TOKENS, length - len(prompt))
    windows = [] if corpus is None else _cut_windows(Tokenizer(theirs).encode(corpus), min(length, _WINDOW_TOKENS))

    with model.open(length) as engine, reference.open(length) as oracle:
        expected = _decode(oracle, prompt, count)
        forced = _decode(engine, prompt, count, forced=expected.token_ids)
        same_choices = forced.logits[len(prompt) - 1 :].argmax(-1).tolist() == expected.token_ids
        greedy = forced if same_choices else _decode(engine, prompt, count)
        scoring = track(windows, "Scoring the text")
        scored = ((window, scored_logits(engine, window), scored_logits(oracle, window)) for window in scoring)
        quality = score(scored) if windows else agreement([(forced.logits, expected.logits)])

    error = relative_error(forced.logits, expected.logits)
    # Pruning moves logits by more than any rounding does, so only KL can judge it.
    pruned = any(_was_pruned(folder) for folder in (ours, theirs))
    allowed = None if pruned else max(ALLOWED_ERROR[folder.manifest.precision] for folder in (ours, theirs))
    if max_kl is None and (windows or pruned):
        max_kl = RUINED_KL
    pairs = zip(greedy.token_ids, expected.token_ids, strict=True)
    return {
        "ok": (allowed is None or error <= allowed) and (max_kl is None or quality["kl"] <= max_kl),
        "model": _describe(model, greedy),
        "reference": _describe(reference, expected),
        "relative_error": error,
        "allowed_error": allowed,
        "max_logit_difference": float(np.abs(forced.logits - expected.logits).max()),
        "greedy_tokens": count,
        "greedy_tokens_matching": next((index for index, (a, b) in enumerate(pairs) if a != b), count),
        **quality,
        "max_kl": max_kl,
    }


def _was_pruned(folder: ModelFolder) -> bool:
    calibration = folder.manifest.details.get("calibration")
    return isinstance(calibration, dict) and bool(calibration.get("pruning"))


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


def _describe(side: _Side, decoded: _Decoded) -> dict[str, Any]:
    folder = side.folder
    return {
        "source": folder.manifest.source,
        "form": folder.manifest.form,
        "precision": folder.manifest.precision,
        "engine": side.engine_name,
        "bytes": side.bytes,
        "decode_tokens_per_second": decoded.tokens_per_second,
        "greedy_ids": decoded.token_ids,
        "greedy_text": Tokenizer(folder).decode(decoded.token_ids) if _has_tokenizer(folder) else None,
    }


def _decode(engine: Engine, prompt: list[int], count: int, forced: Sequence[int] = ()) -> _Decoded:
    """New tokens, a step each. Faults of the cache show only in such steps."""
    parts, chosen, seconds = [read_logits(engine, prompt)], [], []
    for index in range(count):
        chosen.append(forced[index] if forced else int(parts[-1][-1].argmax()))
        if index < count - 1:
            began = time.perf_counter()
            parts.append(engine.step([Segment(0, len(prompt) + index, chosen[-1:], 1)]).copy())
            seconds.append(time.perf_counter() - began)
    return _Decoded(chosen, np.concatenate(parts), 1 / float(np.median(seconds)))


def _cut_windows(token_ids: list[int], size: int) -> list[list[int]]:
    size = min(size, len(token_ids))
    if size < 4:
        raise StillshapeError(f"The text has {len(token_ids)} tokens, which is too few to score.")
    return [token_ids[start : start + size] for start in range(0, len(token_ids) - size + 1, size)[:_WINDOWS]]


def relative_error(logits: Floats, expected: Floats) -> float:
    difference = _centred(logits) - _centred(expected)
    return math.sqrt(np.square(difference).mean() / max(np.square(_centred(expected)).mean(), 1e-30))


def _centred(logits: Floats) -> Array:
    """Adding a constant to a row changes no probability."""
    return np.asarray(logits - logits.mean(-1, keepdims=True, dtype=np.float64))
