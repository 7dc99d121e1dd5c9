"""Log-probabilities of a sequence's tokens, at a tenth of the memory that objects would take."""

from array import array
from collections.abc import Iterator

from stillshape.pipelines.results import TokenLogprob


class ScoreTable:
    """Every entry has equally many likeliest tokens. One thread may append while another reads."""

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
