"""Turning a sequence's new tokens into text, one at a time and up to any stop string."""

import codecs
import itertools
import re
from collections.abc import Container, Sequence
from typing import Any

from stillshape.pipelines.results import Part
from stillshape.pipelines.text.tokenizer import BYTE_TOKEN, Tokenizer

_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as "surrogateescape" writes one
_BROKEN = "\ufffd"


class Output:
    """The text that follows a plain prompt. A chat's reply adds to this."""

    def __init__(self, tokenizer: Tokenizer, earlier_ids: Sequence[int], stops: tuple[str, ...]) -> None:
        self.stops = StopFilter(stops)
        self._markers: Container[int] = ()  # tokens that no unfinished character outlasts
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, earlier_ids)

    def push(self, token_id: int, *, is_end_token: bool, last: bool) -> tuple[str, tuple[Part, ...]]:
        """The text that this token completes, and what that adds to a chat's message."""
        piece = self._detokenizer.push(None if is_end_token else token_id, last=last or token_id in self._markers)
        special = self._tokenizer.token_name(token_id) if self._tokenizer.is_special(token_id) else ""
        return self._read(None if is_end_token else token_id, piece, special, last=last)

    def message(self) -> dict[str, Any] | None:
        return None

    def _read(self, token_id: int | None, piece: str, special: str, *, last: bool) -> tuple[str, tuple[Part, ...]]:
        """An end token is None."""
        return self.stops.push(piece, special, last=last), ()


class Detokenizer:
    """A token's text depends on the one before: a leading space may be dropped, and a character may be split.

    Special tokens give no text. With no `earlier_ids`, the text starts afresh, as a chat's reply does.
    """

    def __init__(self, tokenizer: Tokenizer, earlier_ids: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._previous = list(itertools.islice(filter(tokenizer.has_text, reversed(earlier_ids)), 1))
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    @property
    def mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token_id: int | None, *, last: bool) -> str:
        """The text that this token completes. `last` also gives up what was held back, with or without a token."""
        text = self._text_of(token_id) if token_id is not None and self._tokenizer.has_text(token_id) else ""
        return text + self._decode(b"", final=True) if last else text

    def _text_of(self, token_id: int) -> str:
        tokenizer, previous = self._tokenizer, self._previous
        self._previous = [token_id]
        if all(map(self._is_whole, (*previous, token_id))):
            return tokenizer.decode_unchecked([*previous, token_id])[len(tokenizer.decode_unchecked(previous)) :]
        # Tokenizers with a token for each byte mark every stray byte. The others mark a broken character once.
        if BYTE_TOKEN.fullmatch(tokenizer.token_name(token_id)):
            self._decoder.errors = "surrogateescape"
        elif self._decoder.errors == "strict":
            self._decoder.errors = "replace"
        return self._decode(tokenizer.token_bytes(token_id))

    def _is_whole(self, token_id: int) -> bool:
        return not _STRAY_BYTE.search(self._tokenizer.token_bytes(token_id).decode(errors="surrogateescape"))

    def _decode(self, data: bytes, final: bool = False) -> str:
        return _STRAY_BYTE.sub(_BROKEN, self._decoder.decode(data, final))


class StopFilter:
    """Passes text on, holding back an ending that may yet become a stop string.

    Special tokens are no part of the text, but a stop string may spell one. So it is looked for with and without them.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""  # special tokens included
        self._shown: list[int] = []  # where the other characters are in that
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, piece: str, special: str = "", *, last: bool) -> str:
        """`special` spells a token that follows `piece`."""
        if not self._stops:
            return piece
        everything = self._held + piece + special
        shown = [*self._shown, *range(len(self._held), len(self._held) + len(piece))]
        text = "".join([everything[index] for index in shown])

        def shown_before(end: int) -> int:
            return sum(index < end for index in shown)

        starts = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        starts += [(shown_before(start), stop) for stop in self._stops if (start := everything.find(stop)) >= 0]
        end, self.found = min(starts) if starts else (len(text), None)
        if self.stopped or last:
            self._held, self._shown = "", []
            return text[:end]
        open_at = self._start_of_partial(everything)
        safe = min(self._start_of_partial(text), passed := shown_before(open_at))
        self._held = text[safe:passed] + everything[open_at:]
        self._shown = [*range(passed - safe), *(index - open_at + passed - safe for index in shown[passed:])]
        return text[:safe]

    def _start_of_partial(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts, or the text's length."""
        earliest = len(text)
        for stop in self._stops:
            start = text.find(stop[0], max(len(text) - len(stop), 0))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            earliest = earliest if start < 0 else min(earliest, start)
        return earliest
