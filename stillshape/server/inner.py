"""The one request that the three chat routes are translated into."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stillshape.server.bodies import ChatBody, GenerationBody, TokenizeBody

Json = dict[str, Any]

# Some Anthropic clients open the system prompt with this, and change it on every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
_CHAT_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "continue_final_message")


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Json]
    chat: Json  # the library's keywords for a chat
    options: GenerationBody
    top_logprobs: int | None = None
    split: bool = False
    guards_users: bool = False
    thinks: bool = False  # asks for reasoning, where the template has a switch for it
    reasoning_budget: int | None = None
    usual_effort: str | None = None  # its API's default, which asks nothing of a model that has no such setting
    names: Mapping[str, str] = field(default_factory=dict)  # our parameters, as its API spells them


def chat_fields(body: ChatBody | TokenizeBody) -> Json:
    return {name: getattr(body, name, None) for name in _CHAT_FIELDS}


def without_billing_line(text: str) -> str:
    return _BILLING_LINE.sub("", text)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def function_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def join_turns(pieces: list[Json]) -> list[Json]:
    """Neighbours of one role become one message, since many templates insist that roles alternate."""
    groups: list[list[Json]] = []
    for piece in pieces:
        if groups and groups[-1][0]["role"] == piece["role"] != "tool":
            groups[-1].append(piece)
        else:
            groups.append([piece])
    return [_joined(group) for group in groups]


def _joined(group: list[Json]) -> Json:
    def text_of(name: str) -> str:
        return "\n".join(piece[name] for piece in group if piece.get(name))

    calls = [call for piece in group for call in piece.get("tool_calls", ())]
    texts = {"content": text_of("content"), "reasoning_content": text_of("reasoning_content") or None}
    return group[0] | texts | {"tool_calls": calls or None}
