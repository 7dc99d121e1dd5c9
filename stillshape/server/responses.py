"""OpenAI's Responses API: its body, and its reply. Nothing is stored, so each request holds its whole conversation."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.server import limits
from stillshape.server.bodies import (
    TEXT_ONLY,
    Call,
    GeneratingBody,
    JsonObject,
    function_call,
    function_tool,
    join_turns,
    refusal_as_text,
    refuse_forced,
    without_hosted,
)
from stillshape.server.errors import ApiError
from stillshape.server.replies import Block, BlockReply, Json, Reply

_STATELESS = "Nothing is stored here. Send the whole conversation as input."
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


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
    namespace: str | None = None
    arguments: str

    def for_template(self) -> Json:
        return {
            "role": "assistant",
            "tool_calls": [function_call(self.call_id, _full_name(self.namespace, self.name), self.arguments)],
        }


class _Result(JsonObject):
    inert = ("id", "status", "caller", "name", "namespace")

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
    inert = ("output_schema", "defer_loading")  # every tool is shown to the model
    unsupported = {
        "allowed_callers": ([["direct"]], "Only the model calls tools here."),
    }

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Namespace(JsonObject):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[_Tool] = Field(fail_fast=True)


def _full_name(namespace: str | None, name: str) -> str:
    """What the model calls it. Templates know no namespaces."""
    return f"{namespace}.{name}" if namespace else name


class _TextSettings(JsonObject):
    inert = ("verbosity",)

    format: dict[str, Any] | None = None


class _ReasoningSettings(JsonObject):
    inert = ("summary", "generate_summary")  # the whole reasoning is returned
    unsupported = {
        "context": (["auto"], "The chat template decides which earlier reasoning the model sees."),
        "mode": (["standard"], "The model has no such setting."),
    }

    effort: str | None = None


class ResponsesBody(GeneratingBody):
    library_keywords = (*GeneratingBody.library_keywords, "max_output_tokens", "chat_template_kwargs")
    spellings = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
    inert = (
        *("store", "service_tier", "stream_options", "client_metadata"),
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
    tools: Annotated[
        list[Annotated[_Tool | _Namespace, Field(discriminator="type")]], BeforeValidator(without_hosted)
    ] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    include: list[str] = Field([], fail_fast=True)

    def decode(self) -> Call:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "Log-probabilities come from /v1/chat/completions.", "include", "unsupported_parameter")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        refuse_forced(choice := self.tool_choice)
        if isinstance(choice, dict) and choice.get("type") == "function":
            choice = {
                "type": "function",
                "function": {"name": _full_name(choice.get("namespace"), choice.get("name", ""))},
            }
        keywords = {
            "tools": list(self._functions()),
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self._response_format(),
            "reasoning_effort": self.reasoning.effort,
        }
        return Call([join_turns([*opening, *(item.for_template() for item in self.input)])], self.keywords | keywords)

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        """A response repeats its settings."""
        options, groups = requests[0].options, (each for each in self.tools if isinstance(each, _Namespace))
        names = {
            _full_name(group.name, tool.name): {"namespace": group.name, "name": tool.name}
            for group in groups
            for tool in group.tools
        }
        repeated = self.model_dump(
            include={"instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "metadata"}
        )
        repeated |= {
            "temperature": 0.0 if options.deterministic else options.sampling_temperature,
            "top_p": self.keywords.get("top_p", options.top_p),
            "max_output_tokens": options.max_new_tokens,
            "text": {"format": self.text.format or {"type": "text"}},
            "store": False,
        }
        return _ResponsesReply(name, repeated, requests[0], names)

    @property
    def has_schemas(self) -> bool:
        return bool(self.tools or self.text.format)

    def _functions(self) -> Iterator[Json]:
        """A namespace's own description goes before that of its first function."""
        for given in self.tools:
            namespace, about, tools = (
                (None, None, [given]) if isinstance(given, _Tool) else (given.name, given.description, given.tools)
            )
            for index, tool in enumerate(tools):
                description = "\n".join(filter(None, [None if index else about, tool.description]))
                yield function_tool(_full_name(namespace, tool.name), description, tool.parameters, tool.strict)

    def _response_format(self) -> Json | None:
        given = self.text.format
        if given is None or given.get("type") != "json_schema":
            return given
        return {"type": "json_schema", "json_schema": {name: given[name] for name in given if name != "type"}}


class _ResponsesReply(BlockReply):
    def __init__(self, name: str, echoed: Json, request: GenerationRequest, namespaced: dict[str, Json]) -> None:
        super().__init__(request)
        self._namespaced = namespaced
        self._id = secrets.token_hex(12)
        self._head = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time()), "model": name}
        self._head |= {**echoed, "error": None, "incomplete_details": None}

    def _whole(self) -> Json:
        generation, output = self._generation, [self._item(block) for block in self._blocks]
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.timings.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(generation.token_ids),
            "output_tokens_details": {"reasoning_tokens": self._transcript.reasoning_tokens},
            "total_tokens": self._prompt_tokens + len(generation.token_ids),
        }
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        status = {"status": "completed"} if generation.finish_reason == "stop" else cut
        return {**self._head, **status, "output": output, "usage": usage}

    def _numbered(self, event: Json) -> Json:
        return {**event, "sequence_number": self.events_sent}

    def _beginning(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._unfinished()}
        yield from self._still_working()

    def _still_working(self) -> Iterator[Json]:
        yield {"type": "response.in_progress", "response": self._unfinished()}

    def _unfinished(self) -> Json:
        return {**self._head, "status": "in_progress", "output": [], "usage": None}

    def _opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, empty=True)}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block, "")}

    def _delta(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta") | {"delta": text}

    def _closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done") | {"name": self._named(block)["name"], "arguments": block.text}
        else:
            yield self._text_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block, block.text)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _ending(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _item(self, block: Block, *, empty: bool = False) -> Json:
        status = "in_progress" if empty else "incomplete" if self._is_cut_short(block) else "completed"
        head = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, **self._named(block), "arguments": "" if empty else block.text}
            return {**head, "type": "function_call", **call}
        own = (
            {"type": "message", "role": "assistant"}
            if block.kind == "content"
            else {"type": "reasoning", "summary": []}
        )
        return {**head, **own, "content": [] if empty else [_part(block, block.text)]}

    def _named(self, call: Block) -> Json:
        return self._namespaced.get(call.name, {"name": call.name})

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index:x}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str) -> Json:
        event = {"type": f"response.{_EVENT_STEMS[block.kind]}.{stage}", **self._place(block)}
        return event | {"logprobs": []} if block.kind == "content" else event


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
