"""A tool's schema as a grammar, for formats whose arguments are not JSON. Numbers are left to llguidance."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from stillshape.pipelines.chat.formats import JSON, Literals, Tags, write_value
from stillshape.pipelines.chat.schemas import (
    Schema,
    TaggedValue,
    Unenforceable,
    branches,
    constants_of,
    tagged_shape,
    types_of,
)
from stillshape.pipelines.sampling.grammar import Lark, any_of, literal, regex

Member = Callable[[str, object], str]  # from the expression of a key and a value's schema

_ANYTHING = "/(?s:.*)/"
_COMMA = "/, ?/"
_WORDS = {"boolean": "/[tT]rue|[fF]alse/", "null": "/null|None/"}
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_FREE_KEY = "/[A-Za-z0-9_$][A-Za-z0-9_$. -]{0,127}/"
_ESCAPE = r"\\[^xuUN0-7av\n]|\\u[0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}"  # those that Python and our reader agree on

_YEAR, _LEAP_YEAR = "[12][0-9]{3}", "[12][0-9](0[48]|[2468][048]|[13579][26])|2000"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*(\.[A-Za-z0-9]+(-+[A-Za-z0-9]+)*)*"
_IN_URI = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(#{_IN_URI})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class ArgumentGrammar:
    def __init__(self, lark: Lark, syntax: Literals | Tags, root: Schema, *, strict: bool) -> None:
        self._lark, self._root, self._strict = lark, root, strict
        self._outer = syntax
        self._syntax = JSON if isinstance(syntax, Tags) else syntax  # of nested values
        self._names: dict[int, str] = {}  # by the id of a schema
        self._undefined: list[tuple[str, object]] = []  # a list and no recursion, since references form chains

    def write(self) -> str:
        if isinstance(outer := self._outer, Tags):
            expression = self._tagged_arguments(outer)
        else:
            expression = self._or_anything(functools.partial(self._arguments, outer), self._root)
        while self._undefined:
            name, schema = self._undefined.pop()
            self._lark.define(name, self._or_anything(self._alternatives, schema))
        return expression

    def _or_anything(self, write: Callable[[Any], str], schema: object) -> str:
        try:
            return write(schema)
        except Unenforceable:
            if self._strict:
                raise
            return write(True)

    def _arguments(self, outer: Literals, schema: object) -> str:
        shapes = branches(self._root, schema)
        if any(constants_of(shape) is not None for shape in shapes):
            raise Unenforceable("a list of values in place of arguments")
        opening, closing = map(literal, outer.brackets)
        return _some_of([f"{opening} {self._bare_members(shape, outer.assign)} {closing}" for shape in shapes])

    def _tagged_arguments(self, tags: Tags) -> str:
        def member(key: str, value: object) -> str:
            return f'{literal(tags.before_key)} {key} {self._tagged(value, tags)} "\\n"'

        return self._members(tagged_shape(self._root, strict=self._strict), member, "", bare_before=tags.after_key)

    def _value(self, schema: object) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._lark.new_name()
            self._undefined.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _alternatives(self, schema: object) -> str:
        found: list[str] = []
        for branch in branches(self._root, schema):
            if (constants := constants_of(branch)) is not None:
                found += map(self._constant, constants)
            else:
                found += [self._of_type(branch, name) for name in types_of(branch)]
        return _some_of(found)

    def _constant(self, value: object) -> str:
        if value is None:
            return _WORDS["null"]
        if isinstance(value, bool):
            return "/[tT]rue/" if value else "/[fF]alse/"
        if self._syntax.escapes:
            text = literal(write_value(JSON, value))
            is_plain = isinstance(value, str) and value.isprintable() and not {*value} & {*"'\\"}
            return any_of([text, literal(f"'{value}'")]) if is_plain and "'" in self._syntax.quotes else text
        if self._syntax.quotes[0] in str(value):
            raise Unenforceable("a value that holds this format's quote")
        return self._lark.marker(write_value(self._syntax, value))

    def _of_type(self, branch: Schema, name: str) -> str:
        if name in ("integer", "number"):
            return self._lark.json({"type": name} | _picked(branch, _NUMBER_KEYWORDS), strict=self._strict)
        if name == "string":
            return self._string(branch)
        if name == "array":
            return f'"[" {self._items(branch)} "]"'
        if name == "object" and self._syntax.bare_keys:
            return f'"{{" {self._bare_members(branch, ":")} "}}"'
        if name == "object":
            members = self._members(branch, lambda key, value: f"{key} /: ?/ {self._value(value)}", _COMMA)
            return f'"{{" {members} "}}"'
        return _WORDS[name]

    def _string(self, branch: Schema) -> str:
        lark, syntax, limits = self._lark, self._syntax, _picked(branch, _STRING_KEYWORDS)
        if not syntax.escapes:
            quote = syntax.quotes[0]
            return f"{lark.marker(quote)} {self._raw_text(branch, (quote,))}"
        if limits or syntax is JSON:
            return lark.json({"type": "string"} | limits, strict=self._strict)
        return lark.terminal(any_of(regex(rf"{quote}([^{quote}\\]|{_ESCAPE})*{quote}") for quote in syntax.quotes))

    def _raw_text(self, branch: Schema, endings: tuple[str, ...], excluded: str = "") -> str:
        """A string with no escapes, and then one of its endings, of which the last is the shortest."""
        least, most = int(branch.get("minLength", 0)), int(branch["maxLength"]) if "maxLength" in branch else ""
        wanted = [f"/(?s:.{{{least},{most}}})/"]
        if "pattern" in branch:
            wanted.append(regex(_as_whole_match(branch["pattern"])))
        if name := branch.get("format"):
            if name in _FORMATS:
                wanted.append(regex(_FORMATS[name]))
            elif self._strict:
                raise Unenforceable(f"the format {name!r}")
        if excluded:
            wanted.append("~" + regex(excluded))
        lark, ending = self._lark, endings[-1]
        if lark.runs_of(ending) != [ending]:  # a token, which no text can be taken for
            return f"{lark.terminal(' & '.join(wanted))} {lark.marker(*endings)}"
        body = " & ".join([*wanted, f"~({_ANYTHING} {literal(ending)} {_ANYTHING})"])
        return lark.terminal(f"({body}) {any_of(map(literal, endings))}")

    def _tagged(self, schema: object, tags: Tags) -> str:
        if self._strict:
            for branch in branches(self._root, schema):  # these raise what TaggedValue passes over
                constants_of(branch), types_of(branch)
        value, ending = TaggedValue(self._root, schema), "\n" + tags.closing
        if value.is_anything:
            return self._raw_text({}, (ending, tags.closing))
        found = []
        for branch in value.branches:
            if (constants := constants_of(branch)) is not None:
                strings = [each for each in constants if isinstance(each, str) and tags.closing not in each]
                found += [literal(each + ending) for each in strings]
                found += [
                    f"{self._constant(each)} {literal(ending)}" for each in constants if not isinstance(each, str)
                ]
                continue
            for name in types_of(branch):
                if name != "string":
                    found.append(f"{self._of_type(branch, name)} {literal(ending)}")
                elif value.not_strings or _picked(branch, _STRING_KEYWORDS):
                    found.append(self._limited_text(branch, tags, value.not_strings))
                else:  # a model that forgets the line end is not trapped in its string
                    found.append(self._raw_text(branch, (ending, tags.closing)))
        return self._lark.rule(_some_of(found))

    def _limited_text(self, branch: Schema, tags: Tags, excluded: str) -> str:
        holds_closing = f"(?s:.*){re.escape(tags.closing)}(?s:.*)"
        return self._raw_text(branch, ("\n" + tags.closing,), "|".join(filter(None, [holds_closing, excluded])))

    def _items(self, branch: Schema) -> str:
        leading, rest = branch.get("prefixItems", []), branch.get("items", True)
        least, most = int(branch.get("minItems", 0)), int(branch["maxItems"]) if "maxItems" in branch else None
        if rest is False:
            most = len(leading) if most is None else min(most, len(leading))
        if most is not None and most < least:
            raise Unenforceable("a list that nothing satisfies")
        singly = (leading or [rest])[:most]
        written = ""
        if most is None or most > len(singly):
            counts = f"{max(least - len(singly), 0)},{'' if most is None else most - len(singly)}"
            written = f"({_COMMA} {self._value(rest)}){{{counts}}}"
        for index in reversed(range(len(singly))):
            item = f"{_COMMA if index else ''} {self._value(singly[index])} {written}"
            written = self._lark.rule(item) + "?" * (index >= least)
        return written

    def _bare_members(self, shape: Schema, assign: str) -> str:
        return self._members(shape, lambda key, value: f"{key} {self._value(value)}", _COMMA, bare_before=assign)

    def _members(self, shape: Schema, member: Member, comma: str, bare_before: str | None = None) -> str:
        """Those that the schema names, in order, and then others if it names none or expressly allows them."""
        lark, required = self._lark, shape.get("required", [])
        others = shape.get("additionalProperties", True)
        named = {**shape.get("properties", {})}
        named |= {name: others for name in required if name not in named}
        listed = [name for name, schema in named.items() if schema is not False or name in required]
        first = following = ""  # the members from here on, with none before them and with some
        if others is not False and (not named or "additionalProperties" in shape):
            other = lark.rule(member(self._other_key(named, bare_before), others))
            following = f"({comma} {other})*"
            first = f"({other} {following})?"
        for name in reversed(sorted(listed, key=str.lower) if self._syntax.sorted_keys else listed):
            this = lark.rule(member(self._key(name, bare_before), named[name]))
            if name in required:
                first, following = lark.rule(f"{this} {following}"), lark.rule(f"{comma} {this} {following}")
            else:
                first = lark.rule(f"{this} {following} | {first}") if first else f"{lark.rule(f'{this} {following}')}?"
                following = lark.rule(f"({comma} {this})? {following}")
        return first

    def _key(self, name: str, bare_before: str | None) -> str:
        if bare_before is None:
            return self._constant(name)
        if not name or bare_before in name or name[0] in " )]}":
            raise Unenforceable(f"the name {name!r}, which this format cannot write")
        return literal(name + bare_before)

    def _other_key(self, named: Iterable[str], bare_before: str | None) -> str:
        key = f"({_FREE_KEY} & ~{any_of(map(literal, named))})" if named else _FREE_KEY
        if bare_before is not None:
            return self._lark.terminal(f"{key} {literal(bare_before)}")
        return self._lark.terminal(any_of(f"{literal(quote)} {key} {literal(quote)}" for quote in self._syntax.quotes))


def _picked(branch: Schema, keywords: Iterable[str]) -> dict[str, Any]:
    return {name: branch[name] for name in keywords if name in branch}


def _some_of(expressions: list[str]) -> str:
    if not expressions:
        raise Unenforceable("a value that nothing satisfies")
    return any_of(expressions)


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it is anchored."""
    is_anchored = re.sub(r"\\.", "", pattern).endswith("$")
    inner = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
    inner = re.sub(r"\\.", lambda found: "[0-9A-Za-z_]" if found[0] == r"\w" else found[0], inner)
    return f"{'' if pattern.startswith('^') else '(?s:.*)'}(?:{inner}){'' if is_anchored else '(?s:.*)'}"
