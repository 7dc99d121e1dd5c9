"""Numbers within bounds, in every usual spelling. Expressions are for terminals."""

import math
import re
import sys
from decimal import Decimal

from stillshape.pipelines.chat.schemas import Bound
from stillshape.pipelines.sampling.grammar import any_of

_WHOLE = "(0|[1-9][0-9]{0,307})"
_FRACTION = r"(\.[0-9]+)?"
_ZERO, _LARGEST = Bound(Decimal(0)), Bound(Decimal(repr(sys.float_info.max)))
_SMALLEST_EXPONENT = -324  # of a float


def numbers_between(low: Bound | None, high: Bound | None, *, whole: bool) -> list[str]:
    """Alternatives. There are none if no number lies there."""
    if whole:
        low = low and Bound(Decimal(math.floor(low.value) + 1 if low.is_open else math.ceil(low.value)))
        high = high and Bound(Decimal(math.ceil(high.value) - 1 if high.is_open else math.floor(high.value)))
    found = _magnitudes(max(low or _ZERO, _ZERO), high, whole)
    if low is None or low.value < 0:
        least = max(_negated(high) if high else _ZERO, _ZERO)
        found += [f'"-" {each}' for each in _magnitudes(least, low and _negated(low), whole)]
    return found


def _negated(bound: Bound) -> Bound:
    return Bound(bound.value.copy_negate() if bound.value else Decimal(0), bound.is_open)


def _magnitudes(low: Bound, high: Bound | None, whole: bool) -> list[str]:
    if high and (low.value > high.value or (low.value == high.value and (low.is_open or high.is_open))):
        return []
    if whole:
        return [_within(f"/{_WHOLE}/", low, high)]
    found = [_within(f"/{_WHOLE}{_FRACTION}/", low, high)]
    # With an exponent there is one digit before the point, so only the first and the last power bound the digits.
    high = high if high and high.value <= _LARGEST.value else _LARGEST
    if high.value and low.value <= high.value:
        first, last = low.value.adjusted() if low.value else _SMALLEST_EXPONENT, high.value.adjusted()
        for start, end in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
            least = Bound(low.value.scaleb(-start), low.is_open) if start == first else _ZERO
            most = Bound(high.value.scaleb(-end), high.is_open) if end == last else None
            if start <= end:
                found.append(f"{_within(f'/[1-9]{_FRACTION}/', least, most)} /[eE]/ {_exponents(start, end)}")
    return found


def _exponents(first: int, last: int) -> str:
    signed = ((r"/\+?0{0,2}/", max(first, 0), last), ("/-0{0,2}/", max(-last, 1), -first))
    return any_of(
        f"{sign} {_within(f'/{_WHOLE}/', Bound(Decimal(least)), Bound(Decimal(most)))}"
        for sign, least, most in signed
        if least <= most
    )


def _within(spelled: str, low: Bound, high: Bound | None) -> str:
    conditions = [spelled, *([_above(low.value, or_equal=not low.is_open)] if low != _ZERO else [])]
    conditions += [f"~{_above(high.value, or_equal=high.is_open)}"] if high else []
    return f"({' & '.join(conditions)})"


def _above(bound: Decimal, *, or_equal: bool) -> str:
    """A greater number is longer, or agrees with the bound up to a greater digit."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for index, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:index]}[{int(digit) + 1}-9][0-9]{{{len(whole) - index - 1}}}{_FRACTION}")
    options += [
        rf"{whole}\.{fraction[:index]}[{int(digit) + 1}-9][0-9]*"
        for index, digit in enumerate(fraction)
        if digit != "9"
    ]
    if or_equal:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return "/" + re.sub("0{8,}", lambda zeros: f"(0{{{len(zeros[0])}}})", "|".join(options)) + "/"
