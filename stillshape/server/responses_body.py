"""What OpenAI's clients send to /v1/responses. Nothing is stored, so each request holds its whole conversation."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stillshape.server import limits
from stillshape.server.bodies import TEXT_ONLY, Effort, GenerationBody, JsonObject, SamplingBody, refusal_as_text
from stillshape.server.errors import ApiError
from stillshape.server.inner import ChatRequest, Json, function_call, function_tool, join_turns

_STATELESS = "Nothing is stored here. Send the whole conversation as input."
_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}


def _as_parts(value: object) -> object:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _typed_item(item: object) -> object:
    if isinstance(item, dict) and (item.get("type") == "item_reference" or item.keys() == {"id"}):
        raise ApiError(400, f"An item reference cannot be used. {_STATELESS}", "input", "unsupported_parameter")
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


class _Text(JsonObject):
    inert = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    unsupported = dict.fromkeys(("image_url", "file_id", "file_data", "file_url", "input_audio"), ([], TEXT_ONLY))

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_Parts = Annotated[
    list[Annotated[_Text, BeforeValidator(refusal_as_text)]], Field(fail_fast=True), BeforeValidator(_as_parts)
]


def _text_of(parts: list[_Text]) -> str:
    return "\n".join(part.text for part in parts)


class _Message(JsonObject):
    inert = ("id", "status", "phase")

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def for_template(self) -> Json:
        return {"role": "system" if self.role == "developer" else self.role, "content": _text_of(self.content)}


class _Call(JsonObject):
    inert = ("id", "status", "caller", "parsed_arguments")

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def for_template(self) -> Json:
        return {"role": "assistant", "tool_calls": [function_call(self.call_id, self.name, self.arguments)]}


class _Result(JsonObject):
    inert = ("id", "status", "caller", "name")

    type: Literal["function_call_output"]
    call_id: str
    output: _Parts

    def for_template(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _text_of(self.output)}


class _ReasoningItem(JsonObject):
    inert = ("id", "status", "encrypted_content")  # another provider's, which no model here can read

    type: Literal["reasoning"]
    content: _Parts = []
    summary: _Parts = []

    def for_template(self) -> Json:
        return {"role": "assistant", "reasoning_content": _text_of(self.content or self.summary)}


_Item = Annotated[
    _Message | _Call | _Result | _ReasoningItem, Field(discriminator="type"), BeforeValidator(_typed_item)
]


class _Tool(JsonObject):
    inert = ("output_schema",)
    unsupported = {
        "defer_loading": ([False], "Every tool is shown to the model."),
        "allowed_callers": ([["direct"]], "Only the model calls tools here."),
    }

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _TextSettings(JsonObject):
    unsupported = {"verbosity": (["medium"], "The model has no such setting.")}

    format: dict[str, Any] | None = None


class _ReasoningSettings(JsonObject):
    inert = ("summary", "generate_summary")  # the whole reasoning is returned
    unsupported = {
        "context": (["auto"], "The chat template decides which earlier reasoning the model sees."),
        "mode": (["standard"], "The model has no such setting."),
    }

    effort: Effort | None = None


class ResponsesBody(SamplingBody):
    inert = (
        *("user", "safety_identifier", "store", "service_tier", "stream_options", "client_metadata"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        "max_tool_calls",  # of built-in tools, and there are none
    )
    unsupported = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ([], _STATELESS)),
        "background": ([False], _STATELESS),
        "truncation": (["disabled"], "A prompt is never cut."),
        "context_management": ([[]], "A prompt is never cut."),
        "top_logprobs": ([0], "Log-probabilities come from /v1/chat/completions."),
        "moderation": ([], "This server does not moderate."),
    }

    input: Annotated[
        list[_Item], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] | None = None

    def translate(self) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "Log-probabilities come from /v1/chat/completions.", "include", "unsupported_parameter")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        chat = {
            "tools": [function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        options = GenerationBody.model_construct(
            **self.sampling(),
            max_tokens=self.max_output_tokens,
            response_format=self._response_format(),
            reasoning_effort=self.reasoning.effort,
        )
        messages = join_turns([*opening, *(item.for_template() for item in self.input)])
        return ChatRequest(messages, chat, options, split=True, guards_users=True, usual_effort="medium", names=_NAMES)

    def echoed(self) -> Json:
        """The settings that a response repeats."""
        names = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens", "reasoning"}
        repeated = self.model_dump(include={*names, "temperature", "top_p", "metadata"})
        return repeated | {"text": {"format": self.text.format or {"type": "text"}}, "store": False}

    def _response_format(self) -> Json | None:
        given = self.text.format
        if given is None or given.get("type") != "json_schema":
            return given
        return {"type": "json_schema", "json_schema": {name: given[name] for name in given if name != "type"}}
