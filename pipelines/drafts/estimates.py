"""What steps cost and how often guesses are right, learnt as the model runs."""

import math
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

_ROWS_AS_COSTLY_AS_MEMORY = 8  # a first guess
_SHARPNESS = 3
_TIMINGS_KEPT, _STEPS_UNTIL_STALE = 5, 200
_PRIOR_TRIALS, _MOST_TRIALS = 4, 200


class _Timing(NamedTuple):
    seconds: float
    rows: int
    number: int


class StepCost:
    """A step waits for memory or for its rows' arithmetic. Its time is taken as a smooth maximum of the two.

    Each size of step has one vote in the fit, however often it runs: steps of one size cannot tell the two apart.
    """

    def __init__(self) -> None:
        self._observed = 0
        self._recent: dict[int, deque[_Timing]] = {}  # by size: two sizes for each doubling of the rows
        self._memory, self._row = float(_ROWS_AS_COSTLY_AS_MEMORY), 1.0  # seconds, once known

    @property
    def known(self) -> bool:
        return bool(self._recent)

    def seconds(self, rows: int) -> float:
        return math.pow(self._memory**_SHARPNESS + (self._row * rows) ** _SHARPNESS, 1 / _SHARPNESS)

    def observe(self, rows: int, seconds: float) -> None:
        self._observed += 1
        if self._observed == 1:  # it may have had to read the weights from disk
            return
        timing = _Timing(max(seconds, 1e-9), rows, self._observed)
        if not self.known:
            scale = timing.seconds / self.seconds(rows)
            self._memory, self._row = self._memory * scale, self._row * scale
        self._recent.setdefault((rows * rows).bit_length(), deque(maxlen=_TIMINGS_KEPT)).append(timing)
        for size, timings in list(self._recent.items()):
            if timings[-1].number + _STEPS_UNTIL_STALE < self._observed:
                del self._recent[size]
            else:
                self._move_towards(sorted(timings)[(len(timings) - 1) // 2])

    def _move_towards(self, timing: _Timing) -> None:
        """Each part moves by its share of the time. A step can be delayed by any amount, so slow ones count less."""
        expected = self.seconds(timing.rows)
        change = min(math.log(timing.seconds / expected), 0.5) / 3
        memory_share = (self._memory / expected) ** _SHARPNESS
        self._memory *= math.exp(change * memory_share)
        self._row *= math.exp(change * (1 - memory_share))


class HitRates:
    """For each kind of guess, the share of recent ones that were right."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, int]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        return self._rates.get(kind, (prior, 0))[0]

    def record(self, kind: Hashable, prior: float, hit: bool) -> None:
        rate, trials = self._rates.get(kind, (prior, _PRIOR_TRIALS))
        self._rates[kind] = rate + (hit - rate) / (trials + 1), min(trials + 1, _MOST_TRIALS)
