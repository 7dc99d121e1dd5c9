"""What float16 can be trusted with, given how large each value grew on sample text."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from stillshape.arrays import Floats

# float16 ends at 65504, and loses digits below 2^-14. The margins are for text unlike the sample.
LARGEST_PEAK = 2.0**13
SMALLEST_PEAK = 2.0**-10
# A softmax turns absolute errors into relative ones. Above this, float16's steps are 1/16 or more.
LARGEST_SOFTMAX_INPUT = 64.0

RESTORED = ".restored"  # ends the name of a measured value that has come back from scaled storage


def fits_float16(peak: float) -> bool:
    return peak == 0 or SMALLEST_PEAK <= peak <= LARGEST_PEAK


def scale_into_float16(peak: float) -> float:
    """The power of two that brings values into the middle of float16's range, or 1 if they fit."""
    return 1.0 if fits_float16(peak) else 2.0 ** min(6 - math.ceil(math.log2(peak)), 100)


@dataclass(frozen=True)
class Ranges:
    """A value that was not measured is taken to fit."""

    peaks: Mapping[str, float] = field(default_factory=dict)  # operator -> its output's largest magnitude
    typical_inputs: Mapping[str, Floats] = field(default_factory=dict)  # linear module -> each input's median

    def fits(self, name: str) -> bool:
        return fits_float16(self.peaks.get(name.removesuffix(RESTORED), 0))

    def too_coarse_for_softmax(self, name: str) -> bool:
        return self.peaks.get(name, 0) > LARGEST_SOFTMAX_INPUT

    def storage_scale(self, name: str) -> float:
        return scale_into_float16(self.peaks.get(name, 0))
