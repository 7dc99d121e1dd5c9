"""What a JSON schema allows, for the formats whose arguments are not JSON."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from stillshape.errors import StillshapeError

Schema = Mapping[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
COMBINERS = ("$ref", "anyOf", "oneOf", "allOf")
CONSTRAINTS = {
    *("type", "enum", "const", "minLength", "maxLength", "pattern", "format", "minimum", "maximum", "multipleOf"),
    *("exclusiveMinimum", "exclusiveMaximum", "items", "prefixItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties"),
}
UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "additionalItems", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired"),
    *("dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
# Between tags, text like this is a value of that type wherever the schema allows one, and so cannot be a string.
LOOKS_LIKE = {
    "null": "null|None",
    "boolean": "[tT]rue|[fF]alse",
    "integer": "-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}

_READ_TOGETHER = ({"properties", "additionalProperties"}, {"items", "prefixItems"})
_MOST_BRANCHES = 1024


class Unenforceable(StillshapeError):
    """Its message is the part of a schema that is at fault."""


def branches(root: Schema, schema: object) -> list[Schema]:
    """Schemas with constraints only, and no references or unions at their top. A value must fit one of them."""
    found: list[Schema] = []
    waiting: list[tuple[object, Schema]] = [(schema, {})]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        node, inherited = waiting.pop()
        if node is False:
            continue
        if not isinstance(own := {} if node is True else node, Mapping):
            raise Unenforceable(f"a schema that is {type(node).__name__}")
        if unenforced := sorted(own.keys() & UNENFORCED):
            raise Unenforceable(unenforced[0])
        merged = _merge(inherited, {name: value for name, value in own.items() if name in CONSTRAINTS})
        match [name for name in COMBINERS if name in own]:
            case []:
                found.append(merged)
            case ["$ref"]:
                waiting.append((_resolve(root, own["$ref"]), merged))
            case [name] if name != "allOf" or len(own[name]) == 1:
                waiting += [(each, merged) for each in reversed(own[name])]
            case names:
                raise Unenforceable(" with ".join(names))
    raise Unenforceable(f"a value with more than {_MOST_BRANCHES} alternatives, or that refers only to itself")


def types_of(branch: Schema) -> list[str]:
    given = branch.get("type", TYPES)
    types = [given] if isinstance(given, str) else list(given)
    if unknown := [name for name in types if name not in TYPES]:
        raise Unenforceable(f"the type {unknown[0]!r}")
    return types


def constants_of(branch: Schema) -> list[Any] | None:
    """None unless it lists its values."""
    if "const" not in branch and "enum" not in branch:
        return None
    if others := sorted(branch.keys() - {"type", "format", "const", "enum"}):
        raise Unenforceable(f"{others[0]} beside a list of values")
    listed = branch.get("enum", [branch.get("const")])
    listed = [value for value in listed if value == branch.get("const", value)]
    types = types_of(branch)
    return [value for value in listed if _type_of(value) in types or (type(value) is int and "number" in types)]


def tagged_shape(schema: Schema, *, strict: bool = False) -> Schema:
    """The one object that tagged arguments make up. Where there is no such, they may be anything or are refused."""
    try:
        shapes = branches(schema, schema)
        if len(shapes) != 1 or constants_of(shapes[0]) is not None:
            raise Unenforceable("a choice among whole sets of arguments")
    except Unenforceable:
        if strict:
            raise
        return {}
    return shapes[0]


class TaggedValue:
    """What an argument's raw text may stand for."""

    def __init__(self, root: Schema, schema: object) -> None:
        try:
            self.branches = branches(root, schema)
            listed = [constants_of(branch) for branch in self.branches]
            self.types = {
                name
                for branch, values in zip(self.branches, listed, strict=True)
                for name in (types_of(branch) if values is None else map(_type_of, values))
            }
        except Unenforceable:  # only a tool that is not strict gets this far
            self.branches, listed, self.types = [{}], [], set(TYPES)
        self.is_anything = {} in self.branches
        self.strings = {value for values in listed for value in values or () if isinstance(value, str)}
        self.not_strings = "|".join(f"({pattern})" for name, pattern in LOOKS_LIKE.items() if name in self.types)

    def is_string(self, text: str) -> bool:
        return text in self.strings or not (self.not_strings and re.fullmatch(self.not_strings, text))


def _type_of(value: object) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _merge(outer: Schema, inner: Schema) -> Schema:
    clashes = [name for name in outer.keys() & inner.keys() if outer[name] != inner[name]]
    clashes += [min(names & inner.keys()) for names in _READ_TOGETHER if names & outer.keys() and names & inner.keys()]
    if clashes:
        raise Unenforceable(f"{min(clashes)} both inside and beside a reference or a union")
    return {**outer, **inner}


def _resolve(root: Schema, reference: object) -> object:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise Unenforceable(f"the reference {reference!r}, which is outside the schema")
    node: Any = root
    try:
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        raise Unenforceable(f"the reference {reference!r}, which leads nowhere") from None
    return node
