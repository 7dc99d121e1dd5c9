"""Reading `tools` and `tool_choice`, which have OpenAI's shape."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError, check_choice
from stillshape.pipelines.sampling.response_format import bounded_schema, check_repeats
from stillshape.pipelines.text.reply.schemas import COMBINERS

MOST_TOOLS = 128
MOST_NAME_CHARACTERS = 128
MOST_TOOLS_BYTES = 1 << 19  # of all their schemas
MOST_SUBSCHEMAS = 4096  # in all of them: the compiler numbers a grammar's symbols in 16 bits

_NAME = re.compile(r"[A-Za-z0-9_.:-]+")
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-around, back references and word boundaries
_FIELDS = ("name", "description", "parameters", "strict", "return")  # transformers' get_json_schema writes the last
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': SCHEMA}}"
_CHECKED_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_HOLD_SCHEMAS = ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ASK_NOTHING = {"uniqueItems": False, "propertyNames": {"type": "string"}}


class ToolChoiceError(StillshapeError):
    """`tool_choice` is at fault, not the tools."""


class Tool(NamedTuple):
    name: str
    shown: dict[str, Any]  # what the chat template gets
    schema: dict[str, Any]  # what its arguments are held to
    strict: bool  # otherwise a keyword that cannot be enforced is passed over


class ToolOffer(NamedTuple):
    shown: list[dict[str, Any]]
    callable: list[Tool]
    required: bool
    parallel: bool


def read_offer(tools: object, choice: object, parallel: object) -> ToolOffer | None:
    """None if there are no tools. With the choice "none", none is shown."""
    if not isinstance(tools, list | tuple | None):
        raise StillshapeError(f"tools must be a list, of items such as {_EXAMPLE}.")
    if not isinstance(parallel, bool):
        raise StillshapeError(f"parallel_tool_calls must be True or False, not {parallel!r}.")
    if tools and len(tools) > MOST_TOOLS:
        raise StillshapeError(f"There are {len(tools)} tools, past the limit of {MOST_TOOLS}.")
    by_name: dict[str, Tool] = {}
    size = subschemas = 0
    for index, given in enumerate(tools or ()):
        tool = _read_tool(given, index)
        if by_name.setdefault(tool.name, tool) is not tool:
            raise StillshapeError(f"Two tools are named {tool.name!r}.")
        if (size := size + len(json.dumps(tool.schema, separators=(",", ":")))) > MOST_TOOLS_BYTES:
            raise StillshapeError(f"The tools' schemas together are past the limit of {MOST_TOOLS_BYTES} bytes.")
        if (subschemas := subschemas + sum(1 for _ in _within(tool.schema))) > MOST_SUBSCHEMAS:
            raise StillshapeError(
                f"The tools together are past the limit of {MOST_SUBSCHEMAS} parameters and subschemas."
            )
    shown = [tool.shown for tool in by_name.values()]
    match choice:
        case None | "auto":
            return ToolOffer(shown, [*by_name.values()], False, parallel) if shown else None
        case "none":
            return ToolOffer([], [], False, parallel) if shown else None
        case "required" if shown:
            return ToolOffer(shown, [*by_name.values()], True, parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in by_name:
            return ToolOffer(shown, [by_name[name]], True, False)
        case {"type": "function", "function": {"name": str(name)}}:
            raise ToolChoiceError(f"tool_choice names {name[:MOST_NAME_CHARACTERS]!r}, which is not among the tools.")
        case "required":
            raise ToolChoiceError("tool_choice is 'required', but there are no tools.")
    raise ToolChoiceError(
        "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': NAME}}."
    )


def loosened(tool: Tool) -> Tool:
    return _read_tool({"type": "function", "function": tool.shown["function"] | {"strict": False}}, 0)


def _read_tool(given: object, index: int) -> Tool:
    function = given.get("function") if isinstance(given, Mapping) and given.get("type") == "function" else None
    if not isinstance(function, Mapping):
        raise StillshapeError(f"Tool {index} must be a function, given as {_EXAMPLE}.")
    shown = {check_choice("tool field", field, _FIELDS): each for field, each in function.items() if each is not None}
    name = shown.get("name")
    if not (isinstance(name, str) and len(name) <= MOST_NAME_CHARACTERS and _NAME.fullmatch(name)):
        raise StillshapeError(f"Tool {index} needs a name of 1 to {MOST_NAME_CHARACTERS} letters, digits and _ . : -")
    strict = shown.pop("strict", True)
    description = shown.setdefault("description", "")  # templates take both for granted
    parameters = shown["parameters"] = shown.get("parameters") or {"type": "object", "properties": {}}
    if not (isinstance(description, str) and isinstance(parameters, dict) and isinstance(strict, bool)):
        raise StillshapeError(f"The tool {name!r} needs text as its description, and a JSON schema as its parameters.")
    schema = bounded_schema(f"The tool {name!r}", parameters)
    if schema.setdefault("type", "object") != "object":
        raise StillshapeError(f"The parameters of the tool {name!r} must be of type 'object'.")
    for node in _within(schema):
        if isinstance(node, dict):
            _simplify(node, strict)
            check_repeats(f"A pattern of the tool {name!r}", str(node.get("pattern", "")))
    if _lists_all_arguments(schema):
        schema.setdefault("additionalProperties", False)
    return Tool(name, {"type": "function", "function": shown}, schema, strict)


def _lists_all_arguments(schema: dict[str, Any]) -> bool:
    """JSON Schema lets an object have other keys too, but a function that is given one fails."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    is_plain = schema.keys().isdisjoint([*COMBINERS, "patternProperties"])
    return is_plain and all(isinstance(name, str) and name in properties for name in required)


def _within(schema: object) -> Iterator[object]:
    """It and every schema inside it. Each may be changed before those inside it are looked for."""
    waiting = [schema]
    while waiting:
        yield (node := waiting.pop())
        for keyword, held in node.items() if isinstance(node, dict) else ():
            if keyword in _HOLD_NAMED_SCHEMAS and isinstance(held, dict):
                waiting += held.values()
            elif keyword in _HOLD_SCHEMAS:
                waiting += held if isinstance(held, list) else [held]


def _simplify(schema: dict[str, Any], strict: bool) -> None:
    """In place. Keywords that forbid nothing go, since the compiler would refuse them."""
    if schema.get("format") not in _CHECKED_FORMATS:
        schema.pop("format", None)
    for keyword, idle in _ASK_NOTHING.items():
        if schema.get(keyword) == idle:
            del schema[keyword]
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:  # a tuple, as older drafts write it
        schema["prefixItems"], schema["items"] = schema["items"], schema.pop("additionalItems", True)
    if not strict and _NOT_REGULAR.search(str(schema.get("pattern"))):
        del schema["pattern"]
