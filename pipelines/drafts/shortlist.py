"""The tokens that a draft chooses among. The head is much of a draft's bytes, and it reads only their rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.weights.encodings import PANEL

_BANDS = 16  # equal parts of the vocabulary. The first is always listed
_SMALLEST_FIRST_BAND = 2048  # tokens
# The share of a text that only each later band would supply. A tokenizer numbers its tokens roughly by frequency.
_USUAL_RATES = 0.04 * np.log1p(1 / np.arange(1, _BANDS))
_USUAL_WEIGHT = 64  # in tokens of the text itself
_MISS_COST = 0.6  # steps of the large model that are lost, on average, with a token that is not listed
_PLAUSIBLE = 8.0  # logits below the large model's best
_MOST_PLAUSIBLE = 64  # panels, from one row
_REMEMBERED = 256  # tokens, for which a plausible panel stays


class Shortlist:
    """One request's, in panels: those of its text, those that the model lately found plausible, and whole bands.

    A band is listed while the tokens that it would save are worth its bytes. So the list follows the text into code or
    another language, and a head that costs little is read nearly whole. Nothing passes from one request to another.
    """

    def __init__(self, vocabulary: int, head_cost: float) -> None:
        """`head_cost` is that of reading the whole head, in steps of the large model."""
        panels = -(-vocabulary // PANEL)
        self._until = np.zeros(panels, np.int32)  # the length of text up to which each is listed
        self._bands = np.arange(panels) * _BANDS // panels
        self._bands[: _SMALLEST_FIRST_BAND // PANEL] = 0
        self._least_rate = head_cost / _BANDS / _MISS_COST
        self._needs = np.append(np.inf, _USUAL_RATES * _USUAL_WEIGHT)  # tokens that each band alone has supplied
        self._counted, self._length = _USUAL_WEIGHT, 0

    def follow(self, token_ids: Sequence[int], logits: Floats) -> None:
        """The text has grown to these tokens. The large model chose the last from these logits."""
        plausible = np.flatnonzero(logits > logits.max() - _PLAUSIBLE)
        if len(plausible) > _MOST_PLAUSIBLE:
            plausible = plausible[np.argpartition(logits[plausible], -_MOST_PLAUSIBLE)[-_MOST_PLAUSIBLE:]]
        written = np.array(token_ids[self._length :], np.intp) // PANEL
        if self._length:  # the prompt was not guessed
            np.add.at(self._needs, self._bands[written[self._until[written] <= self._length]], 1)
            self._counted += len(written)
        self._length = len(token_ids)
        self._until[np.concatenate([plausible // PANEL, written])] = self._length + _REMEMBERED

    @property
    def listed(self) -> Array:
        return (self._until > self._length) | (self._needs >= self._least_rate * self._counted)[self._bands]


def joined(shortlists: Iterable[Shortlist]) -> Array | None:
    """The panels that any of them lists, in order, or None if that is all."""
    listed = np.logical_or.reduce([each.listed for each in shortlists])
    return None if listed.all() else np.flatnonzero(listed)
