"""The JSON that clients send. A field is used, or is known not to affect the answer, or is refused by name."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from stillshape.server import limits
from stillshape.server.errors import ApiError

_NO_FUNCTIONS = "Use tools, tool_choice and tool_calls, which replaced it."
_TOOLS_NEED_CHAT = "Tools go with messages, to /v1/chat/completions."
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
TEXT_ONLY = "This server reads and writes text only."


def _count_openings(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")


def _stop_strings(value: object) -> object:
    """Clients send an empty string for a field that was left blank."""
    strings = [value] if isinstance(value, str) else value
    return [text for text in strings if text != ""] if isinstance(strings, list) else strings


def _whole_as_integer(value: object) -> object:
    """JSON has one kind of number, so 64.0 is an integer too."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def refusal_as_text(part: object) -> object:
    """What an assistant said in declining is its text, since our models have no other place for it."""
    if isinstance(part, dict) and part.get("type") == "refusal" and "refusal" in part:
        return {"type": "text", "text": part["refusal"]}
    return part


class JsonObject(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    inert: ClassVar[tuple[str, ...]] = ()  # bookkeeping and hints, which cannot change an answer
    unsupported: ClassVar[Mapping[str, tuple[list[Any], str]]] = {}  # name -> values that ask for nothing, and why
    keeps_null: ClassVar[tuple[str, ...]] = ()  # any other null counts as absent

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, (neutral, reason) in cls.unsupported.items():
            if given.get(name) is not None and given[name] not in neutral:
                raise ApiError(400, f"{name} cannot be used. {reason}", name, "unsupported_parameter")
        dropped = {*cls.inert, *cls.unsupported}
        kept = {name: value for name, value in given.items() if value is not None or name in cls.keeps_null}
        return {name: _whole_as_integer(value) for name, value in kept.items() if name not in dropped}


class Body(JsonObject):
    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        may_be_past = _count_openings(data) > limits.COLLECTIONS  # those in strings count too
        if may_be_past and _count_openings(_JSON_STRING.sub(b"", data)) > limits.COLLECTIONS:
            raise ApiError(400, f"The body's JSON has more than the limit of {limits.COLLECTIONS} lists and objects.")
        try:
            given = pydantic_core.from_json(
                data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings=False
            )
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])[1:]
            problem = "Unknown parameter" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(400, f"{name}: {problem}.", name) from None


class TextPart(JsonObject):
    inert = ("cache_control", "prompt_cache_breakpoint")
    unsupported = dict.fromkeys(("image_url", "input_audio", "file"), ([], TEXT_ONLY))

    type: Literal["text"]
    text: str


_Part = Annotated[TextPart, BeforeValidator(refusal_as_text)]


class _Function(JsonObject):
    inert = ("parsed_arguments",)

    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(JsonObject):
    inert = ("index",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class ChatMessage(JsonObject):
    inert = ("annotations", "parsed")  # clients send back the message that they were given
    unsupported = {
        "function_call": ([[]], _NO_FUNCTIONS),
        "audio": ([], TEXT_ONLY),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(as_parts)]
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None  # not OpenAI's, but other servers send it, and clients send it back
    reasoning: str | None = None  # its other name
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_silence(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("role") == "assistant" and given.get("content") is None:
            return {**given, "content": []}
        return given

    def for_template(self) -> dict[str, Any]:
        if self.tool_calls and self.role != "assistant":
            raise ApiError(400, "Only an assistant's message can have tool_calls.", "messages")
        role = "system" if self.role == "developer" else self.role
        content = "\n".join([*(part.text for part in self.content), *filter(None, [self.refusal])])
        return {
            "role": role,
            "content": content,
            "name": self.name or None,
            "reasoning_content": self.reasoning if self.reasoning_content is None else self.reasoning_content,
            "tool_calls": [call.model_dump() for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
        }


Messages = Annotated[list[ChatMessage], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]
_StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
StopStrings = Annotated[list[_StopString], Field(max_length=limits.STOP_STRINGS), BeforeValidator(_stop_strings)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(JsonObject):
    inert = ("include_obfuscation",)

    include_usage: bool = False


class SamplingBody(Body):
    """What every generating route takes. Those that an API lacks are spelled as other local servers spell them."""

    stream: bool = False
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(1, ge=1e-6, le=1e6)
    cache_salt: str | None = None

    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include={*SamplingBody.model_fields})


class GenerationBody(SamplingBody):
    inert: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    unsupported = {
        "functions": ([[]], _NO_FUNCTIONS),
        "function_call": (["none", "auto"], _NO_FUNCTIONS),
        "modalities": ([["text"]], TEXT_ONLY),
        "audio": ([], TEXT_ONLY),
        "verbosity": (["medium"], "The model has no such setting."),
        "web_search_options": ([], "This server does not search."),
        "moderation": ([], "This server does not moderate."),
    }

    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stop: StopStrings = []
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    reasoning_effort: Effort | None = None
    ignore_eos: bool = False
    # The library checks these.
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    choices: Any = None
    regex: str | None = None


class CompletionBody(GenerationBody):
    inert = (*GenerationBody.inert, "parallel_tool_calls")
    unsupported = {
        **GenerationBody.unsupported,
        "tools": ([[]], _TOOLS_NEED_CHAT),
        "tool_choice": (["none", "auto"], _TOOLS_NEED_CHAT),
    }
    keeps_null = ("prompt",)

    prompt: Any  # text, token ids, or a list of either
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    best_of: int | None = None


class ChatBody(GenerationBody):
    unsupported = {**GenerationBody.unsupported, "suffix": ([""], "It goes with a prompt, to /v1/completions.")}

    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: Any = None  # the library checks these two
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False


class TokenizeBody(Body):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    tools: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)
