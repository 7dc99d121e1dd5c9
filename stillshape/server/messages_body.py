"""What Anthropic's clients send to /v1/messages."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stillshape.server import limits
from stillshape.server.bodies import TEXT_ONLY, Effort, GenerationBody, JsonObject, SamplingBody, StopStrings, as_parts
from stillshape.server.errors import ApiError
from stillshape.server.inner import ChatRequest, Json, function_call, function_tool, join_turns, without_billing_line

_NAMES = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_NO_EDITS = [{}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}]


def _text_only(block: object) -> object:
    if isinstance(block, dict) and block.get("type") in ("image", "document"):
        raise ApiError(400, f"A block of type {block['type']} cannot be used. {TEXT_ONLY}", "messages")
    return block


class _Text(JsonObject):
    inert = ("cache_control", "citations", "parsed_output")

    type: Literal["text"]
    text: str

    def for_template(self, role: str) -> Json:
        return {"role": role, "content": self.text}


_Texts = Annotated[
    list[Annotated[_Text, BeforeValidator(_text_only)]], Field(fail_fast=True), BeforeValidator(as_parts)
]


class _Thinking(JsonObject):
    inert = ("signature", "data", "cache_control")  # `data` is Anthropic's own, which no model here can read

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def for_template(self, role: str) -> Json:
        return {"role": "assistant", "reasoning_content": self.thinking}


class _ToolUse(JsonObject):
    inert = ("cache_control", "caller")

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def for_template(self, role: str) -> Json:
        return {"role": "assistant", "tool_calls": [function_call(self.id, self.name, self.input)]}


class _ToolResult(JsonObject):
    inert = ("cache_control",)

    type: Literal["tool_result"]
    tool_use_id: str
    content: _Texts = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def for_template(self, role: str) -> Json:
        text = "\n".join(block.text for block in self.content)
        failed = self.is_error or self.status == "failed"  # templates have no place for the flag
        label = "Error: " if failed and not text.lower().startswith("error") else ""
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": label + text}


_Block = Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type"), BeforeValidator(_text_only)]


class _Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(as_parts)]

    def for_template(self) -> list[Json]:
        return [block.for_template(self.role) for block in self.content] or [{"role": self.role}]


class _Tool(JsonObject):
    inert = ("cache_control", "eager_input_streaming")
    unsupported = {
        "defer_loading": ([False], "Every tool is shown to the model."),
        "allowed_callers": ([["direct"]], "Only the model calls tools here."),
        "input_examples": ([[]], "Chat templates have no place for them: put them in the description."),
    }

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(JsonObject):
    inert = ("display",)  # the whole reasoning is returned

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class _Format(JsonObject):
    type: Literal["json_schema"]
    shape: dict[str, Any] = Field(alias="schema")


class _Output(JsonObject):
    effort: Effort | None = None
    format: _Format | None = None


class CountBody(SamplingBody):
    inert = ("metadata", "service_tier", "cache_control", "inference_geo", "speed", "diagnostics")
    unsupported = {
        "context_management": (_NO_EDITS, "A prompt is never edited."),
        **dict.fromkeys(("container", "mcp_servers"), ([[]], "This server runs no tools itself.")),
    }

    messages: list[_Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    system: _Texts = []
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingSettings | None = None
    output_config: _Output = _Output()
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: StopStrings = []
    chat_template_kwargs: dict[str, Any] | None = None

    def translate(self) -> ChatRequest:
        system = without_billing_line("\n".join(block.text for block in self.system))
        pieces = [piece for message in self.messages for piece in message.for_template()]
        messages = join_turns([{"role": "system", "content": system}, *pieces] if system else pieces)
        choice, thinking, output = self.tool_choice, self.thinking, self.output_config
        chat = {
            "tools": [
                function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools
            ],
            "tool_choice": _CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": messages[-1]["role"] == "assistant",
        }
        is_off = thinking is not None and thinking.type == "disabled"
        options = GenerationBody.model_construct(
            **self.sampling(),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            response_format=output.format and {"type": "json_schema", "json_schema": {"schema": output.format.shape}},
            reasoning_effort="none" if is_off else output.effort,
        )
        return ChatRequest(
            messages,
            chat,
            options,
            split=True,
            guards_users=True,
            thinks=thinking is not None and not is_off,
            reasoning_budget=thinking.budget_tokens if thinking else None,
            usual_effort="high",
            names=_NAMES | ({"reasoning_effort": "thinking"} if is_off else {}),
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
