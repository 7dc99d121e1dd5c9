"""Which formats a model uses. Its template is shown a call, and what it writes is compared with each format.

A tokenizer's `response_template`, which is transformers' description of a model's replies, comes before those.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat import formats
from stillshape.pipelines.chat.formats import CallFormat, Literals, Marks, ReasoningFormat, json_in_tags, python_list
from stillshape.pipelines.chat.template import ChatTemplate
from stillshape.pipelines.text.tokenizer import Tokenizer

_NAME, _ARGUMENTS, _RESULT = "probe_tool", {"probe_key": 7319}, "probe result"
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": "A"}}, "required": []}
PROBE_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "B", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "C"}
PROBE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_EXCHANGE: list[dict[str, Any]] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": PROBE_CALL["id"], "name": _NAME},
]
_OWN_FORMAT = "its response_template"
_NAME_GROUP = re.compile(r"\(\?P<name>[^()]*\)")
_FIXED = re.compile(r"(?:\\[^A-Za-z0-9]|\\n|[^\\.^$*+?{}\[\]|()])*")


class ToolSupport(NamedTuple):
    calls: CallFormat | None
    template_writes_calls: bool = True
    why_not: str = ""
    template_shows_tools: bool = True


class ModelFormats:
    """A model's templates, and all that is known of its replies."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        settings = tokenizer.settings
        extra = settings.get("extra_special_tokens")
        named = {name: token for name, token in settings.items() if name.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        self.template = ChatTemplate(tokenizer.require_chat_template(), named)
        second = settings.get("tool_use_template")  # some models have one for conversations with tools
        self.tool_template = ChatTemplate(second, named) if isinstance(second, str) else self.template
        own = settings.get("response_template")
        self.reasoning = _find_reasoning_format(self.template, own)
        self.tools = _find_tool_support(
            self.tool_template, own, {each.content for each in tokenizer.added_tokens.values()}
        )
        self.calls = self.tools.calls and self.tools.calls.with_slips()  # as they are read
        used = [form.texts() for form in (self.reasoning, self.calls) if form]
        self.marks = Marks(tokenizer.added_tokens, [text for texts in used for text in texts])


def _find_reasoning_format(template: ChatTemplate, response_template: object) -> ReasoningFormat | None:
    own = _own_reasoning_format(response_template)
    for known in formats.REASONING_FORMATS:
        if own and own.opening.strip() == known.opening.strip():
            return known
    signs = ((known, known.answer_header or known.closing) for known in formats.REASONING_FORMATS)
    mentioned = (known for known, sign in signs if _mentions(template, sign) or _mentions(template, known.opening))
    return own or next(mentioned, None)


def _find_tool_support(template: ChatTemplate, response_template: object, added_tokens: Collection[str]) -> ToolSupport:
    try:
        shows_tools = _NAME in template.render([_QUESTION], {"tools": PROBE_TOOLS})
        described = (form.opening[0] for form in formats.CALL_FORMATS if form.tools_go_in_system)
        if not (shows_tools or any(_mentions(template, opening) for opening in described)):
            return ToolSupport(None, why_not="its chat template has no place for tools")
        exchange = template.render(_EXCHANGE, {"tools": PROBE_TOOLS})
    except StillshapeError as error:
        return ToolSupport(None, why_not=f"its chat template fails on a tool call ({error})")
    if _RESULT not in exchange:
        return ToolSupport(None, why_not="its chat template leaves out the results of tools")
    own, writes_calls = _own_call_formats(response_template), "7319" in exchange
    if writes_calls:
        found = [form for form in (*own, *formats.CALL_FORMATS) if _pattern(form).search(exchange)]
    else:
        known = formats.CALL_FORMATS_BY_MARKER
        found = own + [form for form in known if _mentions(template, form.opening[0])]
        found += [form for form in known[1:] if form.opening[0] in added_tokens]  # many have Hermes' token unused
    if not found:
        return ToolSupport(None, why_not="it writes tool calls in a format that Stillshape does not know")
    return ToolSupport(found[0], writes_calls, template_shows_tools=shows_tools)


def _mentions(template: ChatTemplate, text: str) -> bool:
    return any(text in literal for literal in template.literals)


def _pattern(form: CallFormat) -> re.Pattern[str]:
    """The probe's call, alone."""
    arguments = formats.write_arguments(form.arguments, _ARGUMENTS)
    # The other spellings of a format with ids are those of the format without them.
    after_name = form.after_name[:1] if form.has_ids else form.after_name
    pieces = [
        (*form.opening, *form.leading, *form.bare_leading),
        form.after_opening,
        form.before_name,
        (_NAME,),
        after_name,
    ]
    pieces += [(form.before_arguments_of(_NAME) + arguments,), form.after_arguments, form.closing]
    pattern = "".join(f"(?:{'|'.join(map(re.escape, spellings))})" for spellings in pieces)
    # A call with no marker of its own must not be the inside of another format's.
    before = "" if form.opening or form.before_arguments else r"(?<=\n\n)"
    return re.compile(before + pattern.replace(formats.ID_CHARACTER, "."))


def _own_reasoning_format(template: object) -> ReasoningFormat | None:
    for name in "reasoning_content", "thinking", "reasoning":
        opening, closing = (_delimiter(_field(template, name), side) for side in ("open", "close"))
        if len(opening) == len(closing) == 1 and opening[0] and closing[0]:
            return ReasoningFormat(opening[0], closing[0])
    return None


def _own_call_formats(template: object) -> list[CallFormat]:
    """Candidates, since it does not say where the model puts whitespace."""
    field = _field(template, "tool_calls")
    opening, closing = _delimiter(field, "open"), _delimiter(field, "close")
    if not (opening and opening[0] and len(closing) == 1):
        return []
    if field.get("content") == "python-call-list" and len(opening) == 1:
        return [python_list(_OWN_FORMAT, opening[0], closing[0])]
    if field.get("content") != "json":
        return []
    if len(opening) == 1:
        return [json_in_tags(_OWN_FORMAT, opening[0], closing[0], padding) for padding in ("\n", "")]
    match field.get("content_args"):
        case {"unquoted_keys": True, "string_delims": [[str(quote), str(end)]]} if quote and quote == end:
            syntax = Literals(quotes=(quote,), escapes=False, bare_keys=True, assign=":")
        case None | {}:
            syntax = formats.JSON
        case _:
            return []
    between = (opening[0], "\n" + opening[0])
    fixed: dict[str, Any] = {"after_name": (opening[1],), "after_arguments": (closing[0],), "separator": between}
    return [CallFormat(_OWN_FORMAT, (opening[0],), arguments=syntax, **fixed)]


def _field(template: object, name: str) -> Mapping[str, Any]:
    fields = template.get("fields") if isinstance(template, dict) else None
    field = fields.get(name) if isinstance(fields, dict) else None
    return field if isinstance(field, dict) else {}


def _delimiter(field: Mapping[str, Any], side: str) -> list[str]:
    """Its text, or its texts before and after the tool's name. Empty if it is not fixed, as a grammar needs it."""
    literal, pattern = field.get(side), field.get(f"{side}_pattern")
    if isinstance(first := literal[0] if isinstance(literal, list) and literal else literal, str):
        return [first]
    pieces = _NAME_GROUP.split(pattern.replace(r"\s*", ""), 1) if isinstance(pattern, str) else []
    if not all(map(_FIXED.fullmatch, pieces)):
        return []
    return [re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], piece) for piece in pieces]
