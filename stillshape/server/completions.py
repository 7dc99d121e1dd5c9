"""OpenAI's chat completions and completions: their bodies, and their replies."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

import stillshape
from stillshape.errors import blaming
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.results import Generation, Token
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.prompts import DOCUMENT_START, Infill, is_chat, split_prompts
from stillshape.server import limits
from stillshape.server.bodies import (
    TEXT_ONLY,
    Call,
    GeneratingBody,
    JsonObject,
    StopStrings,
    as_parts,
    function_call,
    refusal_as_text,
    refuse_forced,
    without_billing_line,
    without_hosted,
)
from stillshape.server.errors import ApiError
from stillshape.server.logprobs import Scored, ScoredTokens, chat_logprobs, completion_logprobs, place_prompt
from stillshape.server.replies import Arrivals, Json, Reply, event_pieces, transcript_of

_NO_FUNCTIONS = "Use tools, tool_choice and tool_calls, which replaced it."
_TOOLS_NEED_CHAT = "Tools go with messages, to /v1/chat/completions."
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
TEMPLATE_KEYWORDS = ("tools", "chat_template_kwargs", "continue_final_message", "reasoning_effort")


class _TextPart(JsonObject):
    inert = ("cache_control", "prompt_cache_breakpoint")
    unsupported = dict.fromkeys(("image_url", "input_audio", "file"), ([], TEXT_ONLY))

    type: Literal["text"]
    text: str


_Part = Annotated[_TextPart, BeforeValidator(refusal_as_text)]


class _Function(JsonObject):
    inert = ("parsed_arguments",)

    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(JsonObject):
    inert = ("index",)

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(JsonObject):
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


Messages = Annotated[list[_Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]


def chat_messages(given: list[_Message]) -> list[Json]:
    messages = [message.for_template() for message in given]
    if messages[0]["role"] == "system":  # proxies carry that line over from Anthropic's clients
        messages[0]["content"] = without_billing_line(messages[0]["content"])
    return messages


class _StreamOptions(JsonObject):
    inert = ("include_obfuscation",)

    include_usage: bool = False


class _ChoicesBody(GeneratingBody):
    library_keywords = (
        *GeneratingBody.library_keywords,
        *(
            "max_tokens",
            "max_completion_tokens",
            "n_predict",
            "ignore_eos",
            "presence_penalty",
            "frequency_penalty",
            "logit_bias",
        ),
        *("response_format", "choices", "regex"),
    )
    inert: ClassVar[tuple[str, ...]] = (
        "store",
        "verbosity",
        "service_tier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
    unsupported = {
        "functions": ([[]], _NO_FUNCTIONS),
        "function_call": (["none", "auto"], _NO_FUNCTIONS),
        "modalities": ([["text"]], TEXT_ONLY),
        "audio": ([], TEXT_ONLY),
        "web_search_options": ([], "This server does not search."),
        "moderation": ([], "This server does not moderate."),
    }

    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    stop: StopStrings = []


class CompletionBody(_ChoicesBody):
    inert = (*_ChoicesBody.inert, "parallel_tool_calls", "reasoning_effort")
    unsupported = {
        **_ChoicesBody.unsupported,
        "tools": ([[]], _TOOLS_NEED_CHAT),
        "tool_choice": (["none", "auto"], _TOOLS_NEED_CHAT),
    }
    keeps_null = ("prompt",)

    prompt: Any  # text, token ids, or a list of either
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    best_of: int | None = None

    def decode(self) -> Call:
        if (self.best_of or 0) > self.n:
            reason = "best_of cannot be more than n. Rank n choices by their logprobs."
            raise ApiError(400, reason, "best_of", "unsupported_parameter")
        with blaming("prompt"):
            prompts = split_prompts("" if self.prompt is None else self.prompt)
        if (count := self.n * len(prompts)) > limits.SEQUENCES:
            raise ApiError(400, f"The prompts times n make {count}, past the limit of {limits.SEQUENCES}.", "prompt")
        if any(map(is_chat, prompts)):
            raise ApiError(400, "prompt is text or token ids. Messages go to /v1/chat/completions.", "prompt")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in prompts)):
            raise ApiError(400, "suffix needs a prompt that is text, and cannot be used with echo.", "suffix")
        if self.suffix:
            prompts = [Infill(prompt, self.suffix) for prompt in prompts]
        keywords = {
            "stop": self.stop,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }
        if self.keywords.keys().isdisjoint(["max_tokens", "max_completion_tokens", "n_predict"]):
            keywords["max_tokens"] = _COMPLETION_TOKENS
        return Call(
            [DOCUMENT_START if each in ("", []) else each for each in prompts], self.keywords | keywords, False, self.n
        )

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        return _CompletionReply(model, name, self, requests)


class ChatBody(_ChoicesBody):
    library_keywords = (*_ChoicesBody.library_keywords, *TEMPLATE_KEYWORDS, "tool_choice", "parallel_tool_calls")
    unsupported = {**_ChoicesBody.unsupported, "suffix": ([""], "It goes with a prompt, to /v1/completions.")}

    messages: Messages
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)

    def decode(self) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        keywords = {"stop": self.stop, "logprobs": self.top_logprobs if self.logprobs else None}
        refuse_forced(self.keywords.get("tool_choice"))
        tools = {"tools": without_hosted(self.keywords.get("tools"))}
        return Call([chat_messages(self.messages)], self.keywords | keywords | tools, copies=self.n)

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        return _ChatReply(model, name, self, requests)


class _ChoicesReply(Reply):
    last_bytes = b"data: [DONE]\n\n"
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(
        self, model: LoadedModel, name: str, body: ChatBody | CompletionBody, requests: list[GenerationRequest]
    ) -> None:
        self._tokenizer = model.tokenizer
        self._requests = requests
        self._n = body.n
        self._echo = isinstance(body, CompletionBody) and body.echo
        self._streams_usage = body.stream_options.include_usage
        self._unfinished, self._unopened = set(range(len(requests))), set(range(len(requests)))
        self.has_logprobs = requests[0].new_scores is not None
        # Programs that score a text by echoing it count entries, so there each token has one.
        self._scored = [ScoredTokens(model.tokenizer, each, self._echo) for each in requests if self.has_logprobs]
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": f"stillshape-{stillshape.__version__}-{model.manifest.precision}",
        }

    def whole(self) -> Json:
        """Each choice is worked out when it is written."""
        choices = (
            {"index": index, **self._content(index, list(request.unread)), "finish_reason": self._reason(index)}
            for index, request in enumerate(self._requests)
        )
        return {**self._head, "object": self._whole_object, "choices": choices, "usage": self._usage()}

    def sign_of_life(self) -> Iterator[str]:
        """A chunk with nothing new, since many clients do not count a comment."""
        early = [] if self._echo else sorted(self._unopened)  # an echo waits for its prompt's scores
        self._unopened -= {*early}
        openings = [self._chunk(index, opening) for index in early if (opening := self._opening(index))]
        index = min(self._unfinished)
        return event_pieces(iter(openings or [self._chunk(index, self._nothing())]))

    def events(self, arrivals: Arrivals) -> Iterator[str]:
        return event_pieces(chunk for index, token in arrivals for chunk in self._chunks(index, token))

    def _chunks(self, index: int, token: Token | None) -> Iterator[Json]:
        if index in self._unopened:
            self._unopened.remove(index)
            if opening := self._opening(index):
                yield self._chunk(index, opening)
        if token:
            scored = self._take_scored(index, [token], last=token.generation is not None)
            if delta := self._delta(index, token, scored):
                yield self._chunk(index, delta)
            return
        yield self._chunk(index, self._nothing(), self._reason(index))
        self._unfinished.remove(index)
        if self._streams_usage and not self._unfinished:
            yield {**self._head, "object": self._chunk_object, "choices": [], "usage": self._usage()}

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError

    def _opening(self, index: int) -> Json | None:
        raise NotImplementedError

    def _delta(self, index: int, token: Token, scored: list[Scored] | None) -> Json | None:
        """None if the token has nothing to show."""
        raise NotImplementedError

    def _nothing(self) -> Json:
        raise NotImplementedError

    def _take_scored(self, index: int, tokens: Sequence[Token], *, last: bool) -> list[Scored] | None:
        return self._scored[index].take(tokens, last=last) if self.has_logprobs else None

    def _chunk(self, index: int, content: Json, reason: str | None = None) -> Json:
        choice = {"index": index, **content, "finish_reason": reason}
        usage = {"usage": None} if self._streams_usage else {}
        return {**self._head, "object": self._chunk_object, "choices": iter([choice]), **usage}

    def _generation(self, index: int) -> Generation:
        generation = self._requests[index].generation
        assert generation
        return generation

    def _reason(self, index: int) -> str:
        return "stop" if self._generation(index).finish_reason == "stop" else "length"

    def _usage(self) -> Json:
        generations = [self._generation(index) for index in range(len(self._requests))]
        timings = [generation.timings for generation in generations[:: self._n]]  # a prompt counts once
        prompt, new = sum(each.prompt_tokens for each in timings), sum(len(each.token_ids) for each in generations)
        details = {"cached_tokens": sum(each.cached_tokens for each in timings)}
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {**counts, "prompt_tokens_details": details}


class _ChatReply(_ChoicesReply):
    _id_prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        transcript = transcript_of(self._requests[index])
        calls = [function_call(call.id, call.name, "".join(call.pieces)) for call in transcript.calls]
        message: Json = {
            "role": "assistant",
            "content": transcript.text_of("content") or (None if calls else ""),
            "refusal": None,
        }
        found = {"reasoning_content": transcript.text_of("reasoning"), "tool_calls": calls}
        message |= {name: value for name, value in found.items() if value}
        return {"message": message, "logprobs": self._logprobs(self._take_scored(index, tokens, last=True))}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _nothing(self) -> Json:
        return {"delta": {}, "logprobs": None}

    def _delta(self, index: int, token: Token, scored: list[Scored] | None) -> Json | None:
        transcript = transcript_of(self._requests[index])
        delta: Json = {}
        calls: dict[int, Json] = {}
        for part in token.parts:
            if part.call_id is None:
                name = "content" if part.kind == "content" else "reasoning_content"
                delta[name] = delta.get(name, "") + part.text
            elif part.kind == "call":
                calls[transcript.place_of(part.call_id)] = function_call(part.call_id, part.text, "")
            else:
                call = calls.setdefault(transcript.place_of(part.call_id), {"function": {"arguments": ""}})
                call["function"]["arguments"] += part.text
        if calls:
            delta["tool_calls"] = [{"index": place, **call} for place, call in calls.items()]
        return {"delta": delta, "logprobs": self._logprobs(scored)} if delta or scored else None

    def _reason(self, index: int) -> str:
        reason = super()._reason(index)
        return "tool_calls" if reason == "stop" and transcript_of(self._requests[index]).calls else reason

    def _usage(self) -> Json:
        details = {"reasoning_tokens": sum(transcript_of(request).reasoning_tokens for request in self._requests)}
        return super()._usage() | {"completion_tokens_details": details}

    def _logprobs(self, scored: list[Scored] | None) -> Json | None:
        return None if scored is None else chat_logprobs(self._tokenizer, scored)


class _CompletionReply(_ChoicesReply):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        text, scored = self._generation(index).text, self._take_scored(index, tokens, last=True)
        if not self._echo:
            return self._text(text, scored)
        scored = None if scored is None else self._scored_prompt(index) + scored
        return self._text(self._requests[index].prompt.text + text, scored)

    def _opening(self, index: int) -> Json | None:
        if not self._echo:
            return None
        return self._text(self._requests[index].prompt.text, self._scored_prompt(index) if self.has_logprobs else None)

    def _delta(self, index: int, token: Token, scored: list[Scored] | None) -> Json | None:
        return self._text(token.text, scored) if token.text or scored else None

    def _text(self, text: str, scored: list[Scored] | None) -> Json:
        return {"text": text, "logprobs": None if scored is None else completion_logprobs(self._tokenizer, scored)}

    def _nothing(self) -> Json:
        return self._text("", None)

    def _scored_prompt(self, index: int) -> list[Scored]:
        request = self._requests[index]
        return list(
            zip(place_prompt(self._tokenizer, request.prompt), [None, *(request.prompt_scores or ())], strict=True)
        )
