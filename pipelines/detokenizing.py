"""Turning tokens into text one at a time."""

from collections.abc import Sequence

from stillshape.pipelines.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what decoders write for part of a character
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Detokenizer:
    """A token's text depends on its neighbours: a leading space may be dropped, and a character may be split.

    So new tokens are decoded after some settled ones, whose own text is then taken away. Special tokens give no text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        ordinary = [token for token in prompt_ids if tokenizer.has_text(token)]
        start = max(len(ordinary) - 1, 0)
        while start > max(len(ordinary) - 2 * _LONGEST_CHARACTER, 0) and self._decode(ordinary[start:])[:1] == _BROKEN:
            start -= 1
        self._settle(ordinary[start:])

    def push(self, token_id: int | None, *, last: bool) -> str:
        """The text that this token completes. `last` also gives up what was held back, with or without a token."""
        if token_id is not None and self._tokenizer.has_text(token_id):
            self._pending.append(token_id)
        if not self._pending:
            return ""
        joined = self._decode(self._settled + self._pending)
        if joined.startswith(self._settled_text):
            text = joined[len(self._settled_text) :]
        else:  # some decoders spoil a whole run of bytes if its end is broken
            text = self._decode(self._pending)
        whole = text if last else text.rstrip(_BROKEN)
        piece = whole[self._sent :]
        self._sent += len(piece)
        if whole == text:
            self._settle(self._pending)
        return piece

    def _settle(self, token_ids: list[int]) -> None:
        self._settled, self._settled_text = token_ids, self._decode(token_ids)
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens' text

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode_unchecked(token_ids)
