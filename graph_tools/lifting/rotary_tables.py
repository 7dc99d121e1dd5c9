"""From stored tables of cosines and sines back to the rope parameters of a config."""

import math
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.errors import StillshapeError
from stillshape.patches.rotary import base_frequencies

_ANY_THETA = 10000.0


def read_rope_parameters(cosines: Array, sines: Array, head_size: int) -> dict[str, Any]:
    """The tables are [positions, frequencies]."""
    if cosines.shape != sines.shape or cosines.ndim != 2 or len(cosines) < 2:
        raise StillshapeError("Its rotary tables are damaged: they are not two matrices of one shape.")
    positions, count = cosines.shape
    frequencies, scale = _measure(cosines, sines), float(cosines[0, 0])
    rounding = float(np.finfo(cosines.dtype).eps)

    rows = np.unique(np.geomspace(1, positions - 1, 64).astype(int))
    angles = np.outer(rows, frequencies)
    errors = np.abs(cosines[rows] + 1j * sines[rows] - scale * np.exp(1j * angles))
    if not (scale > 0 and (frequencies > 0).all() and (errors <= scale * (4 * rounding + 4e-7 * angles)).all()):
        raise StillshapeError("Its rotary tables do not turn at a steady rate, as those of every known model do.")

    # A little over, since a patch rounds the number of features down.
    given: dict[str, Any] = {"partial_rotary_factor": min((2 * count + 0.25) / head_size, 1.0)}
    slack = 1e-6 * frequencies + 4 * rounding * np.minimum(frequencies, 2 / positions)
    for theta in _likely_thetas(frequencies) if scale == 1 else []:
        if (np.abs(base_frequencies(2 * count, theta) - frequencies) <= slack).all():
            return given | {"rope_type": "default", "rope_theta": theta}
    # Whatever scaled them, LongRoPE's short factors can say the same: one divides each frequency.
    factors = (base_frequencies(2 * count, _ANY_THETA) / frequencies).tolist()
    scaled = {"rope_type": "longrope", "rope_theta": _ANY_THETA, "attention_factor": scale, "factor": 1.0}
    return given | scaled | {"short_factor": factors, "long_factor": factors}


def _measure(cosines: Array, sines: Array) -> Array:
    """Each row that is twice as far gives the rate more exactly, and the one before says how many turns it has made."""
    frequencies = np.zeros(cosines.shape[1])
    for position in (1 << power for power in range((len(cosines) - 1).bit_length())):
        angles = np.arctan2(sines[position].astype(np.float64), cosines[position].astype(np.float64))
        frequencies = (angles + math.tau * np.rint((frequencies * position - angles) / math.tau)) / position
    return frequencies


def _likely_thetas(frequencies: Array) -> list[float]:
    """The roundest first."""
    middle = len(frequencies) // 2
    with np.errstate(over="ignore"):
        estimate = float(frequencies[middle] ** (-len(frequencies) / middle)) if middle else _ANY_THETA
    thetas = [float(f"{estimate:.{digits}g}") for digits in range(1, 9)]
    return [theta for theta in thetas if 1 < theta < 1e30]
