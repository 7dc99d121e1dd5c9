"""From a conversation, its tools and the template's settings to the text of a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.chat import plain_copy, read_messages
from stillshape.pipelines.text.reply.history import Message, fit_to_template, read_calls, uses_tools
from stillshape.pipelines.text.reply.model_formats import ModelFormats
from stillshape.pipelines.text.reply.parser import Phase
from stillshape.pipelines.text.tokenizer import Messages, Pieces, Tokenizer

_CUT_HERE = "\U000f0002"  # a private-use character, which shows where a continued message ends in the template's text
_OURS_TO_SET = ("messages", "tools", "add_generation_prompt", "continue_final_message")


class Rendered(NamedTuple):
    text: str
    pieces: Pieces
    reply_start: Phase


def read_variables(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise StillshapeError("chat_template_kwargs must be a dict such as {'enable_thinking': False}.")
    if taken := [name for name in _OURS_TO_SET if name in (given or ())]:
        raise StillshapeError(f"chat_template_kwargs cannot set {taken[0]!r}, which comes from the request itself.")
    return dict(plain_copy(given or {}, "chat_template_kwargs"))


def render_conversation(
    tokenizer: Tokenizer,
    formats: ModelFormats,
    given: Messages,
    tools: Sequence[Mapping[str, Any]] = (),
    variables: Mapping[str, Any] | None = None,
    *,
    continues: bool = False,
    guards_users: bool = False,
) -> Rendered:
    """A control token stays text in tools, calls, results and variables, and with `guards_users` in users' messages."""
    messages = read_messages(given)
    support = formats.tools if tools or any(map(uses_tools, messages)) else None
    if support and support.calls:
        read_calls(messages)
    settings = {**(variables or {}), **({"tools": plain_copy(tools, "tools")} if tools else {})}
    is_marked = tokenizer.sanitizes
    if support or settings or is_marked or guards_users:
        mark, roles = tokenizer.control_tokens.mark, ("tool", "user") if guards_users else ("tool",)
        guarded = mark(messages) if is_marked else [_guard(message, roles, mark) for message in messages]
        guarded_settings = mark(settings)
        is_marked = is_marked or guarded != messages or guarded_settings != settings
        messages, settings = guarded, guarded_settings
    if support and support.calls:
        messages = fit_to_template(messages, support)
    template, continued = tokenizer.tool_template if support else tokenizer.chat_template, ""
    if continues:
        continued = _open_final_message(messages)
        text = _cut(template.render(messages, settings | {"add_generation_prompt": False}))
    else:
        text = template.render(messages, settings)
    return Rendered(*tokenizer.encode_rendered(text, is_marked), formats.phase_after(text, continued))


def _guard(message: Message, roles: Sequence[str], mark: Callable[[Any], Any]) -> Message:
    if message["role"] in roles:
        return dict(mark(message))
    return message | ({"tool_calls": mark(message["tool_calls"])} if "tool_calls" in message else {})


def _open_final_message(messages: list[Message]) -> str:
    final = messages[-1]
    if final["role"] != "assistant" or final.get("tool_calls"):
        raise StillshapeError("To be continued, the final message must be the assistant's, with no tool calls.")
    content: str = final.get("content", "")
    final["content"] = f"{content}{_CUT_HERE} "
    return content


def _cut(text: str) -> str:
    before, found, after = text.rpartition(_CUT_HERE)
    if not found:
        raise StillshapeError("The model's chat template leaves out the final message, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()  # this template trims its messages
