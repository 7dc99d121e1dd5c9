"""Ollama's API: its bodies, its replies and its lists of models."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
import hashlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

import stillshape
from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.request import MOST_TOOLS
from stillshape.pipelines.chat.transcript import Transcript
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.results import Token
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.prompts import Infill
from stillshape.server import limits
from stillshape.server.bodies import TEXT_ONLY, Call, GeneratingBody, JsonObject, Question, StopStrings, function_call
from stillshape.server.errors import ApiError
from stillshape.server.logprobs import ScoredTokens, chat_logprobs
from stillshape.server.models import Loaded, ServedModel
from stillshape.server.replies import Arrivals, Json, Reply, json_pieces

# Clients compare this with the release of Ollama that they need, so it is that of the API that we follow.
VERSION = {"version": "0.12.11", "stillshape": stillshape.__version__}
_RESTART = "The models are those on the server's command line: start it again as `stillshape serve MODEL NAME=MODEL`."
MANAGEMENT = {
    **dict.fromkeys(("pull", "copy"), f"{_RESTART} A Hugging Face id is downloaded on first use."),
    **dict.fromkeys(("create", "push", "blobs"), f"`stillshape export MODEL OUT` makes a model. {_RESTART}"),
    "delete": f"`stillshape cache clear MODEL` deletes a conversion. {_RESTART}",
}
_NANOSECONDS = 1e9
_FAMILY = "stillshape"  # a converted folder holds a list of steps, and no family's name


class _Options(JsonObject):
    inert = (  # of how Ollama loads a model, or cuts a prompt. We never cut one
        *("num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "low_vram", "numa", "f16_kv"),
        *("use_mmap", "use_mlock", "vocab_only", "logits_all", "embedding_only", "mirostat_tau", "mirostat_eta"),
    )
    unsupported = {
        "mirostat": ([0], "Use top_k, top_p or min_p."),
        **dict.fromkeys(("typical_p", "tfs_z"), ([1], "Use top_k, top_p or min_p.")),
        "penalize_newline": ([True], "The penalty covers every token."),
    }

    # Any, because the library's table of options has their ranges.
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    repeat_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repeat_last_n: int = -1
    num_predict: int = -1
    stop: StopStrings = []

    def as_keywords(self) -> Json:
        keywords = self.model_dump(exclude={"repeat_last_n", "num_predict"}, exclude_none=True)
        if self.repeat_last_n == 0:
            keywords["repeat_penalty"] = 1
        elif self.repeat_last_n > 0 and self.repeat_penalty not in (None, 1):
            reason = "The penalty covers the whole text, so repeat_last_n can only be -1 or 0."
            raise ApiError(400, reason, "options.repeat_last_n", "unsupported_parameter")
        return keywords | ({"max_tokens": self.num_predict} if self.num_predict > 0 else {})


class _OllamaBody(GeneratingBody):
    library_keywords: ClassVar[tuple[str, ...]] = ("cache_salt",)
    spellings = {"response_format": "format", "reasoning_effort": "think", "max_tokens": "options.num_predict"}
    inert = ("truncate", "shift")  # a prompt that is too long is refused

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    options: _Options = _Options()
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)

    @property
    def has_schemas(self) -> bool:
        return bool(self.format) or super().has_schemas

    def _call(self, prompts: Sequence[Any], *, is_chat: bool, **more: Any) -> Call:
        keywords = (
            self.keywords | self.options.as_keywords() | {"logprobs": self.top_logprobs if self.logprobs else None}
        )
        if self.format:
            schema = {"type": "object"} if self.format == "json" else self.format
            keywords["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if is_chat and self.think is True:
            keywords["chat_template_kwargs"] = {"enable_thinking": True}
        elif is_chat and self.think is not None:
            keywords["reasoning_effort"] = self.think or "none"
        return Call(prompts, keywords | more, is_chat)


class _Function(JsonObject):
    inert = ("index",)

    name: str
    arguments: dict[str, Any] = {}


class _ToolCall(JsonObject):
    inert = ("type",)

    id: str | None = None
    function: _Function


class _Message(JsonObject):
    unsupported = {"images": ([[]], TEXT_ONLY)}

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str | None = None
    tool_calls: list[_ToolCall] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_name: str | None = Field(None, validation_alias=AliasChoices("tool_name", "name"))
    tool_call_id: str | None = None


class ChatBody(_OllamaBody):
    library_keywords = (*_OllamaBody.library_keywords, "tools")

    messages: list[_Message] = Field([], max_length=limits.MESSAGES, fail_fast=True)

    def decode(self) -> Call:
        """A result may name only its tool. It then answers that tool's first call that has no answer yet."""
        messages, numbers, unanswered = [], itertools.count(), []
        for given in self.messages:
            message: Json = {"role": given.role, "content": given.content, "reasoning_content": given.thinking or None}
            if given.tool_calls:
                unanswered = [(call.id or f"call{next(numbers):05}", call.function) for call in given.tool_calls]
                message["tool_calls"] = [function_call(id_, each.name, each.arguments) for id_, each in unanswered]
            elif given.role == "tool":
                by_id = [call for call in unanswered if call[0] == given.tool_call_id]
                fitting = by_id or [call for call in unanswered if given.tool_name in (None, "", call[1].name)]
                unanswered = [call for call in unanswered if call not in fitting[:1]]
                message |= {"tool_call_id": fitting[0][0] if fitting else None, "name": given.tool_name or None}
            messages.append(message)
        continues = bool(messages) and messages[-1]["role"] == "assistant"
        return self._call([messages] if messages else [], is_chat=True, continue_final_message=continues)

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        return _ChatReply(model, name, requests)


class GenerateBody(_OllamaBody):
    unsupported = {
        "images": ([[]], TEXT_ONLY),
        "template": ([""], "The model's own template is used. For another, write the whole prompt and set raw."),
        "context": ([[]], "Send the conversation to /api/chat."),
    }

    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False

    def decode_for(self, model: LoadedModel) -> Call:
        """The prompt is a user's message, if the model has a template."""
        if self.prompt and model.tokenizer.has_chat_template and not (self.raw or self.suffix):
            system = [{"role": "system", "content": self.system}] if self.system else []
            return self._call([[*system, {"role": "user", "content": self.prompt}]], is_chat=True)
        if self.system and self.prompt:
            raise ApiError(400, "system needs a chat template, and cannot go with raw or suffix.", "system")
        prompts = [Infill(self.prompt, self.suffix)] if self.suffix else [self.prompt] if self.prompt else []
        return self._call(prompts, is_chat=False)

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        return _GenerateReply(model, name, requests)


class _OllamaReply(Reply):
    """With no request, the client only wanted the model opened."""

    stream_type = b"application/x-ndjson"

    def __init__(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> None:
        self._tokenizer, self._name, self._began = model.tokenizer, name, time.perf_counter()
        self._request = request = requests[0] if requests else None
        self._scored = (
            ScoredTokens(model.tokenizer, request, False) if request and request.new_scores is not None else None
        )
        self.has_logprobs = self._scored is not None

    def whole(self) -> Json:
        return self._line(list(self._request.unread) if self._request else [], is_last=True)

    def sign_of_life(self) -> Iterator[str]:
        return _lines([self._line([], is_last=self._request is None)])

    def events(self, arrivals: Arrivals) -> Iterator[str]:
        return _lines(self._line([token] if token else [], is_last=token is None) for _, token in arrivals)

    def _line(self, tokens: list[Token], *, is_last: bool) -> Json:
        line = {"model": self._name, "created_at": _time(time.time()), **self._said(tokens, is_last), "done": is_last}
        if self._scored and tokens:
            scored = self._scored.take(tokens, last=tokens[-1].generation is not None)
            line["logprobs"] = chat_logprobs(self._tokenizer, scored)["content"]
        return line | self._summary() if is_last else line

    def _said(self, tokens: list[Token], is_last: bool) -> Json:
        raise NotImplementedError

    def _summary(self) -> Json:
        if not (self._request and (generation := self._request.generation)):
            return {"done_reason": "load"}
        timings = generation.timings
        return {
            "done_reason": "stop" if generation.finish_reason == "stop" else "length",
            "total_duration": int((time.perf_counter() - self._began) * _NANOSECONDS),
            "load_duration": 0,
            "prompt_eval_count": timings.prompt_tokens,
            "prompt_eval_duration": int(timings.prompt_seconds * _NANOSECONDS),
            "eval_count": len(generation.token_ids),
            "eval_duration": int(timings.generation_seconds * _NANOSECONDS),
        }


class _ChatReply(_OllamaReply):
    def _said(self, tokens: list[Token], is_last: bool) -> Json:
        """Calls come last, since each must be whole."""
        message: Json = {"role": "assistant", "content": _text_of(tokens, "content")} | _thinking(tokens)
        whole = self._request.output.message() if self._request and is_last else None
        if calls := (whole or {}).get("tool_calls"):
            message["tool_calls"] = [
                {"id": call["id"], "function": {"index": index, **call["function"]}} for index, call in enumerate(calls)
            ]
        return {"message": message}


class _GenerateReply(_OllamaReply):
    def _said(self, tokens: list[Token], is_last: bool) -> Json:
        if self._request and isinstance(self._request.output, Transcript):
            return {"response": _text_of(tokens, "content")} | _thinking(tokens)
        return {"response": "".join(token.text for token in tokens)}


class ShowBody(Question):
    task = None
    inert = ("verbose",)

    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))

    def answer(self, model: Loaded) -> Json:
        about = {"general.architecture": _FAMILY, f"{_FAMILY}.context_length": model.capacity.sequence_length}
        shown = {"template": "", "details": _details(model), "model_info": about}
        if not isinstance(model, LoadedModel):
            about[f"{_FAMILY}.embedding_length"] = model.pooling.dimensions or model.pooling.width
            return shown | {"capabilities": ["embedding"] * (model.manifest.task == "embed")}
        tokenizer = model.tokenizer
        capabilities = ["completion", *["insert"] * model.can_infill]
        try:
            template, formats = tokenizer.require_chat_template(), tokenizer.renderer.formats
            capabilities += ["tools"] * bool(formats.tools.calls) + ["thinking"] * bool(formats.reasoning)
        except StillshapeError:  # it takes plain prompts only
            template = ""
        return shown | {"template": template, "capabilities": capabilities}


def list_models(models: Iterable[ServedModel], started: float) -> Json:
    """Sizes and details are known once a model is open."""
    return {"models": [_entry(model, name, started) for model in models for name in model.names]}


def _entry(served: ServedModel, name: str, started: float) -> Json:
    model, digest = served.loaded, hashlib.sha256(name.encode()).hexdigest()
    entry = {"name": name, "model": name, "modified_at": _time(started), "digest": digest, "details": _details(model)}
    if not model:
        return entry | {"size": 0}
    return entry | {"size": model.weights_bytes, "size_vram": 0, "context_length": model.capacity.sequence_length}


def _details(model: Loaded | None) -> Json:
    named = {"format": _FAMILY, "family": _FAMILY, "families": [_FAMILY]}
    return named | {"parameter_size": "", "quantization_level": model.manifest.precision if model else ""}


def _text_of(tokens: list[Token], kind: str) -> str:
    return "".join(part.text for token in tokens for part in token.parts if part.kind == kind)


def _thinking(tokens: list[Token]) -> Json:
    return {"thinking": text} if (text := _text_of(tokens, "reasoning")) else {}


def _lines(contents: Iterable[Json]) -> Iterator[str]:
    for content in contents:
        yield from json_pieces(content)
        yield "\n"


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
