"""Logprobs in OpenAI's two shapes. Their tokens spell the text that a client gets: no special token, no stop string."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from stillshape.pipelines.results import Token, TokenLogprob
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.long_text import encode_texts
from stillshape.pipelines.text.output import Detokenizer
from stillshape.pipelines.text.prompts import Prompt
from stillshape.pipelines.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity; this is OpenAI's stand-in
_STRAY_BYTES = "".join(map(chr, range(0xDC80, 0xDD00)))  # as "surrogateescape" writes them


class Placed(NamedTuple):
    token_id: int
    data: bytes  # its share of the text, which may be part of a character, or nothing
    offset: int  # of the first character that it has a share in


Scored = tuple[Placed, TokenLogprob | None]  # a prompt's first token has no score


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[Scored]) -> dict[str, Any]:
    def describe(data: bytes, logprob: float) -> dict[str, Any]:
        return {"token": _spell(data), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    def likeliest(score: TokenLogprob) -> list[dict[str, Any]]:
        return [describe(tokenizer.token_bytes(token_id), logprob) for token_id, logprob in score.top.items()]

    entries = [
        describe(token.data, score.logprob) | {"top_logprobs": likeliest(score)} for token, score in tokens if score
    ]
    return {"content": entries, "refusal": None}


def completion_logprobs(tokenizer: Tokenizer, tokens: Sequence[Scored]) -> dict[str, Any]:
    def likeliest(token: Placed, score: TokenLogprob) -> dict[str, float]:
        """The token itself is among them, under the spelling that it has in the text."""
        top: dict[str, float] = {}
        for other, logprob in score.top.items():
            data = token.data if other == token.token_id else tokenizer.token_bytes(other)
            top.setdefault(_spell(data), max(logprob, _LOWEST))
        top.setdefault(_spell(token.data), max(score.logprob, _LOWEST))
        return top

    return {
        "tokens": [_spell(token.data) for token, _ in tokens],
        "token_logprobs": [score and max(score.logprob, _LOWEST) for _, score in tokens],
        "top_logprobs": [score and likeliest(token, score) for token, score in tokens],
        "text_offset": [token.offset for token, _ in tokens],
    }


def _spell(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ScoredTokens:
    """One choice's new tokens with their scores, as their text is returned."""

    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest, keeps_empty: bool) -> None:
        assert request.new_scores is not None
        self._scores, self._taken = request.new_scores, 0
        self._offsets = _TextOffsets(tokenizer, request.prompt.continued_ids, len(request.prompt.text))
        self._keeps_empty = keeps_empty

    def take(self, tokens: Sequence[Token], *, last: bool) -> list[Scored]:
        placed = [each for token in tokens for each in self._offsets.push(token.token_id, token.text)]
        placed += self._offsets.finish() if last else []
        first, self._taken = self._taken, self._taken + len(placed)
        numbered = enumerate(placed, first)
        return [(token, self._scores[index]) for index, token in numbered if token.data or self._keeps_empty]


class _Waiting(NamedTuple):
    token_id: int
    spelling: str
    start: int
    end: int  # after the last character that it completes
    begins_another: bool


class _TextOffsets:
    """A token is given out once its text has been. Text may be held back, and then turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, earlier_ids: Sequence[int] = (), offset: int = 0) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, earlier_ids)
        self._waiting: deque[_Waiting] = deque()
        self._written = self._returned = offset

    def push(self, token_id: int, returned_text: str) -> list[Placed]:
        """`returned_text` is what the client gets with this token."""
        tokenizer, start = self._tokenizer, self._written
        piece = self._detokenizer.push(token_id, last=False)
        self._written += len(piece)
        self._returned += len(returned_text)
        spelling = (
            tokenizer.token_bytes(token_id).decode(errors="surrogateescape") if tokenizer.has_text(token_id) else ""
        )
        if piece.endswith(spelling):  # before it may stand the mark of a character that was never finished
            start = self._written - len(spelling)
        elif spelling.strip(_STRAY_BYTES) == spelling and spelling.endswith(piece):  # a text's first space is dropped
            spelling = piece
        is_open = bool(spelling) and self._detokenizer.mid_character
        self._waiting.append(_Waiting(token_id, spelling, start, self._written, is_open))
        ready = []
        while self._waiting and self._waiting[0].end + self._waiting[0].begins_another <= self._returned:
            ready.append(_placed(self._waiting.popleft()))
        return ready

    def finish(self) -> list[Placed]:
        """The rest, cut off where the text ends."""
        rest = []
        for token in self._waiting:
            whole_characters = token.spelling.rstrip(_STRAY_BYTES)
            kept = whole_characters[: max(len(whole_characters) - max(token.end - self._returned, 0), 0)]
            if token.start >= self._returned:
                kept = ""
            rest.append(_placed(token._replace(spelling=kept, start=min(token.start, self._returned))))
        self._waiting.clear()
        return rest


def place_prompt(tokenizer: Tokenizer, prompt: Prompt) -> list[Placed]:
    """One for each of its tokens."""
    if prompt.kind == "token ids":
        offsets = _TextOffsets(tokenizer)
        texts = [prompt.text] + [""] * (len(prompt.token_ids) - 1)
        placed = [each for pair in zip(prompt.token_ids, texts, strict=True) for each in offsets.push(*pair)]
        return placed + offsets.finish()
    # Decoding may not give the client's text back: a tokenizer may add a space, or normalize.
    (encoding,) = encode_texts(tokenizer.require_backend(), [prompt.text], add_special_tokens=True, with_offsets=True)
    placed, covered = [], 0
    followers = [*encoding.offsets[1:], (0, 0)]  # a token that the tokenizer added is at (0, 0)
    for token_id, (start, end), (next_start, next_end) in zip(encoding.ids, encoding.offsets, followers, strict=True):
        data = tokenizer.token_bytes(token_id)
        if data.decode(errors="ignore").encode() == data:
            end = min(end, next_start) if next_end else end  # an added space is placed on the character after it
            placed.append(Placed(token_id, prompt.text[covered:end].encode(), covered))
        else:  # it shares a character with another token
            placed.append(Placed(token_id, data, min(start, covered)))
        covered = max(covered, end)
    return placed


def _placed(token: _Waiting) -> Placed:
    return Placed(token.token_id, token.spelling.encode(errors="surrogateescape"), token.start)
