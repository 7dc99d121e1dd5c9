"""The tokens that a draft chooses among. The head is much of a draft's bytes, and it reads only their rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from stillshape.arrays import Array, Floats
from stillshape.graph_tools.weights.encodings import PANEL

_COMMON_SHARE = 16  # of the vocabulary, from its start: a tokenizer numbers its tokens roughly by frequency
_FEWEST_COMMON = 2048
_PLAUSIBLE = 8.0  # logits below the large model's best
_MOST_PLAUSIBLE = 64  # panels, from one row
_REMEMBERED = 256  # tokens, for which a plausible panel stays


class Shortlist:
    """One request's, in panels: the common tokens, those of its text, and those that the model lately found plausible.

    So it follows the text into code or another language, and nothing passes from one request to another.
    """

    def __init__(self, vocabulary: int) -> None:
        self._until = np.zeros(-(-vocabulary // PANEL), np.int32)  # the length of text up to which each is listed
        self._until[: max(vocabulary // _COMMON_SHARE, _FEWEST_COMMON) // PANEL] = np.iinfo(np.int32).max
        self._length = 0

    def follow(self, token_ids: Sequence[int], logits: Floats) -> None:
        """The text has grown to these tokens. The large model chose the last from these logits."""
        plausible = np.flatnonzero(logits > logits.max() - _PLAUSIBLE)
        if len(plausible) > _MOST_PLAUSIBLE:
            plausible = plausible[np.argpartition(logits[plausible], -_MOST_PLAUSIBLE)[-_MOST_PLAUSIBLE:]]
        written, self._length = np.array(token_ids[self._length :], np.intp), len(token_ids)
        panels = np.concatenate([plausible, written]) // PANEL
        self._until[panels] = np.maximum(self._until[panels], self._length + _REMEMBERED)

    @property
    def listed(self) -> Array:
        return self._until > self._length


def joined(shortlists: Iterable[Shortlist]) -> Array:
    """The panels that any of them lists, in order."""
    return np.flatnonzero(np.logical_or.reduce([each.listed for each in shortlists]))
