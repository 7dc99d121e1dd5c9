"""A JSON schema as a grammar, in any format. Whatever it allows can be written, in any order and usual spelling.

llguidance's lexer takes the longest lexeme and never goes back. So where two could both go on, they end together.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from stillshape.pipelines.chat import patterns
from stillshape.pipelines.chat.formats import JSON, PYTHON, Elements, Literals, Syntax, Tags
from stillshape.pipelines.chat.number_grammar import numbers_between
from stillshape.pipelines.chat.patterns import ANY, Pattern, Ranges, ranges_of, without
from stillshape.pipelines.chat.schemas import (
    TRACKED_MEMBERS,
    Bound,
    Branch,
    Document,
    Nodes,
    OtherMembers,
    Shape,
    TooComplex,
    type_of,
)
from stillshape.pipelines.sampling.grammar import Lark, any_of, literal

_MOST_RULES = 1 << 14
_MOST_COUNTED = 4094
# A rule's parameter: a bit for each tracked member, a count of further required ones, and a count of optional ones.
_IN_ORDER, _OPTIONAL = f"[{TRACKED_MEMBERS}:52]", "[52:64]"
_ALWAYS = f"le({_OPTIONAL}, 4095)"  # llguidance inlines a rule with no real condition, and loses its parameter
_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", '"': '"', "\\": "\\\\", "/": r"\/"}
_UNKNOWN_ESCAPE = r"\\[^xuUN0-7av\n]"  # Python keeps its backslash, as in "\d"
_NEVER_ESCAPED = ranges_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_ .-")
_ANY_RAW_TEXT = "/(?s:.*)/"
_WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}


class _Quoting(NamedTuple):
    """How a text is spelled. With no quote it is raw."""

    quote: str = ""
    as_python: bool = False


class _Member(NamedTuple):
    key: str | OtherMembers
    nodes: Nodes
    condition: str  # on the rule's parameter
    change: str  # to it
    is_counted: bool


class _Places(NamedTuple):
    """An object's rules: at a member, after one, and after one that is counted."""

    member: str
    after: str
    counted: str

    @classmethod
    def new(cls, lark: Lark) -> "_Places":
        return cls(lark.new_name(), lark.new_name(), lark.new_name())

    def following(self, member: _Member) -> str:
        return f"{self.counted if member.is_counted else self.after}::{member.change} %if {member.condition}"


class SchemaGrammar:
    """With no syntax it is an answer: strict JSON, on one line."""

    def __init__(self, lark: Lark, document: Document, syntax: Syntax | None = None) -> None:
        self._lark, self._document, self._outer = lark, document, syntax
        self._syntax = PYTHON if isinstance(syntax, Tags | Elements) else syntax or JSON  # of nested values
        # With free whitespace, small models write blank lines until they run out of tokens.
        self._space = r"( |\n[ \t]{0,40})?" if syntax else ""
        self._comma = lark.terminal(f"/{self._space},{self._space or ' ?'}/")
        self._names: dict[frozenset[int], str] = {}
        self._undefined: list[tuple[str, Nodes]] = []  # a list and no recursion, since references form chains

    def write(self) -> str:
        outer, root = self._outer, (self._document.root,)
        expression = self._value(root) if outer is None else self._arguments(outer, self._document.branches(root))
        while self._undefined:
            if self._lark.size > _MOST_RULES:
                raise TooComplex("more parts than the limit")
            name, nodes = self._undefined.pop()
            self._lark.define(name, self._either(self._alternatives(self._document.branches(nodes))))
        return expression

    def _arguments(self, outer: Syntax, branches: list[Branch]) -> str:
        branches = [each for branch in branches for each in self._spelled_out(branch) if "object" in each.types]
        if len(branches) > 1 and not isinstance(outer, Literals):  # the parser could not tell which type a value has
            self._document.cannot_enforce("a choice among whole sets of arguments")
        if isinstance(outer, Tags):
            found = [self._tagged_arguments(branch, outer, len(branches) == 1) for branch in branches]
        elif isinstance(outer, Elements):
            found = [self._elements(branch, outer) for branch in branches]
        else:
            found = [self._object(branch, outer.brackets, outer.assign) for branch in branches]
        return self._either(
            [each for each in found if each], lambda: self._arguments(outer, self._document.branches(()))
        )

    def _either(self, expressions: list[str], anything: Callable[[], str] | None = None) -> str:
        if expressions:
            return any_of(dict.fromkeys(expressions))
        self._document.cannot_enforce("a value that nothing satisfies")
        return anything() if anything else self._value(())

    def _value(self, nodes: Nodes) -> str:
        if (key := frozenset(id(node) for node in nodes if node is not True)) not in self._names:
            self._names[key] = self._lark.new_name()
            self._undefined.append((self._names[key], nodes))
        return self._names[key]

    def _spelled_out(self, branch: Branch) -> Iterator[Branch]:
        """A listed array or object becomes a schema, so that it too has every order and spelling."""
        if branch.constants is None:
            yield branch
        for value in branch.constants or ():
            if isinstance(value, dict):
                members = {key: {"const": item} for key, item in value.items()}
                node = {"type": "object", "properties": members, "required": [*value], "additionalProperties": False}
                yield from self._document.branches((node,))
            elif isinstance(value, list):
                items = [{"const": item} for item in value]
                yield from self._document.branches(
                    ({"type": "array", "prefixItems": items, "items": False, "minItems": len(items)},)
                )

    def _alternatives(self, branches: list[Branch]) -> list[str]:
        scalars = [each for branch in branches for each in self._scalars(branch)]
        strings = [each for branch in branches for each in self._strings(branch)]
        return [*([self._lark.terminal(any_of(scalars))] if scalars else []), *strings, *self._rules(branches)]

    def _rules(self, branches: list[Branch]) -> list[str]:
        """The alternatives that no one regular expression can match."""
        found = []
        for branch in (each for listed in branches for each in self._spelled_out(listed)):
            found += [self._array(branch)] if "array" in branch.types else []
            found += [self._object(branch, "{}", ":" * self._syntax.bare_keys)] if "object" in branch.types else []
            found += [self._multiples(branch)] if "integer" in branch.types and branch.multiples else []
        return [each for each in found if each]

    def _scalars(self, branch: Branch) -> list[str]:
        listed: list[Any] = [True, False, None] if branch.constants is None else branch.constants
        words = [value for value in listed if type_of(value) in {"boolean", "null"} & branch.types]
        found = [literal(word) for value in words for word in _WORDS[value][: 1 if self._outer is None else 2]]
        if branch.constants is not None:
            return found + [_number(value) for value in listed if type_of(value) in ("integer", "number")]
        if "integer" in branch.types and not branch.multiples:
            found += numbers_between(*branch.bounds, whole="number" not in branch.types)
        return found

    def _multiples(self, branch: Branch) -> str:
        """llguidance has a matcher of its own for these."""
        schema: dict[str, Any] = {"type": "number" if "number" in branch.types else "integer"}
        for bound, name in zip(branch.bounds, ("Minimum", "Maximum"), strict=True):
            if bound:
                schema[f"exclusive{name}" if bound.is_open else name.lower()] = float(bound.value)
        return self._lark.json(schema | {"allOf": [{"multipleOf": float(step)} for step in branch.multiples]})

    def _strings(self, branch: Branch) -> list[str]:
        if branch.is_any_text and self._syntax.escapes and "'" in self._syntax.quotes:
            return self._quoted(lambda quoting: rf"/({_spelled(ANY, quoting)}|[\t\n]|{_UNKNOWN_ESCAPE})*/")
        return self._quoted(functools.partial(self._text, branch))

    def _quoted(self, text_for: Callable[[_Quoting], str]) -> list[str]:
        lark, syntax = self._lark, self._syntax
        if syntax.escapes:
            texts = {literal(quote): text_for(_Quoting(quote, "'" in syntax.quotes)) for quote in syntax.quotes}
            return [lark.terminal(f"{quote} {text} {quote}") for quote, text in texts.items() if text]
        quote, text = syntax.quotes[0], text_for(_Quoting())
        if not text:
            return []
        if lark.runs_of(quote) != [quote]:  # a token, which no text can be taken for
            return [lark.rule(f"{lark.marker(quote)} {lark.terminal(text)} {lark.marker(quote)}")]
        return [lark.terminal(f"{literal(quote)} ({text} & {_lacking(literal(quote))}) {literal(quote)}")]

    def _text(self, branch: Branch, quoting: _Quoting) -> str:
        """What stands between the quotes of its strings. Empty if it has none."""
        least, most = branch.counts("Length")
        if branch.constants is not None:
            listed = [_constant(value, quoting) for value in branch.constants if isinstance(value, str)]
            return any_of(listed) if listed else ""
        if "string" not in branch.types or (most is not None and least > most):
            return ""
        wanted = [patterns.Repeat(patterns.Characters(ANY), least, most)] * bool(
            least or most is not None or not branch.patterns
        )
        return f"({' & '.join(self._pattern(each, quoting) for each in (*wanted, *branch.patterns))})"

    def _pattern(self, node: Pattern, quoting: _Quoting) -> str:
        """Each part has a name, since the compiler allows little nesting."""
        match node:
            case patterns.Characters(ranges):
                body = f"/{_spelled(ranges, quoting)}/"
            case patterns.Series(parts):
                body = " ".join(self._pattern(part, quoting) for part in parts) or '""'
            case patterns.Either(options):
                body = any_of(self._pattern(option, quoting) for option in options)
            case patterns.Repeat(part, least, most):
                body = (
                    f"{self._pattern(part, quoting)}{{{least},{'' if most is None else most}}}" if most != 0 else '""'
                )
        return self._lark.terminal(body)

    def _brackets(self, pair: str) -> tuple[str, str]:
        """After a comma, a call that could not close would have to make up a member."""
        last_comma = f"({self._space},)?" if self._outer else ""
        opening, closing = map(re.escape, pair)
        return self._lark.terminal(f"/{opening}{self._space}/"), self._lark.terminal(
            f"/{last_comma}{self._space}{closing}/"
        )

    def _array(self, branch: Branch) -> str:
        least, most = branch.counts("Items")
        leading = max(map(len, branch.values("prefixItems")), default=0)
        for index in range(leading + 1):
            if not self._document.branches(branch.item(index)):
                most = index if most is None else min(most, index)
        if most is not None and most < least:
            return ""
        singly, written = max(leading, 1) if most is None else min(max(leading, 1), most), ""
        if most is None or most > singly:
            counts = f"{max(least - singly, 0)},{'' if most is None else most - singly}"
            written = f"({self._comma} {self._value(branch.item(leading))}){{{counts}}}"
        for index in reversed(range(singly)):
            item = f"{self._comma if index else ''} {self._value(branch.item(index))} {written}"
            written = self._lark.rule(item) + "?" * (index >= least)
        opening, closing = self._brackets("[]")
        return f"{opening} {written} {closing}"

    def _object(self, branch: Branch, brackets: str, assign: str) -> str:
        """With `assign`, keys are bare, or quoted where they could not be."""
        lark, shape, (opening, closing) = self._lark, branch.shape, self._brackets(brackets)
        if not self._can_be_written(shape):
            return ""
        names, alternatives = _Places.new(lark), []
        between = lark.terminal(f"/{' ?' if self._outer else ''}{assign or ':'} ?/")
        for member in _members(shape):
            text_for = functools.partial(self._key, branch, member.key)
            keys = [f"{each} {between}" for each in self._quoted(text_for)]
            if assign and (bare := self._bare_key(member.key, text_for, assign)):
                keys.append(lark.terminal(f"{bare} /{assign} ?/"))
            alternatives += [f"{key} {self._value(member.nodes)} {names.following(member)}" for key in keys]
        contents = self._in_any_order(shape, names, alternatives, "", self._comma, closing)
        return contents and f"{opening} {contents}"

    def _in_any_order(
        self, shape: Shape, names: "_Places", members: list[str], first: str, later: str, end: str
    ) -> str:
        """`first` or `later` goes before a member."""
        is_complete, goes_on = _conditions(shape)
        if members:
            self._define_parametric(names.member, members)
            self._define_parametric(
                names.after, [f"{end} %if {is_complete}", f"{later} {names.member}::_ %if {goes_on}"]
            )
        if any(each.is_counted for each in _members(shape)):
            self._define_parametric(names.counted, [f"{names.after}::incr({_OPTIONAL}) %if {_ALWAYS}"])
        contents = [f"{first} {names.member}::0x0"] if members else []
        contents += [] if shape.required or shape.least_optional else [end]
        return any_of(contents) if contents else ""

    def _key(self, branch: Branch, key: str | OtherMembers, quoting: _Quoting) -> str:
        if isinstance(key, str):
            return _constant(key, quoting)
        allowed = [self._text(each, quoting) for each in self._document.branches(tuple(branch.values("propertyNames")))]
        if not any(allowed):
            return ""
        listed = [
            _constant(name, quoting)
            for names in (*branch.values("properties"), branch.shape.required)
            for name in names
        ]
        conditions = [
            f"/({_spelled(ANY, quoting, _NEVER_ESCAPED)})*/",  # or a listed key could pass in another spelling
            *([any_of(filter(None, allowed))] if branch.values("propertyNames") else []),
            *(self._pattern(pattern, quoting) for pattern in key.matching),
            *(f"~{self._pattern(pattern, quoting)}" for pattern in key.missing),
            *([f"~{any_of(listed)}"] if listed else []),
        ]
        return f"({' & '.join(conditions)})"

    def _bare_key(self, key: str | OtherMembers, text_for: Callable[[_Quoting], str], assign: str) -> str:
        first = rf"[^\s\"',()\[\]{{}}<{assign}]"
        if isinstance(key, str):
            return literal(key) if re.fullmatch(rf"{first}[^\n{assign}]*", key) else ""
        return f"({text} & /{first}[^\\n{assign}]*/)" if (text := text_for(_Quoting())) else ""

    def _tagged_arguments(self, branch: Branch, tags: Tags, is_alone: bool) -> str:
        """A value runs up to its closing tag. Where a model slips, what comes next ends it, if that may come."""
        lark, shape = self._lark, branch.shape
        if not self._can_be_written(shape):
            return ""
        members, after, counted = names = _Places.new(lark)
        is_complete, goes_on = _conditions(shape)
        tails: dict[tuple[str, bool], str] = {}

        def tail(text: str, is_counted: bool) -> str:
            if (known := (text, is_counted)) not in tails:
                tails[known] = name = lark.new_name()
                closed, before_key, before_end = (any_of(map(literal, each)) for each in tags.endings)
                last_tag = lark.marker(tags.last)
                ways = [f"{lark.shortest(f'{text} {closed}')} {counted if is_counted else after}::_ %if {_ALWAYS}"]
                if is_alone and shape.is_tracked:
                    if text not in (_ANY_RAW_TEXT, '""'):  # the parser would count such an end as the slip's own
                        ends = any_of([literal("\n"), literal(tags.closing)])
                        text = f"({text} & ~({_ANY_RAW_TEXT} {ends}))"
                    ways.append(f"{lark.shortest(f'{text} {before_key}')} {members}::_ %if {goes_on}")
                    if lark.runs_of(tags.last) == [tags.last]:
                        ways.append(f"{lark.shortest(f'{text} {before_end} {last_tag}')} %if {is_complete}")
                    else:  # only that token ends it, since any text could go on as the value
                        ways.append(f"{lark.terminal(f'{text} {before_end}')} {last_tag} %if {is_complete}")
                self._define_parametric(name, ways)
            return tails[known]

        alternatives = []
        for member in _members(shape):
            key = self._raw_key(branch, member.key, tags.after_key)
            for value, text in self._tagged_value(member.nodes, tags) if key else ():
                opening = lark.terminal(f'{key} {literal(tags.after_key)} "\\n"?')
                alternatives.append(
                    f"{opening} {value} {tail(text, member.is_counted)}::{member.change} %if {member.condition}"
                )
        more, end = (lark.terminal(f'"\\n"? {literal(tag)}') for tag in (tags.before_key, tags.end))
        return self._in_any_order(shape, names, alternatives, more, more, end)

    def _elements(self, branch: Branch, tags: Elements) -> str:
        lark, names, alternatives = self._lark, _Places.new(self._lark), []
        if not self._can_be_written(branch.shape):
            return ""
        for member in _members(branch.shape):
            if key := self._raw_key(branch, member.key, tags.after_key[0].partition(">")[0] + ">"):
                opening = lark.up_to(key, *tags.after_key)
                alternatives += [
                    f"{opening} {value} {lark.up_to(text, tags.closing)} {names.following(member)}"
                    for value, text in self._tagged_value(member.nodes, tags)
                ]
        more = lark.marker(*tags.before_key)
        return self._in_any_order(branch.shape, names, alternatives, more, more, lark.marker(*tags.end))

    def _raw_key(self, branch: Branch, key: str | OtherMembers, ending: str) -> str:
        if isinstance(key, str) and ending in key:
            self._document.cannot_enforce(f"the name {key!r}, which this format cannot write")
        text = self._key(branch, key, _Quoting())
        return text if isinstance(key, str) or not text else f"({text} & /[^\\n]*/ & {_lacking(literal(ending))})"

    def _tagged_value(self, nodes: Nodes, tags: Tags | Elements) -> list[tuple[str, str]]:
        """Its alternatives: a rule or nothing, and then raw text. The parser tells which it is, by the schema."""
        branches, raw = self._document.branches(nodes), _Quoting()
        if any(branch.is_any_text for branch in branches):
            return [("", _ANY_RAW_TEXT)]
        rules = self._rules(branches)
        texts = [each for branch in branches for each in self._scalars(branch)]
        for branch in branches:
            if text := self._text(branch, raw):
                if (
                    branch.constants is not None or branch.patterns or branch.counts("Length")[0]
                ):  # else it stops by itself
                    text = f"({text} & {_lacking(any_of(map(literal, tags.never_in_text)))})"
                if rules and branch.constants is None:  # the lexer could not leave this text for one of those
                    text = f"({text} & ~/({'|'.join(map(_first_characters, branches))})(?s:.*)/)"
                texts.append(text)
        if not (texts or rules):
            self._document.cannot_enforce("a value that nothing satisfies")
            return self._tagged_value((), tags)
        return [("", any_of(texts))] * bool(texts) + [(any_of(rules), '""')] * bool(rules)

    def _can_be_written(self, shape: Shape) -> bool:
        if max(shape.least_optional, len(shape.required)) > _MOST_COUNTED:
            raise TooComplex(f"an object that needs more than {_MOST_COUNTED} members")
        most = math.inf if shape.others else len(shape.named) - len(shape.required)
        most = most if shape.most_optional is None else min(most, shape.most_optional)
        return most >= shape.least_optional and all(self._document.branches(shape.named[key]) for key in shape.required)

    def _define_parametric(self, name: str, alternatives: list[str]) -> None:
        if alternatives:
            self._lark.define(f"{name}::_", " | ".join(alternatives))


def _members(shape: Shape) -> Iterator[_Member]:
    """Past the tracked ones, required members keep their order, and optional ones could be written twice."""
    is_counted = bool(shape.least_optional) or shape.most_optional is not None
    has_room = f"lt({_OPTIONAL}, {shape.most_optional})" if _is_limited(shape) else _ALWAYS
    for index, (key, nodes) in enumerate(shape.named.items()):
        is_optional = index >= len(shape.required)
        if index < TRACKED_MEMBERS:
            condition = f"and(bit_clear({index}), {has_room})" if is_optional else f"bit_clear({index})"
            yield _Member(key, nodes, condition, f"set_bit({index})", is_counted and is_optional)
        elif is_optional:
            yield _Member(key, nodes, has_room, "_", is_counted)
        else:
            yield _Member(key, nodes, f"eq({_IN_ORDER}, {index - TRACKED_MEMBERS})", f"incr({_IN_ORDER})", False)
    yield from (_Member(others, others.nodes, has_room, "_", is_counted) for others in shape.others)


def _conditions(shape: Shape) -> tuple[str, str]:
    """On the rule's parameter: that the object may end, and that another member may come."""
    required = len(shape.required)
    has_required = f"is_ones([0:{min(required, TRACKED_MEMBERS)}])" if required else _ALWAYS
    has_required = f"and({has_required}, eq({_IN_ORDER}, {max(required - TRACKED_MEMBERS, 0)}))"
    is_open = shape.others or len(shape.named) > max(required, TRACKED_MEMBERS) or not shape.named
    has_optional = _ALWAYS if is_open else f"not(is_ones([0:{min(len(shape.named), TRACKED_MEMBERS)}]))"
    if _is_limited(shape):
        has_optional = f"and({has_optional}, lt({_OPTIONAL}, {shape.most_optional}))"
    return f"and({has_required}, ge({_OPTIONAL}, {shape.least_optional}))", f"or(not({has_required}), {has_optional})"


def _is_limited(shape: Shape) -> bool:
    return shape.most_optional is not None and shape.most_optional <= _MOST_COUNTED


def _first_characters(branch: Branch) -> str:
    """Of its values that need a rule."""
    types = branch.types if branch.constants is None else set(map(type_of, branch.constants))
    signs = r"\[" * ("array" in types) + r"\{" * ("object" in types) + r"0-9\-" * bool(branch.multiples)
    return f"[{signs}]" if signs else r"[^\s\S]"


def _lacking(text: str) -> str:
    return f"~(/(?s:.*)/ {text} /(?s:.*)/)"


def _number(value: float) -> str:
    bound = Bound(Decimal(str(value)))
    return any_of(numbers_between(bound, bound, whole=False)) if isinstance(value, float) else literal(str(value))


def _constant(text: str, quoting: _Quoting) -> str:
    if not quoting.quote or re.fullmatch("[A-Za-z0-9_ .-]*", text):
        return literal(text)
    return f"/{''.join(f'({_spelled(ranges_of(character), quoting, _NEVER_ESCAPED)})' for character in text)}/"


@functools.lru_cache(1024)
def _spelled(ranges: Ranges, quoting: _Quoting, never_escaped: Ranges = ()) -> str:
    """A regular expression for one of these characters, as itself or as any escape."""
    raw = without(ranges, ((0, 0x1F), *ranges_of("\\" + quoting.quote))) if quoting.quote else ranges
    options = ["[" + "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in raw) + "]"] if raw else []
    if quoting.quote:
        short = _SHORT_ESCAPES | ({"'": "'"} if quoting.as_python else {})
        options += [rf"\\{letter}" for character, letter in short.items() if patterns.holds(ranges, character)]
        for first, last in without(ranges, never_escaped):
            options += _escapes(first, last, quoting.as_python)
    return "|".join(options) or r"[^\s\S]"


def _escapes(first: int, last: int, as_python: bool) -> Iterator[str]:
    if first <= 0xFFFF:
        yield rf"\\u{_hex_between(first, min(last, 0xFFFF), 4)}"
    if as_python and first <= 0xFF:
        yield rf"\\x{_hex_between(first, min(last, 0xFF), 2)}"
    if last > 0xFFFF:
        if as_python:
            yield rf"\\U{_hex_between(max(first, 0x10000), last, 8)}"
        for highs, lows in _split(max(first, 0x10000) - 0x10000, last - 0x10000, 0x400):
            high, low = ([base + each for each in pair] for base, pair in ((0xD800, highs), (0xDC00, lows)))
            yield rf"\\u{_hex_between(high[0], high[1], 4)}\\u{_hex_between(low[0], low[1], 4)}"


def _hex_between(first: int, last: int, digits: int) -> str:
    if not digits:
        return ""
    options = []
    for (least, most), rest in _split(first, last, 16 ** (digits - 1)):
        signs = "0123456789abcdef"[least : most + 1]
        options.append(f"[{''.join(dict.fromkeys(signs + signs.upper()))}]{_hex_between(*rest, digits - 1)}")
    return options[0] if len(options) == 1 else f"({'|'.join(options)})"


def _split(first: int, last: int, unit: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """The numbers from `first` to `last`, as ranges of quotients that each go with a range of remainders."""
    (low, start), (high, end) = divmod(first, unit), divmod(last, unit)
    if low == high:
        return [((low, low), (start, end))]
    whole = low + bool(start), high - (end < unit - 1)
    pieces = [((low, low), (start, unit - 1))] * bool(start) + [(whole, (0, unit - 1))] * (whole[0] <= whole[1])
    return pieces + [((high, high), (0, end))] * (end < unit - 1)
