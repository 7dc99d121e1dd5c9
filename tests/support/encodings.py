"""Matrices of random codes and scales, in any encoding."""

import numpy as np

from stillshape.graph_tools.weights.encodings import BLOCK, ENCODINGS, SUPERBLOCK, Scales
from stillshape.graph_tools.weights.quantized import Quantized

QUANTIZED = [name for name, encoding in ENCODINGS.items() if encoding.is_quantized]
_SCALE_RANGES = {
    Scales.NONE: (1, 2, np.uint8),
    Scales.NIBBLES: (0, 16, np.uint8),
    Scales.SIX_BITS: (0, 64, np.uint8),
    Scales.SIGNED_SIX_BITS: (-32, 32, np.int8),
    Scales.SIGNED_BYTES: (-128, 128, np.int8),
    Scales.EXPONENTS: (120, 128, np.uint8),
    Scales.FLOAT8: (0, 127, np.uint8),
}


def two_of_four(random, *shape):
    """A mask that keeps two of every four neighbours."""
    return (random.random((np.prod(shape) // 4, 4)).argsort() < 2).reshape(shape)


def random_codes(name, rows, width, seed=0):
    encoding, random, blocks = ENCODINGS[name], np.random.default_rng(seed), -(-width // BLOCK)
    half = 1 << encoding.bits - 1
    codes = random.integers(-half, half, (rows, blocks, BLOCK), np.int8)
    if encoding.keeps_two_of_four:
        codes *= two_of_four(random, *codes.shape)

    def floats(*shape, dtype="float16"):
        return (random.uniform(0.5, 1, shape) * random.choice([-1, 1], shape)).astype(dtype)

    def scales():
        shape = rows, encoding.steps_in(blocks)
        if encoding.scales == Scales.FLOAT16:
            return floats(*shape)
        low, high, dtype = _SCALE_RANGES[encoding.scales]
        return random.integers(low, high, shape, dtype)

    return Quantized(
        encoding,
        codes,
        scales(),
        scales() if encoding.has_minima else None,
        floats(rows, -(-blocks // SUPERBLOCK), 1 + encoding.has_minima) if encoding.super_scale else None,
        floats(rows, dtype=encoding.row_scales) if encoding.row_scales else None,
    )
