"""The table of encodings. kernels/encodings.c is the same table for the kernels, and docs/model-format.md has the bits.

A weight is step * value + minimum, where the value is what its code stands for.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import assert_never

PANEL = 16  # rows
BLOCK = 32  # inputs
SUPERBLOCK = 8  # blocks
LINE = 64  # bytes

# Each line of a block has fields, from its lowest bit on: a group of 4 inputs, its codes' first bit, and how many.
Lines = tuple[tuple[tuple[int, int, int], ...], ...]


def _plane(first: int, width: int, groups: int = 8) -> Lines:
    """These bits of each code, with as many neighbouring groups in a line as fit."""
    together = 8 // width
    return tuple(tuple((at + i, first, width) for i in range(together)) for at in range(0, groups, together))


_PLANES = {8: _plane(0, 8), 6: _plane(0, 4) + _plane(4, 2), 5: _plane(0, 4) + _plane(4, 1), 4: _plane(0, 4)}
_TIGHT: dict[int, Lines] = {  # most groups lie whole in a line, so that one mask unpacks them
    6: tuple(((4 * half + line, 0, 6), (4 * half + 3, 2 * line, 2)) for half in range(2) for line in range(3)),
    5: (
        ((0, 0, 5), (5, 0, 3)),
        ((1, 0, 5), (7, 3, 1), (5, 3, 2)),
        ((2, 0, 5), (6, 0, 3)),
        ((3, 0, 5), (7, 4, 1), (6, 3, 2)),
        ((4, 0, 5), (7, 0, 3)),
    ),
    4: _PLANES[4],
    3: (
        ((0, 0, 3), (1, 0, 3), (6, 0, 2)),
        ((2, 0, 3), (3, 0, 3), (7, 0, 2)),
        ((4, 0, 3), (5, 0, 3), (6, 2, 1), (7, 2, 1)),
    ),
    2: _plane(0, 2),
}
_PICKED = _plane(0, 4, groups=4) + _plane(4, 2, groups=4)  # of the kept codes, each with its place above it


class Scales(Enum):
    """What is stored for each step."""

    NONE = auto()
    NIBBLES = auto()  # indices into the encoding's multipliers
    SIX_BITS = auto()
    SIGNED_SIX_BITS = auto()
    SIGNED_BYTES = auto()
    FLOAT16 = auto()
    EXPONENTS = auto()  # of two, plus 128
    FLOAT8 = auto()  # E4M3 with no sign, which is twice the step


@dataclass(frozen=True)
class Encoding:
    name: str
    bits: int  # of a code, or of a float
    lines: Lines = ()  # none for floats
    scales: Scales = Scales.NONE
    step_inputs: int = BLOCK  # that share a step
    has_headers: bool = False  # the scales of a superblock precede it. Otherwise each block has its own
    has_minima: bool = False  # in a header they are stored as the scales are. In a block they are float16 zero points
    super_scale: float = 0  # if not 0, a header begins with float16 scales, which count in this unit
    row_scales: str | None = None  # the type of the scales that end a panel
    values: tuple[int, ...] = ()  # by code. With none, a code is its own value
    multipliers: tuple[int, ...] = ()
    keeps_two_of_four: bool = False
    sparse_name: str | None = None  # of its form with a bitmask

    @property
    def is_quantized(self) -> bool:
        return bool(self.lines)

    def steps_in(self, blocks: int) -> int:
        return -(-blocks * BLOCK // self.step_inputs)

    def scale_bytes(self, blocks: int) -> int:
        """Of a panel's scales for one block, or for a superblock of so many. Narrow ones fill a whole superblock."""
        whole, present = PANEL * self.steps_in(SUPERBLOCK), PANEL * self.steps_in(blocks)
        match self.scales:
            case Scales.NONE:
                return 0
            case Scales.NIBBLES:
                return whole // 2
            case Scales.SIX_BITS | Scales.SIGNED_SIX_BITS:
                return whole * 6 // 8
            case Scales.SIGNED_BYTES | Scales.EXPONENTS | Scales.FLOAT8:
                return present
            case Scales.FLOAT16:
                return 2 * present
            case _:
                assert_never(self.scales)

    def matrix_bytes(self, rows: int, width: int) -> int:
        """When dense."""
        panels, blocks = -(-rows // PANEL), -(-width // BLOCK)
        if not self.is_quantized:
            return panels * PANEL * width * self.bits // 8
        together, super_scales = SUPERBLOCK if self.has_headers else 1, 2 * PANEL if self.super_scale else 0
        whole, rest = divmod(blocks, together)
        scales = whole * (super_scales + self.scale_bytes(together))
        scales += super_scales + self.scale_bytes(rest) if rest else 0
        row_scales = PANEL * {None: 0, "float16": 2, "float32": 4}[self.row_scales]
        return panels * (blocks * LINE * len(self.lines) + scales * (1 + self.has_minima) + row_scales)


def _with_headers(name: str, bits: int, scales: Scales, super_scale: float = 0) -> Encoding:
    return Encoding(name, bits, _TIGHT[bits], scales, has_headers=True, super_scale=super_scale)


def _own(*values: int) -> Encoding:
    """The values are Lloyd's for real models' weights. A negative multiplier mirrors them, as they are lopsided."""
    bits = len(values).bit_length() - 1
    multipliers = 9, -13, 15, -16, 17, -18, 19, -20, 22, -23, 25, -28, 32, -40, 64, -127
    table = _with_headers(f"table{bits}", bits, Scales.NIBBLES)
    return replace(table, row_scales="float16", values=values, multipliers=multipliers)


def _grid(name: str, unit: float, values: tuple[int, ...], step_inputs: int = BLOCK) -> Encoding:
    """For one of llama.cpp's types whose codes index a grid of vectors: the values that those vectors hold."""
    table = _with_headers(name, len(values).bit_length() - 1, Scales.NIBBLES, unit)
    return replace(table, step_inputs=step_inputs, values=values, multipliers=tuple(range(1, 32, 2)))


_IQ4 = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # twice E2M1's
_SIGNED_ODD = tuple(range(-15, 16, 2))

FLOAT32, FLOAT16 = Encoding("float32", 32), Encoding("float16", 16)
# These four are by their bits.
EVEN = {
    bits: Encoding(
        f"int{bits}", bits, lines, Scales.FLOAT16, sparse_name={8: "sparse_int8", 4: "sparse_int4"}.get(bits)
    )
    for bits, lines in _PLANES.items()
}
SHIFTED = {bits: replace(EVEN[bits], name=f"shifted_int{bits}", has_minima=True, sparse_name=None) for bits in (5, 4)}
COMPACT = {
    bits: Encoding(f"compact_int{bits}", bits, _TIGHT[bits], Scales.SIGNED_BYTES, row_scales="float16")
    for bits in (6, 5, 4)
}
TABLES = {
    4: _own(-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27),
    3: _own(-32, -20, -12, -6, 0, 6, 14, 24),
    2: _own(-30, -10, 4, 21),
}
TWO_OF_FOUR = Encoding("two_of_four", 4, _PICKED, Scales.FLOAT16, 64, has_headers=True, keeps_two_of_four=True)
_OF_OTHER_FORMATS = (
    replace(_with_headers("q6_k", 6, Scales.SIGNED_BYTES, 1), step_inputs=16),
    replace(_with_headers("q5_k", 5, Scales.SIX_BITS, 1), has_minima=True),
    replace(_with_headers("q4_k", 4, Scales.SIX_BITS, 1), has_minima=True),
    replace(_with_headers("q3_k", 3, Scales.SIGNED_SIX_BITS, 1), step_inputs=16),
    replace(_with_headers("q2_k", 2, Scales.NIBBLES, 1), step_inputs=16, has_minima=True, multipliers=(*range(16),)),
    replace(_with_headers("iq4_nl", 4, Scales.FLOAT16), values=_IQ4),
    replace(_with_headers("iq4_xs", 4, Scales.SIGNED_SIX_BITS, 1), values=_IQ4),
    _grid("iq3_s", 1, _SIGNED_ODD),
    _grid("iq3_xxs", 1 / 2, (-31, *range(-26, 27, 4), 31)),
    _grid("iq2", 1 / 8, (-43, -25, -8, 0, 0, 8, 25, 43), step_inputs=16),
    _grid("iq1_m", 1 / 8, (-9, -7, -1, 0, 0, 1, 7, 9), step_inputs=16),
    replace(_grid("iq1_s", 1 / 8, (-7, 0, 1, 9)), multipliers=_SIGNED_ODD),
    replace(_with_headers("ternary", 2, Scales.NONE, 1), values=(-1, 0, 1, 2)),
    replace(_with_headers("mxfp4", 4, Scales.EXPONENTS), values=_FP4),
    replace(_with_headers("nvfp4", 4, Scales.FLOAT8), step_inputs=16, row_scales="float32", values=_FP4),
)
ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        *(FLOAT32, FLOAT16, *EVEN.values(), *SHIFTED.values(), *COMPACT.values()),
        *(*TABLES.values(), TWO_OF_FOUR, *_OF_OTHER_FORMATS),
    )
}
FINE_INT8 = "fine_int8"  # what a graph may call int8, to have its inputs rounded more finely
