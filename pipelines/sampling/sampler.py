"""Choosing one sequence's tokens: penalties, biases and masks, then the likeliest token or a draw.

Filters are defined, and applied in the order, that transformers gives them.
"""

import hashlib
import itertools
import math
import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.options import GenerationOptions

_GROUP = 256


class TokenRules(NamedTuple):
    """What the model says of its own tokens."""

    ends: Sequence[int] = ()
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()  # as the first new token


_NEGLIGIBLE = 12  # a logit so far below the best adds nothing to a guess's doubt


class Constraint(Protocol):
    """It sees only tokens that were chosen, so drafts cannot upset it."""

    def allows(self, token_id: int) -> bool: ...

    def forbid(self, logits: Floats) -> None:
        """Set to minus infinity tokens that cannot come next. `allows` still has the last word."""

    def advance(self, token_id: int) -> None: ...


class Sampler:
    def __init__(
        self,
        prompt_ids: Sequence[int],
        options: GenerationOptions,
        rules: TokenRules,
        grammar: Constraint | None,
    ) -> None:
        self._options = options
        # A text of an exact length cannot end sooner.
        self._banned = np.array([*rules.suppressed, *(rules.ends if options.num_tokens_to_generate else ())], np.intp)
        self._banned_first = list(rules.suppressed_first)
        self._grammar = grammar
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._seen = set(prompt_ids if options.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()  # of new tokens only
        self._biased = np.fromiter(options.logit_bias or (), np.intp)
        self._biases = np.fromiter((options.logit_bias or {}).values(), np.float32)
        self._adjusts = options.repetition_penalty != 1 or any(
            (options.presence_penalty, options.frequency_penalty, options.logit_bias, len(self._banned))
        )

    def choose(self, logits: Floats, index: int) -> int:
        """New token number `index`. `logits` is left as it was."""
        if self._adjusts or index == 0:
            logits = self._adjusted(logits.copy())
            logits[self._banned_first if index == 0 else []] = -np.inf
        token_id = self._pick(logits, index, 0)
        if self._grammar and not self._grammar.allows(token_id):
            self._grammar.forbid(logits := logits.copy())
            for attempt in itertools.count(1):  # a draw of its own keeps the odds among the allowed tokens
                logits[token_id] = -np.inf
                if self._grammar.allows(token_id := self._pick(logits, index, attempt)):
                    break
        if self._adjusts:
            self._seen.add(token_id)
            self._counts[token_id] += 1
        if self._grammar:
            self._grammar.advance(token_id)
        return token_id

    def _pick(self, logits: Floats, index: int, attempt: int) -> int:
        token_id = likeliest_token(logits)
        return sample(logits, self._options, uniform(self._seed, index + (attempt << 32))) if self.samples else token_id

    @property
    def samples(self) -> bool:
        return not self._options.deterministic

    def guess(self, logits: Floats) -> tuple[int, float]:
        """From another model's logits, which it may change: the likeliest choice, and its probability.

        A sampled token is guessed the same way. Repeating its draw on the other model's odds is right no more often.
        """
        logits = self._adjusted(logits) if self._adjusts else logits
        token_id = likeliest_token(logits)
        rivals = logits[logits >= logits[token_id] - _NEGLIGIBLE]
        return token_id, 1 / float(np.exp(rivals - logits[token_id]).sum())

    def _adjusted(self, logits: Floats) -> Floats:
        options = self._options
        if options.logit_bias:
            logits[self._biased] += self._biases
        if options.repetition_penalty != 1:
            penalize_repeats(logits, self._seen, options.repetition_penalty)
        if options.presence_penalty or options.frequency_penalty:
            penalize_counts(logits, self._counts, options.presence_penalty, options.frequency_penalty)
        logits[self._banned] = -np.inf
        return logits


def likeliest_token(logits: Floats) -> int:
    token_id = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[token_id]):
        raise StillshapeError("The model's logits are not finite: its weights are damaged, or it has overflowed.")
    return token_id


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
