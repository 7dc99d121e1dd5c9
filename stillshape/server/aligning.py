"""Each token's place in the text that a client gets, which leaves out special tokens and stop strings."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from stillshape.pipelines.text.detokenizing import Detokenizer
from stillshape.pipelines.text.prompts import Prompt
from stillshape.pipelines.text.tokenizer import Tokenizer

_STRAY_BYTES = "".join(map(chr, range(0xDC80, 0xDD00)))  # as "surrogateescape" writes them


class Placed(NamedTuple):
    token_id: int
    data: bytes  # its share of the text, which may be part of a character, or nothing
    offset: int  # of the first character that it has a share in


class _Waiting(NamedTuple):
    token_id: int
    spelling: str
    start: int
    end: int  # after the last character that it completes
    begins_another: bool


class Aligner:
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
        aligner = Aligner(tokenizer)
        texts = [prompt.text] + [""] * (len(prompt.token_ids) - 1)
        placed = [each for pair in zip(prompt.token_ids, texts, strict=True) for each in aligner.push(*pair)]
        return placed + aligner.finish()
    # Decoding may not give the client's text back: a tokenizer may add a space, or normalize.
    (encoding,) = tokenizer.require_backend().encode_batch([prompt.text])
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
