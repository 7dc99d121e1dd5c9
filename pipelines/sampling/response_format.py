"""Reading the `response_format` option, which has OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from stillshape.errors import StillshapeError, check_choice
from stillshape.pipelines.text.reply.schemas import nests_past

MOST_SCHEMA_DEPTH = 32  # levels of JSON nesting
MOST_SCHEMA_BYTES = 1 << 16
MOST_SCHEMA_REFERENCES = 256  # the compiler follows a chain of them by recursion
MOST_PATTERN_LENGTH = 1 << 15  # with its repeats written out. The compiler takes half a kB for each forced character

_SCHEMA_FIELDS = ("schema", "name", "description", "strict")
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]])*+\]?|\{ *(\d{1,12})[^{}]*\}|.", re.DOTALL)


class GrammarError(StillshapeError):
    """What an option asks for is at fault, not the model."""

    def __init__(self, message: str, option: str = "response_format") -> None:
        super().__init__(message)
        self.option = option


def read_response_format(name: str, value: object) -> dict[str, Any] | None:
    """A private copy of the JSON schema that the text must match, or None for free text."""
    if not isinstance(value, Mapping):
        raise StillshapeError(f"{name} must be a dict such as {{'type': 'json_object'}}, not {type(value).__name__}.")
    kind = check_choice(f"{name} type", value.get("type"), ("text", "json_object", "json_schema"))
    for field in value:
        check_choice(f"{name} field", field, ("type", "json_schema") if kind == "json_schema" else ("type",))
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    wrapper = value.get("json_schema")
    if not isinstance(wrapper, Mapping) or not isinstance(schema := wrapper.get("schema"), dict | None):
        raise StillshapeError(
            f"{name} needs its schema as {{'type': 'json_schema', 'json_schema': {{'schema': ...}}}}."
        )
    for field in wrapper:
        check_choice(f"{name} json_schema field", field, _SCHEMA_FIELDS)
    return {"type": "object"} if schema is None else bounded_schema(name, schema)


def bounded_schema(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    try:
        text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise StillshapeError(f"{name} has a schema that is not JSON: {error}.") from None
    if len(text) > MOST_SCHEMA_BYTES:
        raise StillshapeError(f"{name} has a schema of {len(text)} bytes, past the limit of {MOST_SCHEMA_BYTES}.")
    copy: dict[str, Any] = json.loads(text)
    if text.count('"$ref":') > MOST_SCHEMA_REFERENCES:
        raise StillshapeError(f"{name} has a schema past the limit of {MOST_SCHEMA_REFERENCES} uses of $ref.")
    if nests_past(copy, MOST_SCHEMA_DEPTH):
        raise StillshapeError(f"{name} has a schema nested past the depth limit of {MOST_SCHEMA_DEPTH}.")
    copy.pop("x-guidance", None)  # the compiler's own switches, by which the text could stop being JSON
    return copy


def check_repeats(name: str, pattern: str) -> str:
    """(a{1000}){1000} is short, and stands for a million characters."""
    groups, last = [0], 0  # the length of each open group so far, and that of what a count would repeat
    for part in _PATTERN_PART.finditer(pattern):
        if part[0] == "(":
            groups.append(last := 0)
        elif part[1]:
            groups[-1] += last * max(int(part[1]) - 1, 0)
            last *= max(int(part[1]), 1)
        else:
            last = groups.pop() if part[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
        if groups[-1] > MOST_PATTERN_LENGTH:
            raise StillshapeError(f"{name} has repeats that add up past the limit of {MOST_PATTERN_LENGTH} characters.")
    return pattern
