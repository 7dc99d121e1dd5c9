"""Which formats a model uses. Its template is shown a call, and what it writes is compared with each format."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.chat import ChatTemplate
from stillshape.pipelines.text.reply import formats
from stillshape.pipelines.text.reply.formats import CallFormat, ReasoningFormat
from stillshape.pipelines.text.reply.response_template import own_call_formats, own_reasoning_format

_NAME, _ARGUMENTS, _RESULT = "probe_tool", {"probe_key": 7319}, "probe result"
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "B", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "C"}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_EXCHANGE: list[dict[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _CALL["id"], "name": _NAME},
]


class ToolSupport(NamedTuple):
    calls: CallFormat | None
    template_writes_calls: bool = True
    why_not: str = ""


def find_reasoning_format(template: ChatTemplate, response_template: object) -> ReasoningFormat | None:
    own = own_reasoning_format(response_template)
    for known in formats.REASONING_FORMATS:
        if own and own.opening.strip() == known.opening.strip():
            return known
    signs = ((known, known.answer_header or known.closing) for known in formats.REASONING_FORMATS)
    mentioned = (known for known, sign in signs if _mentions(template, sign) or _mentions(template, known.opening))
    return own or next(mentioned, None)


def find_tool_support(template: ChatTemplate, response_template: object, added_tokens: Collection[str]) -> ToolSupport:
    try:
        if _NAME not in template.render([_QUESTION], {"tools": _TOOLS}):
            return ToolSupport(None, why_not="its chat template has no place for tools")
        exchange = template.render(_EXCHANGE, {"tools": _TOOLS})
    except StillshapeError as error:
        return ToolSupport(None, why_not=f"its chat template fails on a tool call ({error})")
    if _RESULT not in exchange:
        return ToolSupport(None, why_not="its chat template leaves out the results of tools")
    own, writes_calls = own_call_formats(response_template), "7319" in exchange
    if writes_calls:
        found = [form for form in (*own, *formats.CALL_FORMATS) if _pattern(form).search(exchange)]
    else:
        known = formats.CALL_FORMATS_BY_MARKER
        found = own + [form for form in known if _mentions(template, form.opening[0])]
        found += [form for form in known[1:] if form.opening[0] in added_tokens]  # many have Hermes' token unused
    if not found:
        return ToolSupport(None, why_not="it writes tool calls in a format that Stillshape does not know")
    return ToolSupport(found[0], writes_calls)


def _mentions(template: ChatTemplate, text: str) -> bool:
    return any(text in literal for literal in template.literals)


def _pattern(form: CallFormat) -> re.Pattern[str]:
    """The probe's call, alone."""
    arguments = formats.write_arguments(form.arguments, _ARGUMENTS)
    # The other spellings of a format with ids are those of the format without them.
    after_name = form.after_name[:1] if form.has_ids else form.after_name
    pieces = [(*form.opening, *form.leading), form.after_opening, form.before_name, (_NAME,), after_name]
    pieces += [(arguments,), form.after_arguments, form.closing]
    pattern = "".join(f"(?:{'|'.join(map(re.escape, spellings))})" for spellings in pieces)
    # A call with no marker of its own must not be the inside of another format's.
    before = "" if form.opening else r"(?<=\n\n)"
    return re.compile(before + pattern.replace(formats.ID_CHARACTER, "."))
