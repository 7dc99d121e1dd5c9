"""Requests' tokens as OpenAI's responses and chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

import stillshape
from stillshape.pipelines.loaded_model import LoadedModel
from stillshape.pipelines.results import Generation, Token
from stillshape.server.bodies import ChatBody, CompletionBody
from stillshape.server.logprobs import CompletionLogprobs, chat_logprobs
from stillshape.server.preparing import Choice

Json = dict[str, Any]


class Reply:
    """Use `whole` once the requests have finished, or `chunks` again and again until `complete`."""

    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: LoadedModel, name: str, body: ChatBody | CompletionBody, choices: list[Choice]) -> None:
        self._tokenizer = model.tokenizer
        self._choices = choices
        self._n = body.n
        self._streams_usage = body.stream_options.include_usage
        self._unfinished = list(range(len(choices)))
        self._unopened = set(self._unfinished)
        self._head = {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": f"stillshape-{stillshape.__version__}-{model.manifest.precision}",
        }

    @property
    def complete(self) -> bool:
        return not self._unfinished

    def whole(self) -> Json:
        choices = [
            {"index": index, **self._content(index, list(request.unread)), "finish_reason": self._reason(index)}
            for index, (_, request) in enumerate(self._choices)
        ]
        return {**self._head, "object": self._whole_object, "choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """A chunk for each token that has arrived since the last call."""
        for index in self._unfinished.copy():
            request = self._choices[index].request
            finished = request.finished  # read first: another thread adds the last token, and then sets this
            if index in self._unopened and (request.unread or finished):
                self._unopened.remove(index)
                if opening := self._opening(index):
                    yield self._chunk(index, opening)
            for _ in range(len(request.unread)):
                token = request.unread.popleft()
                if token.text or token.logprob:
                    yield self._chunk(index, self._delta(index, token))
            if finished:
                yield self._chunk(index, self._delta(index, None), self._reason(index))
                self._unfinished.remove(index)
        if self.complete and self._streams_usage:
            yield {**self._head, "object": self._chunk_object, "choices": [], "usage": self._usage()}

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError

    def _opening(self, index: int) -> Json | None:
        raise NotImplementedError

    def _delta(self, index: int, token: Token | None) -> Json:
        raise NotImplementedError

    def _chunk(self, index: int, content: Json, reason: str | None = None) -> Json:
        choice = {"index": index, **content, "finish_reason": reason}
        usage = {"usage": None} if self._streams_usage else {}
        return {**self._head, "object": self._chunk_object, "choices": [choice], **usage}

    def _generation(self, index: int) -> Generation:
        request = self._choices[index].request
        if request.error:
            raise request.error
        assert request.generation
        return request.generation

    def _reason(self, index: int) -> str:
        return "stop" if self._generation(index).finish_reason == "stop" else "length"

    def _usage(self) -> Json:
        generations = [self._generation(index) for index in range(len(self._choices))]
        timings = [generation.timings for generation in generations[:: self._n]]  # a prompt counts once
        prompt, new = sum(each.prompt_tokens for each in timings), sum(len(each.token_ids) for each in generations)
        details = {"cached_tokens": sum(each.cached_tokens for each in timings)}
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {**counts, "prompt_tokens_details": details}


class ChatReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: LoadedModel, name: str, body: ChatBody, choices: list[Choice]) -> None:
        super().__init__(model, name, body, choices)
        self._scored = body.logprobs

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        message = {"role": "assistant", "content": self._generation(index).text, "refusal": None}
        return {"message": message, "logprobs": chat_logprobs(self._tokenizer, tokens) if self._scored else None}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _delta(self, index: int, token: Token | None) -> Json:
        logprobs = chat_logprobs(self._tokenizer, [token]) if token and self._scored else None
        return {"delta": {"content": token.text} if token else {}, "logprobs": logprobs}


class CompletionReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: LoadedModel, name: str, body: CompletionBody, choices: list[Choice]) -> None:
        super().__init__(model, name, body, choices)
        self._echo = body.echo
        scored = [] if body.logprobs is None else choices
        self._scorers = [CompletionLogprobs(model.tokenizer, choice.prompt) for choice in scored]

    def _content(self, index: int, tokens: Sequence[Token], *, from_start: bool = True) -> Json:
        (prompt, request), echo = self._choices[index], self._echo and from_start
        if request.error:
            raise request.error
        text = (prompt.text if echo else "") + "".join(token.text for token in tokens)
        prompt_scores = request.prompt_logprobs if echo else None
        return {
            "text": text,
            "logprobs": self._scorers[index].describe(tokens, prompt_scores) if self._scorers else None,
        }

    def _opening(self, index: int) -> Json | None:
        return self._content(index, []) if self._echo else None

    def _delta(self, index: int, token: Token | None) -> Json:
        return self._content(index, [token], from_start=False) if token else {"text": "", "logprobs": None}
