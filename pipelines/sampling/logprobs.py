"""Log-probabilities under the model's own distribution."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from stillshape.arrays import Floats
from stillshape.pipelines.results import TokenLogprob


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


class ScoreTable:
    """A sequence's, in a tenth of the memory that objects would take. Every entry has equally many likeliest tokens.

    One thread may append while another reads.
    """

    def __init__(self) -> None:
        self._own, self._top_ids, self._top = array("d"), array("i"), array("d")
        self._width = 0

    def __len__(self) -> int:
        return len(self._own)

    def __getitem__(self, index: int) -> TokenLogprob:
        span = slice(index * self._width, (index + 1) * self._width)
        return TokenLogprob(self._own[index], dict(zip(self._top_ids[span], self._top[span], strict=True)))

    def __iter__(self) -> Iterator[TokenLogprob]:
        return (self[index] for index in range(len(self)))

    def append(self, score: TokenLogprob) -> None:
        self._width = len(score.top)
        self._top_ids.extend(score.top)
        self._top.extend(score.top.values())
        self._own.append(score.logprob)
