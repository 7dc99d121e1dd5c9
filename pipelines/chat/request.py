"""The one request that every chat becomes. It is checked, and ready for any model. Tools have OpenAI's shape."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError, blaming, check_choice, check_integer
from stillshape.pipelines.chat.schemas import COMBINERS
from stillshape.pipelines.options import bounded_schema, nests_past

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MOST_ARGUMENT_DEPTH = 64
MOST_TOOLS = 128
MOST_NAME_CHARACTERS = 128
MOST_TOOLS_BYTES = 1 << 19  # of all their schemas
MOST_SUBSCHEMAS = 4096  # in all of them: the compiler numbers a grammar's symbols in 16 bits

_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video")
_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_CHAT_EXAMPLE = "such as [{'role': 'user', 'content': 'Hi'}]"
_OURS_TO_SET = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_NAME = re.compile(r"[A-Za-z0-9_.:-]+")
_FIELDS = ("name", "description", "parameters", "strict", "defer_loading", "return")  # the last is transformers'
_EXAMPLE = "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': SCHEMA}}"
_HOLD_SCHEMAS = ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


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


class ChatRequest(NamedTuple):
    messages: list[Message]
    offer: ToolOffer | None
    variables: dict[str, Any]  # for the template
    continues: bool  # the final message
    effort: str | None
    reasoning_budget: int | None  # tokens


def read_chat(messages: object, keywords: Mapping[str, Any]) -> ChatRequest:
    """From those of `keywords` that are in CHAT_KEYWORDS. None counts as absent."""
    continues, parallel = keywords.get("continue_final_message"), keywords.get("parallel_tool_calls")
    effort, budget = keywords.get("reasoning_effort"), keywords.get("reasoning_budget")
    for name, flag in ("continue_final_message", continues), ("parallel_tool_calls", parallel):
        if not isinstance(flag, bool | None):
            raise StillshapeError(f"{name} must be True or False, not {flag!r}.", name)
    with blaming("reasoning_effort"):
        effort = None if effort is None else check_choice("reasoning_effort", effort, EFFORTS)
    with blaming("reasoning_budget"):
        budget = None if budget is None else check_integer("reasoning_budget", budget, 0)
    with blaming("chat_template_kwargs"):
        variables = _read_variables(keywords.get("chat_template_kwargs"))
    with blaming("tools"):
        offer = _read_offer(keywords.get("tools"), keywords.get("tool_choice"), parallel is not False)
    with blaming("messages"):
        return ChatRequest(read_messages(messages), offer, variables, bool(continues), effort, budget)


def read_messages(messages: object) -> list[dict[str, Any]]:
    """A copy in plain JSON types, so that a template can reach no object of the caller's."""
    if not isinstance(messages, list | tuple) or not messages:
        raise StillshapeError(f"A chat is a list of at least one message, {_CHAT_EXAMPLE}.")
    copies = []
    for index, message in enumerate(messages):
        fields = dict(message) if isinstance(message, Mapping) else {}
        role, content = fields.get("role"), fields.get("content")
        for part in content if isinstance(content, list) else ():
            if isinstance(part, Mapping) and part.get("type") in _MEDIA_PARTS:
                raise StillshapeError(
                    f"Message {index} has a part of type {part['type']!r}. Stillshape reads text only."
                )
        if not (isinstance(role, str) and (isinstance(content, str) or (content is None and role == "assistant"))):
            raise StillshapeError(f"Message {index} needs text under 'role' and 'content', {_CHAT_EXAMPLE}.")
        copy = {name: value for name, value in _plain_copy(fields, f"Message {index}").items() if value is not None}
        if reasoning := [copy[name] for name in _REASONING_NAMES if name in copy]:  # templates differ on its name
            copy = {"thinking": reasoning[0]} | copy | {"reasoning_content": reasoning[0]}
        copies.append(copy)
    _read_calls(copies)
    return copies


def _read_calls(messages: list[Message]) -> None:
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


def _read_variables(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping | None) or not all(isinstance(name, str) for name in given or ()):
        raise StillshapeError("chat_template_kwargs must be a dict such as {'enable_thinking': False}.")
    if taken := [name for name in _OURS_TO_SET if name in (given or ())]:
        raise StillshapeError(f"chat_template_kwargs cannot set {taken[0]!r}, which comes from the request itself.")
    return dict(_plain_copy(given or {}, "chat_template_kwargs"))


def _plain_copy(value: Any, what: str) -> Any:
    try:
        return _plain(value)
    except RecursionError:
        raise StillshapeError(f"{what} is nested too deeply, or holds itself.") from None


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return "".join([value, ""])  # an enum's value, where str() would give its name
    if isinstance(value, int | float):
        return value + 0
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _plain(value.model_dump()) if hasattr(value, "model_dump") else f"<{type(value).__name__}>"


def _read_offer(tools: object, choice: object, parallel: bool) -> ToolOffer | None:
    """None if there are no tools. With the choice "none", none is shown."""
    if not isinstance(tools, list | tuple | None):
        raise StillshapeError(f"tools must be a list, of items such as {_EXAMPLE}.")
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
            raise StillshapeError(
                f"tool_choice names {name[:MOST_NAME_CHARACTERS]!r}, which is not among the tools.", "tool_choice"
            )
        case "required":
            raise StillshapeError("tool_choice is 'required', but there are no tools.", "tool_choice")
    raise StillshapeError(
        "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': NAME}}.",
        "tool_choice",
    )


def _read_tool(given: object, index: int) -> Tool:
    function = given.get("function") if isinstance(given, Mapping) and given.get("type") == "function" else None
    if not isinstance(function, Mapping):
        raise StillshapeError(f"Tool {index} must be a function, given as {_EXAMPLE}.")
    shown = {check_choice("tool field", field, _FIELDS): each for field, each in function.items() if each is not None}
    name = shown.get("name")
    if not (isinstance(name, str) and len(name) <= MOST_NAME_CHARACTERS and _NAME.fullmatch(name)):
        raise StillshapeError(f"Tool {index} needs a name of 1 to {MOST_NAME_CHARACTERS} letters, digits and _ . : -")
    strict, _ = shown.pop("strict", False), shown.pop("defer_loading", None)
    description = shown.setdefault("description", "")  # templates take both for granted
    parameters = shown["parameters"] = shown.get("parameters") or {"type": "object", "properties": {}}
    if not (isinstance(description, str) and isinstance(parameters, dict) and isinstance(strict, bool)):
        raise StillshapeError(f"The tool {name!r} needs text as its description, and a JSON schema as its parameters.")
    schema = bounded_schema(f"The tool {name!r}", parameters)
    if schema.setdefault("type", "object") != "object":
        raise StillshapeError(f"The parameters of the tool {name!r} must be of type 'object'.")
    if _lists_all_arguments(schema):
        schema.setdefault("additionalProperties", False)
    return Tool(name, {"type": "function", "function": _plain_copy(shown, f"The tool {name!r}")}, schema, strict)


def _lists_all_arguments(schema: dict[str, Any]) -> bool:
    """JSON Schema lets an object have other keys too, but a function that is given one fails."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    is_plain = schema.keys().isdisjoint([*COMBINERS, "patternProperties"])
    return is_plain and all(isinstance(name, str) and name in properties for name in required)


def _within(schema: object) -> Iterator[object]:
    """It and every schema inside it."""
    waiting = [schema]
    while waiting:
        yield (node := waiting.pop())
        for keyword, held in node.items() if isinstance(node, dict) else ():
            if keyword in _HOLD_NAMED_SCHEMAS and isinstance(held, dict):
                waiting += held.values()
            elif keyword in _HOLD_SCHEMAS:
                waiting += held if isinstance(held, list) else [held]
