"""The one renderer: from a chat's request to its token ids, and to the plan of its reply."""

import json
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.detection import ModelFormats
from stillshape.pipelines.chat.fitting import Fitter
from stillshape.pipelines.chat.formats import CallFormat
from stillshape.pipelines.chat.parser import Phase, ReplyPlan
from stillshape.pipelines.chat.request import EFFORTS, ChatRequest, Message
from stillshape.pipelines.chat.template import ChatTemplate
from stillshape.pipelines.text.control_tokens import ControlTokens, Guard, new_tag, untagged
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer

# These show places in the template's text: where a continued message ends, and where each message's content is.
_CUT_HERE, _TAG = new_tag(), new_tag()
_SYSTEM_ROLES = ("system", "developer")
_USUAL_EFFORTS = ("low", "medium", "high")


class Rendered(NamedTuple):
    text: str
    pieces: Pieces
    plan: ReplyPlan
    message_ends: list[int]  # in tokens, once the pieces are read
    opens_with_system: bool  # before the first of those lie only the system prompt and the tools


class Renderer:
    """A control token that anyone typed stays text. So does a marker of the reply's format, such as `<think>`.

    Only in the content of the system's and the assistant's messages is such a marker its token, as in training.
    """

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._source = source
        self.formats = formats = ModelFormats(tokenizer)
        self._fitters = (
            Fitter(formats.template, None),
            Fitter(formats.tool_template, formats.tools),
        )  # without tools, and with
        literals = "\n".join({*formats.template.literals, *formats.tool_template.literals})
        listed = tokenizer.settings.get("chat_control_tokens")
        control, markers = set(), set()
        for token_id, token in tokenizer.added_tokens.items():
            name = token.content
            if token_id in formats.marks.by_token and not token.special:
                markers.add(name)
            elif token.special or (name in literals and not name.isspace() if listed is None else name in listed):
                control.add(name)
        self.guard = Guard(control | markers)
        self._guard_own_words = self.guard if tokenizer.settings.get("sanitize_control_tokens") else Guard(control)
        self.control_tokens = ControlTokens(tokenizer, control | markers)

    def render(self, chat: ChatRequest, *, finds_message_ends: bool = False) -> Rendered:
        offer, formats = chat.offer, self.formats
        shown = offer.shown if offer else []
        uses_tools = bool(shown) or any(each.get("tool_calls") or each["role"] == "tool" for each in chat.messages)
        if uses_tools and formats.tools.calls is None:
            blamed = "tools" if shown else "messages"
            raise StillshapeError(f"{self._source} cannot use tools: {formats.tools.why_not}.", blamed)
        fitter = self._fitters[uses_tools]
        template, messages = fitter.template, [self._guarded(message) for message in fitter.messages(chat.messages)]
        variables = _reasoning_variables(template, chat.effort) | self.guard(chat.variables)
        if shown and formats.tools.template_shows_tools:
            variables |= {"tools": self.guard(fitter.tools(shown))}
        elif shown and formats.tools.calls:
            messages = _with_tools_described(messages, self.guard(shown), formats.tools.calls)
        text = _continued(template, messages, variables) if chat.continues else _rendered(template, messages, variables)
        tagged = [_tagged(message, index) for index, message in enumerate(messages)]
        tagged_text = _rendered(template, tagged, variables | {"add_generation_prompt": False})
        _check_all_arrive(messages, tagged_text)
        places, opens_with_system = _message_ends(messages, tagged_text, text) if finds_message_ends else ([], False)
        # A variable such as `documents` is the caller's own, and templates write it beside the system prompt.
        opens_with_system &= not any(isinstance(value, str | list | dict) for value in chat.variables.values())
        pieces, message_ends = self.control_tokens.encode(text, places)
        tools = {tool.name: tool.schema for tool in offer.callable} if offer else {}
        start = self._phase_after(text, messages[-1].get("content", "") if chat.continues else "")
        plan = ReplyPlan(formats.marks, formats.reasoning, formats.calls if offer else None, tools, start)
        return Rendered(untagged(text), pieces, plan, message_ends, opens_with_system)

    def _guarded(self, message: Message) -> Message:
        guards = {"content": self._guard_own_words} if message["role"] in (*_SYSTEM_ROLES, "assistant") else {}
        return {
            name: value if name == "role" else guards.get(name, self.guard)(value) for name, value in message.items()
        }

    def _phase_after(self, prompt: str, continued: str) -> Phase:
        """A template may open the reasoning for the model, or open and close it. So may a message that is continued."""
        reasoning, ending = self.formats.reasoning, prompt.rstrip()
        if reasoning and continued.rfind(reasoning.opening.strip()) > continued.rfind(reasoning.closing):
            return "reasoning"
        if reasoning and ending.endswith(reasoning.opening.strip()):
            return "reasoning"
        if reasoning and ending.endswith(reasoning.closing):
            return "answer"
        return "text" if continued.strip() else "opening"


def _reasoning_variables(template: ChatTemplate, effort: str | None) -> dict[str, Any]:
    """An effort is a hint: the template's nearest setting is used, or none."""
    if effort is None:
        return {}
    variables: dict[str, Any] = {"enable_thinking": effort != "none"} if "enable_thinking" in template.names else {}
    name = next((name for name in ("reasoning_effort", "reasoning_strength") if name in template.names), None)
    if name and not (variables and effort == "none"):
        named = [each for each in reversed(EFFORTS) if each in template.literals]  # of two as near, the higher
        known = named if len(named) > 1 else _USUAL_EFFORTS  # with one, that is its default and it writes any
        known = [each for each in known if each != "none" or effort == "none"]
        variables[name] = min(known, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))
    return variables


def _with_tools_described(messages: list[Message], tools: list[dict[str, Any]], form: CallFormat) -> list[Message]:
    sections = [
        f"### {each['name']}\nDescription: {each['description']}\n\n"
        f"Parameters: {json.dumps(each['parameters'], ensure_ascii=False)}"
        for each in (tool["function"] for tool in tools)
    ]
    example = form.write([{"name": "tool_name", "arguments": {"parameter_name": "value"}}])
    text = "\n\n".join(
        ["## Tools\nYou can call these tools:", *sections, f"Write a call exactly like this:\n{example}"]
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _rendered(template: ChatTemplate, messages: list[Message], variables: dict[str, Any]) -> str:
    try:
        return template.render(messages, variables)
    except StillshapeError as error:  # it may quote a message
        raise StillshapeError(untagged(str(error))) from None


def _continued(template: ChatTemplate, messages: list[Message], variables: dict[str, Any]) -> str:
    *earlier, final = messages
    if final["role"] != "assistant" or final.get("tool_calls"):
        raise StillshapeError("To be continued, the final message must be the assistant's, with no tool calls.")
    opened = final | {"content": f"{final.get('content', '')}{_CUT_HERE} "}
    text = _rendered(template, [*earlier, opened], variables | {"add_generation_prompt": False})
    before, found, after = text.rpartition(_CUT_HERE)
    if not found:
        raise StillshapeError("The model's chat template leaves out the final message, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()  # this template trims its messages


def _tagged(message: Message, index: int) -> Message:
    """With its number before its content and after it, inside any whitespace that a template would trim."""
    content = message.get("content", "")
    if not (words := content.strip()):
        return message
    before, _, after = content.partition(words)
    # Its beginning has no tag where the template could write another of its fields first.
    is_plain = message["role"] == "tool" or message.keys() == {"role", "content"}
    return message | {"content": f"{before}{f'{_TAG}{index}{_TAG}' * is_plain}{words}{_TAG}{index}.{_TAG}{after}"}


def _check_all_arrive(messages: list[Message], tagged_text: str) -> None:
    arrived = {tag.removesuffix(".") for tag in tagged_text.split(_TAG)[1::2]}
    for index, message in enumerate(messages):
        if (words := untagged(message.get("content", "")).strip()) and str(index) not in arrived:
            raise StillshapeError(
                f"The model's chat template has no place for the {message['role']!r} message {words[:40]!r}."
            )


def _message_ends(messages: list[Message], tagged_text: str, text: str) -> tuple[list[int], bool]:
    """Places in `text` that only whole messages precede, and whether only the system's precede the first.

    They are where a turn's content begins, and where all end. They count for as long as the two texts agree.
    """
    first_turn = next((index for index, each in enumerate(messages) if each["role"] not in _SYSTEM_ROLES), 0)
    stretches, place, found = [*tagged_text.split(_TAG), ""], 0, []  # text, a tag, text, and so on
    for stretch, tag in zip(stretches[::2], stretches[1::2], strict=True):
        if not text.startswith(stretch, place):
            break
        place += len(stretch)
        if not tag or (tag.isdigit() and int(tag) >= first_turn):
            found.append((place, tag))
    return [place for place, _ in found], bool(found) and found[0][1] == str(first_turn)
