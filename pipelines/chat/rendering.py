"""The one renderer: from a chat's request to its token ids, and to the plan of its reply."""

import hashlib
import itertools
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.detection import ModelFormats, ToolSupport
from stillshape.pipelines.chat.formats import CALL_ID_LENGTH, HARMONY
from stillshape.pipelines.chat.parser import Phase, ReplyPlan
from stillshape.pipelines.chat.request import EFFORTS, ChatRequest, Message
from stillshape.pipelines.chat.template import ChatTemplate
from stillshape.pipelines.text.control_tokens import ControlTokens, Guard, new_tag, untagged
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer

# These show places in the template's text: where a continued message ends, and where a message's content begins.
_CUT_HERE, _BEGINS = new_tag(), new_tag()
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
        literals = "\n".join({*formats.template.literals, *formats.tool_template.literals})
        listed = tokenizer.settings.get("chat_control_tokens")
        control, markers = set(), set()
        for token_id, token in tokenizer.added_tokens.items():
            name = token.content
            if token_id in formats.marks.by_token and not token.special:
                markers.add(name)
            elif token.special or (name in literals and not name.isspace() if listed is None else name in listed):
                control.add(name)
        self._guard = Guard(control | markers)
        self._guard_own_words = self._guard if tokenizer.settings.get("sanitize_control_tokens") else Guard(control)
        self._control_tokens = ControlTokens(tokenizer, control | markers)

    def render(self, chat: ChatRequest, *, finds_message_ends: bool = False) -> Rendered:
        offer, formats = chat.offer, self.formats
        shown = offer.shown if offer else []
        uses_tools = bool(shown) or any(each.get("tool_calls") or each["role"] == "tool" for each in chat.messages)
        if uses_tools and formats.tools.calls is None:
            blamed = "tools" if shown else "messages"
            raise StillshapeError(f"{self._source} cannot use tools: {formats.tools.why_not}.", blamed)
        template = formats.tool_template if uses_tools else formats.template
        variables = _reasoning_variables(template, chat.effort) | self._guard(chat.variables)
        variables |= {"tools": self._guard(shown)} if shown else {}
        messages = [self._guarded(message) for message in chat.messages]
        messages = _fit_to_template(messages, formats.tools) if uses_tools else messages
        text = _continued(template, messages, variables) if chat.continues else _rendered(template, messages, variables)
        places, opens_with_system = (
            _message_ends(template, messages, variables, text) if finds_message_ends else ([], False)
        )
        pieces, message_ends = self._control_tokens.encode(text, places)
        tools = {tool.name: tool.schema for tool in offer.callable} if offer else {}
        start = self._phase_after(text, messages[-1].get("content", "") if chat.continues else "")
        plan = ReplyPlan(formats.marks, formats.reasoning, formats.tools.calls if offer else None, tools, start)
        return Rendered(untagged(text), pieces, plan, message_ends, opens_with_system)

    def _guarded(self, message: Message) -> Message:
        if message["role"] not in ("system", "developer", "assistant") or "content" not in message:
            return dict(self._guard(message))
        return dict(self._guard(message | {"content": ""})) | {"content": self._guard_own_words(message["content"])}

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
    if "reasoning_effort" in template.names and not (variables and effort == "none"):
        named = [each for each in reversed(EFFORTS) if each in template.literals]  # of two as near, the higher
        known = named if len(named) > 1 else _USUAL_EFFORTS  # with one, that is its default and it writes any
        known = [each for each in known if each != "none" or effort == "none"]
        variables["reasoning_effort"] = min(known, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))
    return variables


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


def _message_ends(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], text: str
) -> tuple[list[int], bool]:
    """Places in `text` that only whole messages precede, and whether only the system's precede the first.

    The template runs again, with a tag where each content begins. Its places count for as long as the texts agree.
    """
    turns = list(itertools.dropwhile(lambda message: message["role"] in ("system", "developer"), messages))
    tagged = [_with_beginning_tagged(message, index) for index, message in enumerate(turns)]
    try:
        again = template.render(
            [*messages[: len(messages) - len(turns)], *tagged], variables | {"add_generation_prompt": False}
        )
    except StillshapeError:
        return [], False
    stretches = again.split(_BEGINS)  # text, a turn's number, text, and so on
    places = [0]
    for stretch in stretches[::2]:
        if not text.startswith(stretch, places[-1]):
            break
        places.append(places[-1] + len(stretch))
    # A variable such as `documents` is the caller's own, and templates write it beside the system prompt.
    has_own_text = any(
        isinstance(value, str | list | dict)
        for name, value in variables.items()
        if name not in ("tools", "reasoning_effort")
    )
    return places[1:], stretches[1:2] == ["0"] and not has_own_text


def _with_beginning_tagged(message: Message, index: int) -> Message:
    """Not where the template could write another field of the message first."""
    content = message.get("content", "")
    if not (words := content.lstrip()) or (message["role"] != "tool" and message.keys() != {"role", "content"}):
        return message
    return message | {"content": f"{content[: -len(words)]}{_BEGINS}{index}{_BEGINS}{words}"}


def _fit_to_template(messages: list[Message], support: ToolSupport) -> list[Message]:
    """Earlier calls and their results, put as the template needs them. Templates drop what they do not expect."""
    form = support.calls
    assert form
    messages = _results_in_order(messages, one_call_each=not form.separator)
    for message in messages:
        calls = message.get("tool_calls") or []
        if form.has_ids:
            for holder, key in (message, "tool_call_id"), *((call, "id") for call in calls):
                if key in holder:
                    holder[key] = _short_id(str(holder[key]))
        if calls and not support.template_writes_calls:
            written = form.write([call["function"] for call in message.pop("tool_calls")])
            message["content"] = "\n".join(filter(None, [message["content"], written]))
        elif calls and form is HARMONY and message["content"] and message.get("thinking"):
            # Its template has one place for both, and refuses to choose.
            message |= {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
    return messages


def _results_in_order(messages: list[Message], *, one_call_each: bool) -> list[Message]:
    """Most templates write no ids, so only its place says which call a result answers."""
    ordered, index = [], 0
    while index < len(messages):
        message, end = messages[index], index + 1
        calls = message.get("tool_calls") or []
        while calls and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
        results = sorted(messages[index + 1 : end], key=lambda each: places.get(str(each.get("tool_call_id")), 0))
        if one_call_each and len(calls) > 1:
            for place, call in enumerate(calls):
                ordered.append(({"role": "assistant", "content": ""} if place else message) | {"tool_calls": [call]})
                ordered += results[place : place + 1]
            ordered += results[len(calls) :]
        else:
            ordered += [message, *results]
        index = end
    return ordered


def _short_id(given: str) -> str:
    fits = len(given) == CALL_ID_LENGTH and given.isascii() and given.isalnum()
    return given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:CALL_ID_LENGTH]
