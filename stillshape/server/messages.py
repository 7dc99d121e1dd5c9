"""Anthropic's Messages API: its body, and its reply."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
import json
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from stillshape.errors import blaming
from stillshape.pipelines.chat.request import read_chat
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.server import limits
from stillshape.server.bodies import (
    TEXT_ONLY,
    Call,
    GeneratingBody,
    JsonObject,
    Question,
    StopStrings,
    as_parts,
    function_call,
    function_tool,
    join_turns,
    refuse_forced,
    without_billing_line,
    without_hosted,
)
from stillshape.server.errors import ApiError
from stillshape.server.replies import Block, BlockReply, Json, Reply

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients send reasoning back only if it has one
_PINGS_IN_A_ROW = 12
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


class _ToolReference(JsonObject):
    """What a search for tools has found. They are all shown to the model anyway."""

    inert = ("cache_control",)

    type: Literal["tool_reference"]
    tool_name: str = Field(validation_alias=AliasChoices("tool_name", "name"))

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class _Tool(JsonObject):
    inert = ("cache_control", "eager_input_streaming", "defer_loading")  # every tool is shown to the model
    unsupported = {
        "allowed_callers": ([["direct"]], "Only the model calls tools here."),
    }

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Json] = []
    strict: bool | None = None

    def for_template(self) -> Json:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples]
        return function_tool(
            self.name, "\n".join(filter(None, [self.description, *examples])), self.input_schema, self.strict
        )


class _ToolDefinition(JsonObject):
    type: Literal["tool_definition"]
    definition: _Tool

    @property
    def tool_name(self) -> str:
        return self.definition.name


class _ToolChange(JsonObject):
    inert = ("cache_control",)

    type: Literal["tool_addition", "tool_removal"]
    tool: _ToolReference | _ToolDefinition = Field(discriminator="type")

    def for_template(self, role: str) -> Json:
        state = "available" if self.type == "tool_addition" else "no longer available"
        return {"role": role, "content": f"The tool {self.tool.tool_name} is {state}."}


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
    content: Annotated[
        list[Annotated[_Text | _ToolReference, Field(discriminator="type"), BeforeValidator(_text_only)]],
        BeforeValidator(as_parts),
    ] = Field([], fail_fast=True)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def for_template(self, role: str) -> Json:
        text = "\n".join(block.text for block in self.content)
        failed = self.is_error or self.status == "failed"  # templates have no place for the flag
        label = "Error: " if failed and not text.lower().startswith("error") else ""
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": label + text}


_Block = Annotated[
    _Text | _Thinking | _ToolUse | _ToolResult | _ToolChange, Field(discriminator="type"), BeforeValidator(_text_only)
]


class _Effort(JsonObject):
    effort: str | None = None


class _Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    output_config: _Effort = _Effort()  # from this message on
    clear_at: Literal["next_user_message", "never"] = "never"
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(as_parts)] = []

    def for_template(self) -> list[Json]:
        pieces = [block.for_template(self.role) for block in self.content]
        return pieces if pieces or self.role == "system" else [{"role": self.role}]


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


class _Output(_Effort):
    format: _Format | None = None


class CountBody(GeneratingBody, Question):
    library_keywords = (*GeneratingBody.library_keywords, "max_tokens")
    spellings = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}
    inert = ("service_tier", "cache_control", "inference_geo", "speed", "diagnostics")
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
    stop_sequences: StopStrings = []
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _leave_out_hosted(cls, given: Any) -> Any:
        tools, choice = given.get("tools"), given.get("tool_choice")
        if isinstance(tools, list) and isinstance(choice, dict) and choice.get("type") == "tool":
            for tool in tools:
                refuse_forced(tool if isinstance(tool, dict) and tool.get("name") == choice.get("name") else None)
        return given if tools is None else given | {"tools": without_hosted(tools)}

    @property
    def has_schemas(self) -> bool:
        return bool(self._offered_tools() or self.output_config.format)

    def decode(self) -> Call:
        system = without_billing_line("\n".join(block.text for block in self.system))
        last_user = max((index for index, each in enumerate(self.messages) if each.role == "user"), default=0)
        shown = [each for index, each in enumerate(self.messages) if each.clear_at == "never" or index >= last_user]
        pieces = [piece for message in shown for piece in message.for_template()]
        messages = join_turns([{"role": "system", "content": system}, *pieces] if system else pieces)
        choice, thinking, output = self.tool_choice, self.thinking, self.output_config
        efforts = [output.effort, *(message.output_config.effort for message in self.messages)]
        effort = "none" if thinking and thinking.type == "disabled" else next(filter(None, reversed(efforts)), None)
        switch = {} if thinking is None else {"enable_thinking": thinking.type != "disabled"}
        keywords = {
            "tools": [tool.for_template() for tool in self._offered_tools()],
            "tool_choice": _CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "chat_template_kwargs": switch | self.chat_template_kwargs,
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "stop_sequences": self.stop_sequences,
            "response_format": output.format
            and {"type": "json_schema", "json_schema": {"schema": output.format.shape}},
            "reasoning_effort": effort,
            "reasoning_budget": thinking and thinking.budget_tokens,
        }
        return Call([messages], self.keywords | keywords)

    def answer(self, model: LoadedModel) -> Json:
        call = self.decode()
        with blaming("messages"):
            rendered = model.tokenizer.renderer.render(read_chat(call.prompts[0], call.keywords))
            return {"input_tokens": sum(map(len, rendered.pieces))}

    def _offered_tools(self) -> list[_Tool]:
        tools, removed = list(self.tools), {}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, _ToolChange):
                removed[block.tool.tool_name] = block.type == "tool_removal"
                tools += [block.tool.definition] if isinstance(block.tool, _ToolDefinition) else []
        return [tool for tool in tools if not removed.get(tool.name)]


class MessagesBody(CountBody):
    def decode(self) -> Call:
        if "max_tokens" not in self.keywords:
            raise ApiError(400, "max_tokens: Field required.", "max_tokens")
        return super().decode()

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        return _MessagesReply(name, requests[0])


class _MessagesReply(BlockReply):
    def __init__(self, name: str, request: GenerationRequest) -> None:
        super().__init__(request)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": name}

    def _whole(self) -> Json:
        """A call that was cut short is left out, since its input would have to be a whole object."""
        blocks = [block for block in self._blocks if not (block.kind == "call" and self._is_cut_short(block))]
        content = [_content(block, block.text) for block in blocks]
        return {**self._head, "content": content, **self._stop(), "usage": self._usage(len(self._generation.token_ids))}

    def _beginning(self) -> Iterator[Json]:
        message: Json = {
            **self._head,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0),
        }
        yield {"type": "message_start", "message": message}

    def _still_working(self) -> Iterator[Json]:
        """Claude Code gives up on ten minutes of pings alone, so now and then comes a change that changes nothing."""
        yield {"type": "ping"}
        if self.events_sent % _PINGS_IN_A_ROW == 0:
            unchanged = {"stop_reason": None, "stop_sequence": None}
            yield {"type": "message_delta", "delta": unchanged, "usage": {"output_tokens": 0}}

    def _opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _delta(self, block: Block, text: str) -> Json:
        kind, name = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def _closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _ending(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage(len(self._generation.token_ids))}
        yield {"type": "message_stop"}

    def _stop(self) -> Json:
        found = self._request.output.stops.found
        ended = "stop_sequence" if found else "tool_use" if self._transcript.calls else "end_turn"
        reasons = {"stop": ended, "length": "max_tokens", "capacity": "model_context_window_exceeded"}
        return {"stop_reason": reasons[self._generation.finish_reason], "stop_sequence": found}

    def _usage(self, new_tokens: int) -> Json:
        """Here the input's tokens leave out those that were cached."""
        cached = self._request.cached_tokens
        counts = {"input_tokens": self._prompt_tokens - cached, "output_tokens": new_tokens}
        return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}
