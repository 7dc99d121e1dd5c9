"""Turning tokens into text one at a time."""

import codecs
import itertools
import re
from collections.abc import Sequence

from stillshape.pipelines.text.tokenizer import BYTE_TOKEN, Tokenizer

_STRAY_BYTE = re.compile("[\udc80-\udcff]")  # as "surrogateescape" writes one
_BROKEN = "\ufffd"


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
