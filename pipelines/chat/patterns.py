"""A schema's `pattern` or `format`, as a tree over characters. A grammar can then spell each character in every way."""

import functools
import itertools
import re
import re._parser as sre  # type: ignore[import-not-found]
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tokenizers

Ranges = tuple[tuple[int, int], ...]  # of code points: inclusive, rising and apart

_MOST_MATCHING_STEPS = 100_000
_LAST_NAMED = 0x323AF  # no script or category but "other" goes past this
_DIALECT = re.compile(r"\\[pP]\{[\w =]{1,40}\}|\\u\{[0-9A-Fa-f]{1,6}\}|\\.|\(\?<[A-Za-z_]\w*>|\[\^\]|[\[\]]", re.DOTALL)


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Series:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Either:
    options: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    part: "Pattern"
    least: int
    most: int | None


Pattern = Characters | Series | Either | Repeat


class NotRegular(Exception):
    """Its message says what the pattern has that a grammar cannot follow."""


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(joined[-1][1], last)
        else:
            joined.append((first, last))
    return tuple(joined)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Surrogates are no characters, so they are in neither."""
    edges = [(-1, -1), *merged([*ranges, (0xD800, 0xDFFF)]), (sys.maxunicode + 1, sys.maxunicode + 1)]
    return tuple((end + 1, start - 1) for (_, end), (start, _) in itertools.pairwise(edges) if start - end > 1)


def without(ranges: Ranges, others: Ranges) -> Ranges:
    return complement([*complement(ranges), *others])


def ranges_of(characters: str) -> Ranges:
    return merged((ord(each), ord(each)) for each in characters)


def holds(ranges: Ranges, character: str) -> bool:
    return any(first <= ord(character) <= last for first, last in ranges)


ANY = complement(())
_ANY_TEXT = Repeat(Characters(ANY), 0, None)
# As in ECMA 262, which JSON Schema names.
_DIGITS = ((0x30, 0x39),)
_WORD = (*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_SPACES = merged([*ranges_of(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000"), (0x2000, 0x200A)])
_CATEGORIES = {"DIGIT": _DIGITS, "WORD": _WORD, "SPACE": _SPACES}

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = "[0-9a-fA-F]{1,4}"
_LAST_TWO = f"({_GROUP}:{_GROUP}|{_IPV4})"
_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}{_LAST_TWO}",
        *(  # so many groups before the "::", and at most seven in all
            f"{':'.join([_GROUP] * before)}::({after})"
            for before in range(8)
            for after in ["", *[_GROUP] * (before < 7), *[f"({_GROUP}:){{0,{5 - before}}}{_LAST_TWO}"] * (before < 6)]
        ),
    ]
)
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_URI = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
FORMATS = {  # any other is only a description
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[[0-9a-fA-F:.]+\])?{_IN_URI}(#{_IN_URI})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


@functools.lru_cache(256)
def read_pattern(text: str) -> Pattern:
    """Of the whole texts in which it finds a match."""
    try:
        parsed = sre.parse(_in_pythons_dialect(text))
        return _series(list(parsed), parsed.state.flags, True, True)
    except (re.error, OverflowError, RecursionError) as error:
        raise NotRegular(f"is not valid: {error}") from None


def matches(pattern: Pattern, text: str) -> bool:
    """It follows every place at once, where Python's own matching could backtrack for ever."""
    steps = itertools.count()

    def ends(node: Pattern, starts: set[int]) -> set[int]:
        if any(next(steps) > _MOST_MATCHING_STEPS for _ in (None, *starts)):
            raise NotRegular("takes too long to match")
        match node:
            case Characters(ranges):
                return {start + 1 for start in starts if start < len(text) and holds(ranges, text[start])}
            case Series(parts):
                return functools.reduce(lambda places, part: places and ends(part, places), parts, starts)
            case Either(options):
                return set().union(*(ends(option, starts) for option in options))
            case Repeat(part, least, most):
                for _ in range(min(least, len(text) + 1)):  # more can only be empty matches
                    starts = ends(part, starts)
                found, count = set(starts), least
                while starts and count != most:
                    starts, count = ends(part, starts) - found, count + 1
                    found |= starts
                return found

    return len(text) in ends(pattern, {0})


def _series(items: list[Any], flags: int, opens: bool, closes: bool) -> Pattern:
    """`opens` and `closes`: the match begins or ends here, so other text may stand there unless it is anchored."""
    while opens and items and items[0] in ((sre.AT, sre.AT_BEGINNING), (sre.AT, sre.AT_BEGINNING_STRING)):
        items, opens = items[1:], False
    while closes and items and items[-1] in ((sre.AT, sre.AT_END), (sre.AT, sre.AT_END_STRING)):
        items, closes = items[:-1], False
    parts = [
        _item(kind, held, flags, opens and index == 0, closes and index == len(items) - 1)
        for index, (kind, held) in enumerate(items)
    ]
    return Series(tuple(parts)) if parts or not (opens or closes) else _ANY_TEXT


def _item(kind: Any, held: Any, flags: int, opens: bool, closes: bool) -> Pattern:
    node: Pattern
    if kind is sre.BRANCH:
        return Either(tuple(_series(list(option), flags, opens, closes) for option in held[1]))
    if kind is sre.SUBPATTERN:
        return _series(list(held[3]), (flags | held[1]) & ~held[2], opens, closes)
    if kind in (sre.MAX_REPEAT, sre.MIN_REPEAT):
        node = Repeat(
            _series(list(held[2]), flags, False, False), held[0], None if held[1] is sre.MAXREPEAT else held[1]
        )
    elif kind is sre.ANY:
        node = Characters(ANY if flags & re.DOTALL else complement(ranges_of("\n")))
    elif kind in (sre.LITERAL, sre.NOT_LITERAL, sre.IN):
        members = held if kind is sre.IN else [(sre.NEGATE, None)] * (kind is sre.NOT_LITERAL) + [(sre.LITERAL, held)]
        node = Characters(_class(members, bool(flags & re.IGNORECASE)))
    else:
        raise NotRegular("looks around, refers back or has an anchor inside it")
    return Series((*[_ANY_TEXT] * opens, node, *[_ANY_TEXT] * closes)) if opens or closes else node


def _class(members: list[Any], ignores_case: bool) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for kind, held in members:
        if kind is sre.CATEGORY:
            listed = _CATEGORIES[str(held).rpartition("_")[2]]
            ranges += complement(listed) if "_NOT_" in str(held) else listed
        elif kind is not sre.NEGATE:
            ranges.append(held if kind is sre.RANGE else (held, held))
    if ignores_case:
        cased = (chr(code) for first, last in ranges for code in range(first, min(last, 0x52F) + 1))
        ranges += ranges_of("".join(other for each in cased if len(other := each.swapcase()) == 1))
    return complement(ranges) if members[0][0] is sre.NEGATE else complement(complement(ranges))


def _in_pythons_dialect(pattern: str) -> str:
    is_in_class = False

    def translated(found: re.Match[str]) -> str:
        nonlocal is_in_class
        text = found[0]
        if text in "[]":
            text, is_in_class = r"\[" if text == "[" and is_in_class else text, text == "["
        elif text[:3] in (r"\p{", r"\P{"):
            ranges = _property(text[3:-1].rpartition("=")[2])
            listed = "".join(
                rf"\U{first:08x}-\U{last:08x}" for first, last in (ranges if text[1] == "p" else complement(ranges))
            )
            text = listed if is_in_class else f"[{listed}]"
        elif text.startswith(r"\u{"):
            text = rf"\U{text[3:-1]:0>8}"
        elif text.startswith("(?<") and not is_in_class:
            text = "(?:"
        return {"[^]": r"[\s\S]", r"\z": r"\Z"}.get(text, text)

    return _DIALECT.sub(translated, pattern)


@functools.lru_cache(64)
def _property(name: str) -> Ranges:
    """Python knows no scripts, but the regular expressions of `tokenizers` do."""
    try:
        runs = tokenizers.pre_tokenizers.Split(tokenizers.Regex(rf"\p{{{name}}}+"), "removed", invert=True)
    except Exception:  # tokenizers raises plain Exception
        raise NotRegular(f"names the unknown property {name!r}") from None
    return merged(
        (first + start, first + end - 1)
        for first, last in ((0, 0xD7FF), (0xE000, _LAST_NAMED))
        for _, (start, end) in runs.pre_tokenize_str("".join(map(chr, range(first, last + 1))))
    )
