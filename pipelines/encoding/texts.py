"""Tokenizing the texts of one call, each of which must fit the model whole."""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import tokenizers

from stillshape.errors import StillshapeError
from stillshape.folder import Manifest
from stillshape.graph_tools.pooling import Pooling
from stillshape.pipelines.text.long_text import encode_texts
from stillshape.pipelines.text.tokenizer import Tokenizer, check_text

_TOKENIZED_AT_ONCE = 256  # texts
_CHARACTERS_A_TOKEN = 16  # in the part of a long text that is tokenized first
_MARGIN = 128  # tokens near a cut, which may differ from the whole text's


class TextTooLong(StillshapeError):
    pass


@dataclass
class Texts:
    """One array holds them all, so that a long list takes four bytes a token."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    token_types: "array[int]" = field(default_factory=lambda: array("b"))  # empty if all are 0
    edges: "array[int]" = field(default_factory=lambda: array("q", [0]))
    truncated: list[int] = field(default_factory=list)  # the numbers of the texts that were cut
    prompt_tokens: int = 0  # at the start of each

    def __len__(self) -> int:
        return len(self.edges) - 1

    def span(self, index: int) -> slice:
        return slice(self.edges[index], self.edges[index + 1])


class _Piece(NamedTuple):
    """Of the frame that a tokenizer puts around a text or a pair."""

    member: int | None  # which text of a pair goes here
    token_ids: list[int]  # or these special tokens
    token_type: int


class TextReader:
    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, manifest: Manifest, sequence_length: int) -> None:
        self._tokenizer, self._backend, self._pooling = tokenizer, tokenizer.require_backend(), pooling
        self._manifest, self._length = manifest, sequence_length
        self._frame = _read_frame(self._backend.encode("a", "a" if manifest.task == "rerank" else None))
        self._room = sequence_length - sum(len(piece.token_ids) for piece in self._frame)
        if self._room < 2:
            raise StillshapeError(f"A sequence_length of {sequence_length} leaves no room beside the special tokens.")

    def prompt(self, name: str | None) -> str:
        """As in sentence-transformers, every embedder has the names "query" and "document"."""
        prompts, name = {"query": "", "document": ""} | self._pooling.prompts, name or self._pooling.default_prompt
        if name is not None and not (isinstance(name, str) and name in prompts):
            known = ", ".join(map(repr, prompts))
            raise StillshapeError(f"This model has no prompt named {str(name)[:80]!r}. It has {known}.", "prompt_name")
        return prompts[name] if name else ""

    def read_texts(self, texts: Sequence[str], prompt: str, truncate: bool) -> Texts:
        read = Texts(prompt_tokens=self._count_prompt(prompt))
        for index, token_ids in enumerate(self._tokenize(texts, "Text", prompt)):
            if len(token_ids) > self._room:
                if not truncate:
                    raise self._too_long(f"Text {index}", len(token_ids))
                read.truncated.append(index)
            self._append(read, [self._cut(token_ids, self._room)], f"Text {index}")
        return read

    def read_pairs(self, query: str, documents: Sequence[str], truncate: bool) -> Texts:
        """Truncating shortens the longer of the two first."""
        read, room = Texts(), self._room
        asked = self._encode([self.prompt(None) + _checked(query, "The query")])[0]
        for index, answer in enumerate(self._tokenize(documents, "Document", "")):
            if len(asked) + len(answer) > room and not truncate:
                raise self._too_long(f"Document {index}, with the query,", len(asked) + len(answer))
            half = room // 2 + (room % 2 if len(asked) > len(answer) else 0)
            kept = self._cut(asked, max(half, room - len(answer)))
            members = [kept, self._cut(answer, room - len(kept))]
            self._append(read, members, f"Document {index}")
            for piece in self._frame if self._pooling.token_types else ():
                read.token_types.extend([piece.token_type] * len(_filled(piece, members)))
        return read

    def _append(self, texts: Texts, members: list[list[int]], name: str) -> None:
        framed = [token for piece in self._frame for token in _filled(piece, members)]
        if not framed:
            raise StillshapeError(f"{name} has no tokens, so this model has no vector for it.")
        if (largest := max(framed)) >= self._manifest.vocabulary:
            token = self._tokenizer.token_name(largest)
            raise StillshapeError(f"{name} has the token {token!r}, which the tokenizer knows and the model does not.")
        texts.token_ids.extend(framed)
        texts.edges.append(len(texts.token_ids))

    def _tokenize(self, texts: Sequence[str], noun: str, prompt: str) -> Iterator[list[int]]:
        for first in range(0, len(texts), _TOKENIZED_AT_ONCE):
            batch = enumerate(texts[first : first + _TOKENIZED_AT_ONCE], first)
            yield from self._encode([prompt + _checked(text, f"{noun} {index}") for index, text in batch])

    def _encode(self, texts: list[str], characters: int = 0) -> list[list[int]]:
        """Of a long text, only enough to fill the model and a margin, so that a huge one costs little."""
        enough = self._room + _MARGIN
        characters = characters or enough * _CHARACTERS_A_TOKEN
        parts = [text[-characters:] if self._pooling.cuts_start else text[:characters] for text in texts]
        if len(parts) == 1 and len(parts[0]) < _TOKENIZED_AT_ONCE:  # quicker than waking the tokenizer's threads
            return [self._backend.encode(parts[0], add_special_tokens=False).ids]
        found = [each.ids for each in encode_texts(self._backend, parts, add_special_tokens=False)]
        return [
            self._encode([text], 4 * characters)[0] if len(text) > characters and len(ids) < enough else ids
            for text, ids in zip(texts, found, strict=True)
        ]

    def _cut(self, token_ids: list[int], count: int) -> list[int]:
        return token_ids[max(len(token_ids) - count, 0) :] if self._pooling.cuts_start else token_ids[:count]

    def _count_prompt(self, prompt: str) -> int:
        if not prompt or self._pooling.includes_prompt:
            return 0
        token_ids = self._backend.encode(prompt).ids
        return len(token_ids) - any(map(self._tokenizer.is_special, token_ids[-1:]))

    def _too_long(self, name: str, count: int) -> TextTooLong:
        surely = self._length + _MARGIN // 2  # past this, the text may not have been tokenized to its end
        total = count + self._length - self._room
        longer = ""
        if self._length < (limit := self._manifest.max_positions):
            longer = f" Or open the model with a larger sequence_length: it has {limit} positions."
        return TextTooLong(
            f"{name} has {f'over {surely}' if total > surely else total} tokens, and the model reads {self._length}. "
            f"Split it, or set truncate to drop the rest.{longer}"
        )


def _filled(piece: _Piece, members: list[list[int]]) -> list[int]:
    return piece.token_ids if piece.member is None else members[piece.member]


def _read_frame(sample: tokenizers.Encoding) -> list[_Piece]:
    tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    return [
        _Piece(member, [token[2] for token in run] if member is None else [], token_type)
        for (member, token_type), run in itertools.groupby(tokens, lambda token: token[:2])
    ]


def _checked(text: object, name: str) -> str:
    try:
        return check_text(text)
    except StillshapeError as error:
        raise StillshapeError(f"{name}: {error}") from None
