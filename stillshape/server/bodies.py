"""The JSON that clients send. A field is used, or is known not to affect the answer, or is refused by name."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from stillshape.patches.pooled import Task
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.server import limits
from stillshape.server.errors import ApiError, log
from stillshape.server.replies import Json, Reply

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
TEXT_ONLY = "This server reads and writes text only."
_HOSTED_TOOL = re.compile(
    "web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|tool_search|programmatic|advisor|clock|mcp"
)
# Some Anthropic clients open the system prompt with this, and change it on every request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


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
    task: ClassVar[Task | None] = "generate"  # of the models that can answer it; None means any
    # These go to the library as they are: its table of options has their ranges.
    library_keywords: ClassVar[tuple[str, ...]] = ()
    spellings: ClassVar[Mapping[str, str]] = {}  # the library's keywords, as this API names them

    model: str | None = None
    _keywords: Json = PrivateAttr()

    @property
    def keywords(self) -> Json:
        return self._keywords

    @property
    def has_schemas(self) -> bool:
        """Tools, or a shape for the answer."""
        return any(self.keywords.get(name) for name in ("tools", "response_format", "choices", "regex"))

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
        keywords = {name: value for name in cls.library_keywords if (value := given.pop(name, None)) is not None}
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])[1:]
            problem = "Unknown parameter" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(400, f"{name}: {problem}.", name) from None
        body._keywords = keywords
        return body


class Question(Body):
    """It is answered with no step of the model."""

    def answer(self, model: Any) -> Json:
        raise NotImplementedError


_StopString = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]
StopStrings = Annotated[list[_StopString], Field(max_length=limits.STOP_STRINGS), BeforeValidator(_stop_strings)]


class Call(NamedTuple):
    """What every generating route decodes its body into."""

    prompts: Sequence[Any]  # for a chat, its one list of messages
    keywords: Json
    is_chat: bool = True
    copies: int = 1


class GeneratingBody(Body):
    """One API's spelling of a call and of its reply. What the API lacks is spelled as other local servers spell it."""

    library_keywords: ClassVar[tuple[str, ...]] = (
        *("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "cache_salt"),
        *("repeat_penalty", "cache_prompt"),
    )

    stream: bool = False
    keep_alive: Any = None  # Ollama's hint of how long to keep the model
    user: str | None = None
    safety_identifier: str | None = None
    metadata: Json = Field({})

    @property
    def client(self) -> tuple[str, ...]:
        """All that it says of who is calling."""
        given = self.user, self.safety_identifier, self.metadata.get("user_id")
        return tuple(sorted({str(each) for each in given if each is not None}))

    def decode(self) -> Call:
        raise NotImplementedError

    def decode_for(self, model: LoadedModel) -> Call:
        """For an API in which a body's meaning depends on the model."""
        return self.decode()

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        """It does not keep the body, which as objects may be many times its size."""
        raise NotImplementedError


def without_hosted(tools: object) -> object:
    """A provider runs such tools itself. We cannot, so the model is not shown them."""
    if not isinstance(tools, list):
        return tools
    for kind in {*map(hosted_kind, tools)} - {None}:
        _log_left_out(kind)
    return [tool for tool in tools if not hosted_kind(tool)]


def hosted_kind(tool: object) -> str | None:
    found = _HOSTED_TOOL.match(str(tool.get("type"))) if isinstance(tool, dict) else None
    return found[0] if found else None


def refuse_forced(tool: object) -> None:
    if kind := hosted_kind(tool):
        raise ApiError(
            400, f"tool_choice forces {kind}, which this server cannot run.", "tool_choice", "unsupported_parameter"
        )


@functools.cache
def _log_left_out(kind: str) -> None:
    log.info("the hosted tool %s is left out, since this server cannot run it", kind)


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
