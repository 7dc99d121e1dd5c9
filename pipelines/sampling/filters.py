"""Choosing a token from logits. Filters are defined, and applied in the order, that transformers gives them."""

import hashlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.results import TokenLogprob

_GROUP = 256


def uniform(seed: int, index: int) -> float:
    """The draw in [0, 1) for a sequence's new token number `index`. It has no state for batching or drafts to upset."""
    digest = hashlib.blake2b(f"{seed:x} {index}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def penalize_repeats(logits: Floats, seen: Collection[int], penalty: float) -> None:
    indices = np.fromiter(seen, np.intp, len(seen))
    values = logits[indices]
    logits[indices] = np.where(values < 0, values * penalty, values / penalty)


def penalize_counts(logits: Floats, counts: Mapping[int, int], presence: float, frequency: float) -> None:
    """OpenAI's penalties: `presence` once for a token that has occurred, and `frequency` for each time."""
    indices = np.fromiter(counts, np.intp, len(counts))
    logits[indices] -= np.fromiter(counts.values(), np.float32, len(counts)) * np.float32(frequency) + presence


def candidates(logits: Floats, options: GenerationOptions) -> tuple[Array | None, Array]:
    """The tokens that may be drawn (None for all, in order), and their unnormalized probabilities."""
    tokens = None
    if 0 < options.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -options.top_k)[-options.top_k])
        logits = logits[tokens]
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) * np.float32(np.clip(1 / options.sampling_temperature, 1e-30, 1e30)))
    if options.top_p == 1 and options.min_p == 0:
        return tokens, weights
    total = float(weights.sum(dtype=np.float64))
    # Tokens below this weight cannot together reach 1 - top_p, so they need no sorting. The likeliest has weight 1.
    floor = min((1 - options.top_p) * total / len(weights), 1.0)
    kept = np.flatnonzero(weights >= max(floor, options.min_p))
    if options.top_p < 1:
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = kept[: np.searchsorted(weights[kept].cumsum(dtype=np.float64), options.top_p * total) + 1]
    return kept if tokens is None else tokens[kept], weights[kept]


def sample(logits: Floats, options: GenerationOptions, draw: float) -> int:
    tokens, weights = candidates(logits, options)
    # First a group, then a token in it: a running sum over a whole vocabulary is slow.
    group, rest = _pick(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)), draw)
    index = group * _GROUP + _pick(weights[group * _GROUP : (group + 1) * _GROUP], rest)[0]
    return index if tokens is None else int(tokens[index])


def _pick(weights: Array, draw: float) -> tuple[int, float]:
    """The index on which the draw falls, never one of weight zero, and where in it as a new draw."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(draw * ends[-1], np.nextafter(ends[-1], 0))
    index = int(np.searchsorted(ends, point, side="right"))
    return index, float((point - (ends[index - 1] if index else 0)) / weights[index])


def logprobs_of(logits: Floats, token_ids: Sequence[int]) -> list[float]:
    shifted, log_total = _normalized(logits)
    return [float(shifted[token_id]) - log_total for token_id in token_ids]


def _normalized(logits: Floats) -> tuple[Floats, float]:
    shifted = logits - logits.max()
    return shifted, float(np.log(np.exp(shifted).sum(dtype=np.float64)))


def logprob_of(logits: Floats, token_id: int, top_count: int) -> TokenLogprob:
    shifted, log_total = _normalized(logits)
    count = min(top_count, len(logits))
    likeliest = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    likeliest.sort(key=lambda token: (-shifted[token], token))
    top = {token: float(shifted[token]) - log_total for token in likeliest}
    return TokenLogprob(float(shifted[token_id]) - log_total, top)
