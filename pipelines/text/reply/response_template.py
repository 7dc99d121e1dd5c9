"""Formats from a tokenizer's `response_template`, which is transformers' description of a model's replies.

A call is also constrained while it is written, so only delimiters that stand for fixed text can be used.
"""

import re
from collections.abc import Mapping
from typing import Any

from stillshape.pipelines.text.reply.formats import CallFormat, Literals, ReasoningFormat, json_in_tags, python_list

_NAME = "its response_template"
_NAME_GROUP = re.compile(r"\(\?P<name>[^()]*\)")
_FIXED = re.compile(r"(?:\\[^A-Za-z0-9]|\\n|[^\\.^$*+?{}\[\]|()])*")


def own_reasoning_format(template: object) -> ReasoningFormat | None:
    for name in "reasoning_content", "thinking", "reasoning":
        opening, closing = (_delimiter(_field(template, name), side) for side in ("open", "close"))
        if len(opening) == len(closing) == 1 and opening[0] and closing[0]:
            return ReasoningFormat(opening[0], closing[0])
    return None


def own_call_formats(template: object) -> list[CallFormat]:
    """Candidates, since it does not say where the model puts whitespace."""
    field = _field(template, "tool_calls")
    opening, closing = _delimiter(field, "open"), _delimiter(field, "close")
    if not (opening and opening[0] and len(closing) == 1):
        return []
    if field.get("content") == "python-call-list" and len(opening) == 1:
        return [python_list(_NAME, opening[0], closing[0])]
    if field.get("content") != "json":
        return []
    if len(opening) == 1:
        return [json_in_tags(_NAME, opening[0], closing[0], padding) for padding in ("\n", "")]
    syntax: Literals | None
    match field.get("content_args"):
        case {"unquoted_keys": True, "string_delims": [[str(quote), str(end)]]} if quote and quote == end:
            syntax = Literals(quotes=(quote,), escapes=False, bare_keys=True, sorted_keys=True)
        case None | {}:
            syntax = None
        case _:
            return []
    between = (opening[0], "\n" + opening[0])
    fixed: dict[str, Any] = {"after_name": (opening[1],), "after_arguments": (closing[0],), "separator": between}
    return [CallFormat(_NAME, (opening[0],), arguments=syntax, **fixed)]


def _field(template: object, name: str) -> Mapping[str, Any]:
    fields = template.get("fields") if isinstance(template, dict) else None
    field = fields.get(name) if isinstance(fields, dict) else None
    return field if isinstance(field, dict) else {}


def _delimiter(field: Mapping[str, Any], side: str) -> list[str]:
    """Its text, or its texts before and after the tool's name. Empty if it is not fixed."""
    literal, pattern = field.get(side), field.get(f"{side}_pattern")
    if isinstance(first := literal[0] if isinstance(literal, list) and literal else literal, str):
        return [first]
    pieces = _NAME_GROUP.split(pattern.replace(r"\s*", ""), 1) if isinstance(pattern, str) else []
    if not all(map(_FIXED.fullmatch, pieces)):
        return []
    return [re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], piece) for piece in pieces]
