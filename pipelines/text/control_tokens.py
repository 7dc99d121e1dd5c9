"""Letting a control token that someone has typed reach the model as plain text."""

import functools
import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tokenizers

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.long_text import encode_in_pieces

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"  # private-use characters, which carry a typed token through the template
_WITHOUT_MARKS = dict.fromkeys(map(ord, _OPEN + _CLOSE))
_ESCAPED_MARKS = {r"\U000f0000": _OPEN, r"\U000f0001": _CLOSE, r"\udb80\udc00": _OPEN, r"\udb80\udc01": _CLOSE}


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, names: Collection[str], most_uncut_bytes: int | None) -> None:
        self._backend = backend
        self._pieces = functools.partial(
            encode_in_pieces, backend, add_special_tokens=False, most_uncut_bytes=most_uncut_bytes
        )
        any_name = _any_of(names) if names else "(?!)"
        self._typed = re.compile(any_name)
        self._marked = re.compile(f"{_OPEN}({any_name}){_CLOSE}|[{_OPEN}{_CLOSE}]")  # a template may part the marks
        self._line_end = self._encode("\n")
        self._spelled_out = functools.cache(self._spell_out)

    def mark(self, value: Any) -> Any:
        """Messages, with each control token in their text between marks."""
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(item) for item in value]
        return self._typed.sub(rf"{_OPEN}\g<0>{_CLOSE}", self.unmark(value)) if isinstance(value, str) else value

    @staticmethod
    def restore_marks(text: str) -> str:
        """A template that prints a value as Python or as ASCII JSON writes the marks as escapes."""
        for escaped, mark in _ESCAPED_MARKS.items():
            text = text.replace(escaped, mark)
        return text

    @staticmethod
    def unmark(text: str) -> str:
        return text.translate(_WITHOUT_MARKS)

    def encode(self, marked: str) -> Iterator[list[int]]:
        opening, *rest = self._marked.split(marked)
        yield from self._pieces(opening)
        for name, text in zip(rest[::2], rest[1::2], strict=True):
            if name:
                yield self._spelled_out(name)
            if text:
                yield self._mid_text(self._encode("\n" + text)) or self._encode(text)

    def _spell_out(self, name: str) -> list[int]:
        token_ids = self._mid_text(self._encode_plainly("\n" + name)) or self._encode_plainly(name)
        if self._backend.token_to_id(name) in token_ids:
            raise StillshapeError(f"A message holds {name}, which this tokenizer cannot write as plain text.")
        return token_ids

    def _mid_text(self, after_line_end: list[int]) -> list[int] | None:
        """Some tokenizers put a space before a text, so a piece from the middle is encoded after a line end.

        None if the line end has merged with the piece.
        """
        count = len(self._line_end)
        return after_line_end[count:] if after_line_end[:count] == self._line_end else None

    def _encode(self, text: str) -> list[int]:
        return [token for piece in self._pieces(text) for token in piece]

    def _encode_plainly(self, text: str) -> list[int]:
        """The tokenizer's stages but the first, which picks out added tokens."""
        normalizer, splitter = self._backend.normalizer, self._backend.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        words = [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]


def _any_of(names: Iterable[str]) -> str:
    """A pattern for the longest of them. Shared beginnings are matched once, since there may be thousands."""
    ordered = sorted(set(names))
    options = []
    for _, group in itertools.groupby(filter(None, ordered), lambda name: name[0]):
        shared = os.path.commonprefix(alike := list(group))  # noqa: RUF071  (characters are what is meant)
        options.append(re.escape(shared) + _any_of(name[len(shared) :] for name in alike))
    return f"(?:{'|'.join(options)}){'?' * ('' in ordered)}" if options else ""
