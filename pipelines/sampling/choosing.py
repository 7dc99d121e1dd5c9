"""One sequence's rule for choosing tokens: penalties, biases and masks, then the likeliest token or a draw."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling import filters


class Constraint(Protocol):
    """It sees only tokens that were chosen, so drafts cannot upset it."""

    def forbid(self, logits: Floats) -> None:
        """Set to minus infinity each token that cannot come next."""

    def allows(self, token_id: int) -> bool:
        """A last word on the chosen token, for what is too rare to be worth a mask."""

    def advance(self, token_id: int) -> None: ...


class TokenChooser:
    def __init__(
        self,
        prompt_ids: Sequence[int],
        options: GenerationOptions,
        end_token_ids: list[int],
        grammar: Constraint | None,
    ) -> None:
        self._options = options
        self._end_token_ids = end_token_ids
        self._grammar = grammar
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._seen = set(prompt_ids if options.repetition_penalty != 1 else ())
        self._counts: Counter[int] = Counter()  # of new tokens only
        self._biased = np.fromiter(options.logit_bias or (), np.intp)
        self._biases = np.fromiter((options.logit_bias or {}).values(), np.float32)
        self._adjusts = options.repetition_penalty != 1 or any(
            (options.presence_penalty, options.frequency_penalty, options.logit_bias, options.num_tokens_to_generate)
        )

    def choose(self, logits: Floats, index: int) -> int:
        """New token number `index`. `logits` is left as it was."""
        if self._adjusts or self._grammar:
            logits = self._adjusted(logits.copy())
        if self._grammar:
            self._grammar.forbid(logits)
        token_id = self._pick(logits, index)
        while self._grammar and not self._grammar.allows(token_id):
            logits[token_id] = -np.inf
            token_id = self._pick(logits, index)
        if self._adjusts:
            self._seen.add(token_id)
            self._counts[token_id] += 1
        if self._grammar:
            self._grammar.advance(token_id)
        return token_id

    def _pick(self, logits: Floats, index: int) -> int:
        token_id = likeliest_token(logits)
        return filters.sample(logits, self._options, filters.uniform(self._seed, index)) if self.samples else token_id

    @property
    def samples(self) -> bool:
        return not self._options.deterministic

    def guess(self, logits: Floats) -> tuple[int, float]:
        """From another model's logits, which it may change: the likeliest choice, and its probability.

        A sampled token is guessed the same way. Repeating its draw on the other model's odds is right no more often.
        """
        logits = self._adjusted(logits) if self._adjusts else logits
        token_id = likeliest_token(logits)
        return token_id, 1 / float(np.exp(logits - logits[token_id]).sum())

    def _adjusted(self, logits: Floats) -> Floats:
        options = self._options
        if options.logit_bias:
            logits[self._biased] += self._biases
        if options.repetition_penalty != 1:
            filters.penalize_repeats(logits, self._seen, options.repetition_penalty)
        if options.presence_penalty or options.frequency_penalty:
            filters.penalize_counts(logits, self._counts, options.presence_penalty, options.frequency_penalty)
        if options.num_tokens_to_generate:
            logits[self._end_token_ids] = -np.inf
        return logits


def likeliest_token(logits: Floats) -> int:
    token_id = int(logits.argmax())  # the first NaN, if there is one
    if not math.isfinite(logits[token_id]):
        raise StillshapeError("The model's logits are not finite: its weights are damaged, or it has overflowed.")
    return token_id
