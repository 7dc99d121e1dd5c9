"""Earlier calls and their results, put as a model's template needs them. Templates drop what they do not expect."""

import hashlib
import json
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.reply.detection import ToolSupport
from stillshape.pipelines.text.reply.formats import CALL_ID_LENGTH, HARMONY
from stillshape.pipelines.text.reply.schemas import nests_past

Message = dict[str, Any]

MOST_ARGUMENT_DEPTH = 64


def uses_tools(message: Message) -> bool:
    return bool(message.get("tool_calls")) or message["role"] == "tool"


def read_calls(messages: list[Message]) -> None:
    """In place: arguments become dicts, as templates take them, and each result gains its tool's name."""
    names: dict[str, str] = {}
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise StillshapeError(f"Message {index} needs a list under 'tool_calls'.")
            message["tool_calls"] = [_read_call(call, index) for call in calls]
            message.setdefault("content", "")
            names |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}
        elif message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)


def fit_to_template(messages: list[Message], support: ToolSupport) -> list[Message]:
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


def _read_call(call: object, index: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(call, dict) and isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise StillshapeError(f"Message {index} has a tool call with no 'function' that has a 'name'.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise StillshapeError(
            f"Message {index} calls {function['name'][:80]!r} with arguments that are not a JSON object. "
            "If that call was cut short, leave it out."
        )
    if nests_past(arguments, MOST_ARGUMENT_DEPTH):
        raise StillshapeError(f"Message {index} has arguments nested past the depth limit of {MOST_ARGUMENT_DEPTH}.")
    given_id = {"id": call["id"]} if call.get("id") is not None else {}
    return {**given_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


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
