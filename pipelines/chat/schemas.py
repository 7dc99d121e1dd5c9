"""What a JSON schema allows. The grammar and the parser both ask here, so the two agree."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import unquote

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.patterns import FORMATS, NotRegular, Pattern, matches, read_pattern

Schema = Mapping[str, Any]
Nodes = tuple[Any, ...]  # parts of a schema, of which a value must fit all

COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
TRACKED_MEMBERS = 40  # of an object. A grammar has a bit for each, by which they may come in any order

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KEYWORDS: dict[str, Any] = {  # those that are enforced, and what each must hold
    **dict.fromkeys(
        (*_COUNTS, "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float
    ),
    **dict.fromkeys(("enum", "required", "prefixItems", "anyOf", "oneOf", "allOf"), list),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), dict | bool),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    **{"type": str | list, "items": dict | bool | list, "const": object, "nullable": bool},
}
_UNENFORCED: dict[str, object] = {  # with a value by which each asks nothing
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef")),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), True),
    **{name: {} for name in ("dependencies", "dependentRequired", "dependentSchemas")},
    "uniqueItems": False,
}
_MOST_STEPS = 100_000
_MOST_BRANCHES = 1024
_MOST_KEY_PATTERNS = 4  # each set of them is a kind of key


class Unenforceable(StillshapeError):
    """Its message is the part of a schema that is at fault."""


class TooComplex(Unenforceable):
    """No part of it can be passed over to help."""


class Bound(NamedTuple):
    value: Decimal
    is_open: bool = False


class OtherMembers(NamedTuple):
    """Those with no name in the schema, whose keys match all of some patterns and none of the others."""

    matching: list[Pattern]
    missing: list[Pattern]
    nodes: Nodes


class Shape(NamedTuple):
    """The members of an object."""

    named: dict[str, Nodes]  # the required ones first
    required: list[str]
    others: list[OtherMembers]
    least_optional: int
    most_optional: int | None

    @property
    def is_tracked(self) -> bool:
        """Which members may still come depends only on which have come, and the grammar knows those."""
        return len(self.named) <= TRACKED_MEMBERS and not self.least_optional and self.most_optional is None


class Document:
    """One schema. If it is not `strict`, a keyword that cannot be enforced is passed over."""

    def __init__(self, root: Schema, *, strict: bool) -> None:
        self.root, self._strict = root, strict
        self._read: dict[int, tuple[Schema, Schema]] = {}  # by a node's id: the node, and what is enforced of it
        self._branches: dict[frozenset[int], list[Branch]] = {}
        self._checked: set[int] = set()
        self._steps = itertools.count()

    def cannot_enforce(self, what: str) -> None:
        if self._strict:
            raise Unenforceable(what)

    def branches(self, nodes: Nodes) -> list["Branch"]:
        """Ways to fit them all, each with no reference or union at its top."""
        if (key := frozenset(map(id, nodes))) not in self._branches:
            self._branches[key] = [branch for parts in self._expand(nodes) if (branch := Branch(self, parts)).types]
        return self._branches[key]

    def allows(self, nodes: Nodes, value: Any) -> bool:
        self.spend()
        return any(branch.allows(value) for branch in self.branches(nodes))

    def spend(self) -> None:
        if next(self._steps) > _MOST_STEPS:
            raise TooComplex("more combinations of its parts than the limit")

    def matches(self, pattern: Pattern, text: str) -> bool:
        try:
            return matches(pattern, text)
        except NotRegular as error:
            raise TooComplex(f"a pattern that {error}") from None

    def _expand(self, nodes: Nodes) -> list[list[Schema]]:
        found: list[list[Schema]] = []
        waiting: list[tuple[list[Any], dict[int, Schema]]] = [(list(nodes), {})]  # a tuple among them is a choice
        while waiting:
            self.spend()
            left, parts = waiting.pop()
            if not left:
                found.append([*parts.values()])
            elif isinstance(node := left.pop(0), tuple):
                waiting += [([option, *left], dict(parts)) for option in reversed(node)]
            elif node is not False:
                if node is not True and id(node) not in parts:
                    parts[id(node)] = part = self._enforced(node)
                    left += [
                        *part.get("allOf", ()),
                        *(tuple(part[name]) for name in ("anyOf", "oneOf") if name in part),
                    ]
                    self._check_exclusive(part.get("oneOf", ()))
                waiting.append((left, parts))
            if len(found) > _MOST_BRANCHES:
                raise TooComplex(f"a value with more than {_MOST_BRANCHES} alternatives")
        return found

    def _enforced(self, node: Any) -> Schema:
        """In the spelling of the latest draft, with its reference followed and its patterns read."""
        if id(node) in self._read:
            return self._read[id(node)][1]
        if not isinstance(node, dict):
            self.cannot_enforce(f"a schema that is {type(node).__name__}")
            return {}
        part = {}
        for name, value in node.items():
            if name in _UNENFORCED and value != _UNENFORCED[name]:
                self.cannot_enforce(name)
            elif name in _KEYWORDS and _is_well_formed(name, value):
                part[name] = value
            elif name in _KEYWORDS:
                self.cannot_enforce(f"{name} with the value {repr(value)[:80]}")
        if isinstance(part.get("items"), list):
            part["prefixItems"], part["items"] = part["items"], part.get("additionalItems", True)
        for name in "Minimum", "Maximum":
            if isinstance(flag := part.get(f"exclusive{name}"), bool):
                part[f"exclusive{name}"] = part.get(name.lower()) if flag else None
        if "$ref" in part:
            part["allOf"] = [self._resolve(part["$ref"]), *part.get("allOf", ())]
        texts = [part.get("pattern"), part.get("format") in FORMATS and f"^({FORMATS[part['format']]})$"]
        part["patterns"] = [pattern for text in texts if text and (pattern := self._pattern(text))]
        keyed = [(self._pattern(text), value) for text, value in part.get("patternProperties", {}).items()]
        part["by_key_pattern"] = [(pattern, value) for pattern, value in keyed if pattern]
        if len(part["by_key_pattern"]) < len(keyed):  # any key could be one that it matches
            part.pop("additionalProperties", None)
        self._read[id(node)] = node, part
        return part

    def _pattern(self, text: str) -> Pattern | None:
        try:
            return read_pattern(text)
        except NotRegular as error:
            self.cannot_enforce(f"the pattern {text[:80]!r}, which {error}")
            return None

    def _resolve(self, reference: str) -> object:
        node: Any = self.root
        try:
            if not (reference == "#" or reference.startswith("#/")):
                raise LookupError
            for step in reference.split("/")[1:]:
                key = unquote(step).replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
        except (LookupError, TypeError, ValueError):
            self.cannot_enforce(f"the reference {reference[:80]!r}, which leads to no part of the schema")
            return True
        return node

    def _check_exclusive(self, cases: Iterable[Any]) -> None:
        """A grammar can only offer the cases of a oneOf, so no value may fit two."""
        if self._strict and cases and id(cases) not in self._checked:
            self._checked.add(id(cases))
            if not all(self._exclude((first,), (second,)) for first, second in itertools.combinations(cases, 2)):
                raise Unenforceable("a oneOf whose cases may overlap. Use anyOf")

    def _exclude(self, first: Nodes, second: Nodes, depth: int = 3) -> bool:
        def apart(one: Branch, other: Branch) -> bool:
            self.spend()
            for listed, rival in (one, other), (other, one):
                if listed.constants is not None:
                    return not any(map(rival.allows, listed.constants))
            if (shared := one.types & other.types) != {"object"} or not depth:
                return not shared
            keys = {*one.shape.required, *other.shape.required}
            return any(self._exclude(one.member(key), other.member(key), depth - 1) for key in keys)

        return all(itertools.starmap(apart, itertools.product(self.branches(first), self.branches(second))))


class Branch:
    """The values that fit all of some parts of a schema."""

    def __init__(self, document: Document, parts: list[Schema]) -> None:
        self._document, self._parts = document, parts
        self.types = set(_TYPES)
        for part in parts:
            given = {part["type"]} if isinstance(part.get("type"), str) else set(part.get("type", _TYPES))
            self.types &= (
                given | ({"integer"} if "number" in given else set()) | ({"null"} if part.get("nullable") else set())
            )
        self.patterns: list[Pattern] = [pattern for part in parts for pattern in part.get("patterns", ())]
        self.multiples = [Decimal(str(value)) for value in self.values("multipleOf")]

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self._parts if part.get(keyword) is not None]

    def counts(self, of: str) -> tuple[int, int | None]:
        """The least and the most "Length", "Items" or "Properties"."""
        most = min(self.values(f"max{of}"), default=None)
        return int(max(self.values(f"min{of}"), default=0)), None if most is None else int(most)

    @property
    def is_any_text(self) -> bool:
        return (
            "string" in self.types
            and self.constants is None
            and not self.patterns
            and self.counts("Length") == (0, None)
        )

    @property
    def bounds(self) -> tuple[Bound | None, Bound | None]:
        def given(name: str) -> list[Bound]:
            keywords = (name.lower(), False), (f"exclusive{name}", True)
            return [
                Bound(Decimal(str(value)), is_open) for keyword, is_open in keywords for value in self.values(keyword)
            ]

        return max(given("Minimum"), default=None), min(
            given("Maximum"), key=lambda each: (each.value, not each.is_open), default=None
        )

    @functools.cached_property
    def constants(self) -> list[Any] | None:
        """None unless it lists its values."""
        lists = [*self.values("enum"), *([part["const"]] for part in self._parts if "const" in part)]
        if not lists:
            return None
        return [value for value in lists[0] if all(_is_among(value, each) for each in lists[1:]) and self._fits(value)]

    def item(self, index: int) -> Nodes:
        listed = ((part.get("prefixItems", ()), part.get("items", True)) for part in self._parts)
        return tuple(leading[index] if index < len(leading) else rest for leading, rest in listed)

    def member(self, key: str) -> Nodes:
        if not self._document.allows(tuple(self.values("propertyNames")), key):
            return (False,)
        return self._member(key, [pattern for pattern in self._key_patterns if self._document.matches(pattern, key)])

    @functools.cached_property
    def shape(self) -> Shape:
        document, patterns = self._document, self._key_patterns
        required = list(dict.fromkeys(itertools.chain(*self.values("required"))))
        members = {key: self.member(key) for key in itertools.chain(required, *self.values("properties"))}
        named = {key: nodes for key, nodes in members.items() if key in required or document.branches(nodes)}
        if len(patterns) > _MOST_KEY_PATTERNS:
            raise TooComplex(f"more than {_MOST_KEY_PATTERNS} patternProperties on one object")
        others = []
        for chosen in itertools.product((False, True), repeat=len(patterns)):
            matching = list(itertools.compress(patterns, chosen))
            if document.branches(nodes := self._member(None, matching)):
                others.append(OtherMembers(matching, [each for each in patterns if each not in matching], nodes))
        least, most = self.counts("Properties")
        return Shape(
            named, required, others, max(least - len(required), 0), None if most is None else most - len(required)
        )

    def allows(self, value: Any) -> bool:
        return self._fits(value) if self.constants is None else _is_among(value, self.constants)

    @property
    def _key_patterns(self) -> list[Pattern]:
        return list(dict.fromkeys(pattern for part in self._parts for pattern, _ in part.get("by_key_pattern", ())))

    def _member(self, key: str | None, matching: list[Pattern]) -> Nodes:
        nodes: list[Any] = []
        for part in self._parts:
            own = [node for pattern, node in part.get("by_key_pattern", ()) if pattern in matching]
            own += [part["properties"][key]] if key in part.get("properties", ()) else []
            nodes += own or [part.get("additionalProperties", True)]
        return tuple(nodes)

    def _fits(self, value: Any) -> bool:
        document, kind = self._document, type_of(value)
        if kind not in self.types:
            return False
        if kind in ("integer", "number"):
            number, (low, high) = Decimal(str(value)), self.bounds
            is_above = low is None or number > low.value or (number == low.value and not low.is_open)
            is_below = high is None or number < high.value or (number == high.value and not high.is_open)
            return is_above and is_below and not any(Fraction(number) % Fraction(step) for step in self.multiples)
        if kind in ("boolean", "null"):
            return True
        least, most = self.counts({"string": "Length", "array": "Items", "object": "Properties"}[kind])
        if len(value) < least or (most is not None and len(value) > most):
            return False
        if kind == "string":
            return all(document.matches(pattern, value) for pattern in self.patterns)
        if kind == "array":
            return all(document.allows(self.item(index), item) for index, item in enumerate(value))
        has_required = all(key in value for keys in self.values("required") for key in keys)
        return has_required and all(document.allows(self.member(key), item) for key, item in value.items())


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}.get(type(value), "null")


def _is_among(value: Any, listed: Iterable[Any]) -> bool:
    return any(each == value and isinstance(each, bool) == isinstance(value, bool) for each in listed)


def _is_well_formed(name: str, value: Any) -> bool:
    if not isinstance(value, _KEYWORDS[name]):
        return False
    if name == "type":
        return all(each in _TYPES for each in ([value] if isinstance(value, str) else value))
    if name == "required":
        return all(isinstance(key, str) for key in value)
    return bool(0 <= value < math.inf if name in _COUNTS else name != "multipleOf" or value > 0)
