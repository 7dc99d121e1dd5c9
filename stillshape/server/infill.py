"""llama.cpp's /infill, which editors use to complete code at the cursor."""

# ruff: noqa: RUF012  (pydantic copies a default, and the base class declares the class variables)
import functools
import time
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.output import StopFilter
from stillshape.pipelines.text.prompts import Infill
from stillshape.server import limits
from stillshape.server.bodies import Call, GeneratingBody, JsonObject, StopStrings
from stillshape.server.replies import Arrivals, Json, Reply, event_pieces


class _File(JsonObject):
    inert = ("time",)

    filename: str = "other"
    text: str


class InfillBody(GeneratingBody):
    library_keywords = (
        *GeneratingBody.library_keywords,
        "n_predict",
        "max_tokens",
        "presence_penalty",
        "frequency_penalty",
    )
    spellings = {"suffix": "input_suffix", "prompt": "input_prefix"}
    inert = ("id_slot", "t_max_prompt_ms", "samplers")  # the filters that are set apply, in transformers' order
    unsupported = {"lora": ([[]], "List the adapter's folder as a model, and name it.")}

    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = Field([], fail_fast=True)
    prompt: str = ""  # the cursor's line, which follows the prefix
    stop: StopStrings = []
    n_cmpl: int = Field(1, ge=1, le=limits.CHOICES)
    n_indent: int = 0
    t_max_predict_ms: float = 0
    response_fields: list[str] = Field([], max_length=limits.STOP_STRINGS)

    def decode(self) -> Call:
        others = [(file.filename, file.text) for file in self.input_extra]
        infill = Infill(self.input_prefix + self.prompt, self.input_suffix, others)
        return Call([infill], self.keywords | {"stop": self.stop}, False, self.n_cmpl)

    def reply(self, model: LoadedModel, name: str, requests: list[GenerationRequest]) -> Reply:
        for request in requests:
            request.output.stops = _BlockEnd(request.options.stop, self.n_indent, self.t_max_predict_ms / 1000)
        return _InfillReply(name, requests, self.response_fields)


class _BlockEnd(StopFilter):
    """Also stops before a line that is indented too little, and at the end of a line once its time is up."""

    def __init__(self, stops: tuple[str, ...], least_indent: int, seconds: float) -> None:
        super().__init__(stops)
        self._least_indent, self._seconds, self._began = least_indent, seconds, 0.0
        self._indent: int | None = None  # of a new line that has only spaces so far

    def push(self, piece: str, special: str = "", *, last: bool) -> str:
        self._began = self._began or time.perf_counter()
        for index, character in enumerate(piece):
            if self._ends_before(character):
                text = super().push(piece[:index], last=True)
                self.found = self.found or ""
                return text
        return super().push(piece, special, last=last)

    def _ends_before(self, character: str) -> bool:
        indent = self._indent
        if character == "\n":
            self._indent = 0
            return 0 < self._seconds < time.perf_counter() - self._began
        self._indent = indent + 1 if indent is not None and character.isspace() else None
        return indent is not None and self._indent is None and indent < self._least_indent


class _InfillReply(Reply):
    def __init__(self, name: str, requests: list[GenerationRequest], fields: list[str]) -> None:
        self._name, self._requests, self._fields = name, requests, fields

    def whole(self) -> Json | list[Json]:
        results = [self._result(index, with_text=True) for index in range(len(self._requests))]
        return results if len(results) > 1 else results[0]

    def sign_of_life(self) -> Iterator[str]:
        return event_pieces(iter([{"index": 0, "content": "", "stop": False}]))

    def events(self, arrivals: Arrivals) -> Iterator[str]:
        return event_pieces(
            {"index": index, "content": token.text, "stop": False} if token else self._result(index, with_text=False)
            for index, token in arrivals
        )

    def _result(self, index: int, *, with_text: bool) -> Json:
        generation, found = self._requests[index].generation, self._requests[index].output.stops.found
        assert generation
        times, written = generation.timings, len(generation.token_ids)
        result: Any = {
            "index": index,
            "content": generation.text if with_text else "",
            "model": self._name,
            "stop": True,
            "stop_type": "word"
            if found
            else "eos"
            if generation.finish_reason == "stop" and found is None
            else "limit",
            "stopping_word": found or "",
            "truncated": False,
            "tokens_evaluated": times.prompt_tokens,
            "tokens_predicted": written,
            "tokens_cached": times.prompt_tokens + written,
            "timings": {"cache_n": times.cached_tokens}
            | _speeds("prompt", times.prompt_tokens - times.cached_tokens, times.prompt_seconds)
            | _speeds("predicted", written, times.generation_seconds),
        }
        chosen = {path: functools.reduce(_inside, path.split("/"), result) for path in self._fields}
        return {path: value for path, value in chosen.items() if value is not None} if chosen else result


def _speeds(phase: str, tokens: int, seconds: float) -> Json:
    rates = {"per_token_ms": 1000 * seconds / max(tokens, 1), "per_second": tokens / seconds if seconds else 0.0}
    return {f"{phase}_{name}": value for name, value in ({"n": tokens, "ms": 1000 * seconds} | rates).items()}


def _inside(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, dict) else None
