"""What steps cost and how often guesses are right, learnt as the model runs."""

import math
import statistics
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

_ROWS_AS_COSTLY_AS_MEMORY = 8  # a first guess
_SHARPNESSES = (3, 2, 1)  # the first is used until they can be told apart
_SIZES_TO_TELL_CURVES_APART, _ERRORS_KEPT = 3, 20
_TIMINGS_KEPT, _STEPS_UNTIL_STALE = 5, 200
_PRIOR_TRIALS, _MOST_TRIALS = 4, 200


class _Timing(NamedTuple):
    seconds: float
    rows: int
    number: int


@dataclass
class _Curve:
    """Seconds for a number of rows: the sum of two parts at sharpness 1, and nearly the larger of them at 3."""

    sharpness: int
    memory: float = _ROWS_AS_COSTLY_AS_MEMORY
    row: float = 1.0
    misfit: float = 0.0  # its recent squared errors, in logarithms

    def seconds(self, rows: int) -> float:
        return math.pow(self.memory**self.sharpness + (self.row * rows) ** self.sharpness, 1 / self.sharpness)

    def pass_through(self, timing: _Timing) -> None:
        scale = timing.seconds / self.seconds(timing.rows)
        self.memory, self.row = self.memory * scale, self.row * scale

    def move_towards(self, timing: _Timing) -> None:
        """Each part moves by its share of the time. A step can be delayed by any amount, so slow ones count less."""
        expected = self.seconds(timing.rows)
        error = min(math.log(timing.seconds / expected), 0.5)
        memory_share = (self.memory / expected) ** self.sharpness
        self.memory *= math.exp(error / 3 * memory_share)
        self.row *= math.exp(error / 3 * (1 - memory_share))
        self.misfit += (error**2 - self.misfit) / _ERRORS_KEPT


class StepCost:
    """A step waits for memory and for its rows' arithmetic. Processors differ in how far the two overlap, so several
    curves are fitted, and the closest is used.

    Each size of step has one vote in the fit, however often it runs: steps of one size cannot tell the two apart.
    """

    def __init__(self) -> None:
        self._observed = 0
        self._recent: dict[int, deque[_Timing]] = {}  # by size
        self._curves = [_Curve(sharpness) for sharpness in _SHARPNESSES]
        self._closest = self._curves[0]

    @property
    def known(self) -> bool:
        return bool(self._recent)

    def seconds(self, rows: int) -> float:
        return self._closest.seconds(rows)

    def least_seconds(self, rows: int) -> float:
        """No more than such steps have lately taken, so that a poor fit cannot pass for a saving."""
        timed = [timing.seconds for timing in self._recent.get(_size(rows), ()) if timing.rows == rows]
        return min(self.seconds(rows), statistics.median_low(timed or [math.inf]))

    def observe(self, rows: int, seconds: float) -> None:
        self._observed += 1
        if self._observed == 1:  # it may have had to read the weights from disk
            return
        timing = _Timing(max(seconds, 1e-9), rows, self._observed)
        if not self.known:
            for curve in self._curves:
                curve.pass_through(timing)
        self._recent.setdefault(_size(rows), deque(maxlen=_TIMINGS_KEPT)).append(timing)
        for size, timings in list(self._recent.items()):
            if timings[-1].number + _STEPS_UNTIL_STALE < self._observed:
                del self._recent[size]
            else:
                median = sorted(timings)[(len(timings) - 1) // 2]
                for curve in self._curves:
                    curve.move_towards(median)
        if len(self._recent) >= _SIZES_TO_TELL_CURVES_APART:
            self._closest = min(self._curves, key=lambda curve: curve.misfit)


def _size(rows: int) -> int:
    """Two sizes for each doubling of the rows."""
    return (rows * rows).bit_length()


class HitRates:
    """For each kind of guess, the share of recent ones that were right."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, int]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        return self._rates.get(kind, (prior, 0))[0]

    def record(self, kind: Hashable, prior: float, hit: bool) -> None:
        rate, trials = self._rates.get(kind, (prior, _PRIOR_TRIALS))
        self._rates[kind] = rate + (hit - rate) / (trials + 1), min(trials + 1, _MOST_TRIALS)
