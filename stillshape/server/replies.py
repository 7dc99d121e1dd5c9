"""Requests' tokens as OpenAI's responses and chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence

import stillshape
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.results import Generation, Token
from stillshape.pipelines.text.reply.transcript import Transcript
from stillshape.pipelines.text.tokenizer import Tokenizer
from stillshape.server.aligning import Aligner, place_prompt
from stillshape.server.bodies import ChatBody, CompletionBody
from stillshape.server.inner import Json, function_call
from stillshape.server.logprobs import Scored, chat_logprobs, completion_logprobs
from stillshape.server.preparing import Choice
from stillshape.server.sending import event_pieces


class _ScoredTokens:
    """One choice's new tokens with their scores, as their text is returned."""

    def __init__(self, tokenizer: Tokenizer, choice: Choice, keeps_empty: bool) -> None:
        assert choice.request.new_scores is not None
        self._scores, self._taken = choice.request.new_scores, 0
        self._aligner = Aligner(tokenizer, choice.prompt.continued_ids, len(choice.prompt.text))
        self._keeps_empty = keeps_empty

    def take(self, tokens: Sequence[Token], *, last: bool) -> list[Scored]:
        placed = [each for token in tokens for each in self._aligner.push(token.token_id, token.text)]
        placed += self._aligner.finish() if last else []
        first, self._taken = self._taken, self._taken + len(placed)
        numbered = enumerate(placed, first)
        return [(token, self._scores[index]) for index, token in numbered if token.data or self._keeps_empty]


class Reply:
    """Use `whole` once the requests have finished, or `events` again and again until `complete`."""

    last_bytes = b"data: [DONE]\n\n"
    _id_prefix: str
    _whole_object: str
    _chunk_object: str

    def __init__(self, model: LoadedModel, name: str, body: ChatBody | CompletionBody, choices: list[Choice]) -> None:
        self._tokenizer = model.tokenizer
        self._choices = choices
        self._n = body.n
        self._echo = isinstance(body, CompletionBody) and body.echo
        self._streams_usage = body.stream_options.include_usage
        self._unfinished = list(range(len(choices)))
        self._unopened = set(self._unfinished)
        self.has_logprobs = choices[0].request.new_scores is not None
        # Programs that score a text by echoing it count entries, so there each token has one.
        self._scored = [_ScoredTokens(model.tokenizer, each, self._echo) for each in choices if self.has_logprobs]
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
        """Each choice is worked out when it is written."""
        choices = (
            {"index": index, **self._content(index, list(request.unread)), "finish_reason": self._reason(index)}
            for index, (_, request) in enumerate(self._choices)
        )
        return {**self._head, "object": self._whole_object, "choices": choices, "usage": self._usage()}

    def events(self) -> Iterator[str]:
        return event_pieces(self._chunks())

    def _chunks(self) -> Iterator[Json]:
        """A chunk for each token that has arrived since the last call, and has text to show."""
        for index in self._unfinished.copy():
            request = self._choices[index].request
            finished = request.finished  # read first: another thread adds the last token, and then sets this
            if request.error:
                raise request.error
            if index in self._unopened and (request.unread or finished):
                self._unopened.remove(index)
                if opening := self._opening(index):
                    yield self._chunk(index, opening)
            for _ in range(len(request.unread)):
                token = request.unread.popleft()
                scored = self._take_scored(index, [token], last=token.generation is not None)
                if delta := self._token_delta(index, token, scored):
                    yield self._chunk(index, delta)
            if finished:
                yield self._chunk(index, self._ending(), self._reason(index))
                self._unfinished.remove(index)
        if self.complete and self._streams_usage:
            yield {**self._head, "object": self._chunk_object, "choices": [], "usage": self._usage()}

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        raise NotImplementedError

    def _opening(self, index: int) -> Json | None:
        raise NotImplementedError

    def _delta(self, text: str, scored: list[Scored] | None) -> Json:
        raise NotImplementedError

    def _ending(self) -> Json:
        raise NotImplementedError

    def _token_delta(self, index: int, token: Token, scored: list[Scored] | None) -> Json | None:
        return self._delta(token.text, scored) if token.text or scored else None

    def _take_scored(self, index: int, tokens: Sequence[Token], *, last: bool) -> list[Scored] | None:
        return self._scored[index].take(tokens, last=last) if self.has_logprobs else None

    def _chunk(self, index: int, content: Json, reason: str | None = None) -> Json:
        choice = {"index": index, **content, "finish_reason": reason}
        usage = {"usage": None} if self._streams_usage else {}
        return {**self._head, "object": self._chunk_object, "choices": iter([choice]), **usage}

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

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        message: Json = {"role": "assistant", "content": self._generation(index).text, "refusal": None}
        if transcript := self._split(index):
            calls = [function_call(call.id, call.name, "".join(call.pieces)) for call in transcript.calls]
            message["content"] = transcript.text_of("content") or (None if calls else "")
            found = {"reasoning_content": transcript.text_of("reasoning"), "tool_calls": calls}
            message |= {name: value for name, value in found.items() if value}
        return {"message": message, "logprobs": self._logprobs(self._take_scored(index, tokens, last=True))}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _delta(self, text: str, scored: list[Scored] | None) -> Json:
        return {"delta": {"content": text}, "logprobs": self._logprobs(scored)}

    def _ending(self) -> Json:
        return {"delta": {}, "logprobs": None}

    def _token_delta(self, index: int, token: Token, scored: list[Scored] | None) -> Json | None:
        if not (transcript := self._split(index)):
            return super()._token_delta(index, token, scored)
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
        reason, transcript = super()._reason(index), self._split(index)
        return "tool_calls" if reason == "stop" and transcript and transcript.calls else reason

    def _usage(self) -> Json:
        split = [transcript for index in range(len(self._choices)) if (transcript := self._split(index))]
        details = {"reasoning_tokens": sum(transcript.reasoning_tokens for transcript in split)}
        return super()._usage() | ({"completion_tokens_details": details} if split else {})

    def _split(self, index: int) -> Transcript | None:
        transcript = self._choices[index].request.transcript
        return transcript if transcript and transcript.split else None

    def _logprobs(self, scored: list[Scored] | None) -> Json | None:
        return None if scored is None else chat_logprobs(self._tokenizer, scored)


class CompletionReply(Reply):
    _id_prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, tokens: Sequence[Token]) -> Json:
        text, scored = self._generation(index).text, self._take_scored(index, tokens, last=True)
        if not self._echo:
            return self._delta(text, scored)
        scored = None if scored is None else self._scored_prompt(index) + scored
        return self._delta(self._choices[index].prompt.text + text, scored)

    def _opening(self, index: int) -> Json | None:
        if not self._echo:
            return None
        return self._delta(self._choices[index].prompt.text, self._scored_prompt(index) if self.has_logprobs else None)

    def _delta(self, text: str, scored: list[Scored] | None) -> Json:
        return {"text": text, "logprobs": None if scored is None else completion_logprobs(self._tokenizer, scored)}

    def _ending(self) -> Json:
        return self._delta("", None)

    def _scored_prompt(self, index: int) -> list[Scored]:
        prompt, request = self._choices[index]
        return list(zip(place_prompt(self._tokenizer, prompt), [None, *(request.prompt_scores or ())], strict=True))
