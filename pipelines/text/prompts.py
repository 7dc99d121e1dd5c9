"""Checking what users give as prompts."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.folder import Manifest
from stillshape.pipelines.text.tokenizer import Pieces, Tokenizer, check_token_ids

_CONTEXT_CHARACTERS = 512  # of a prompt's end, which decide how the text after it is cut into tokens
DOCUMENT_START = object()  # as a prompt: the start token alone, where the model has one


class PromptTooLong(StillshapeError):
    def __init__(self, message: str, needed: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.needed, self.limit = needed, limit


class Prompt(NamedTuple):
    text: str
    token_ids: list[int]
    kind: Literal["text", "token ids", "chat"]  # as it was given
    end_token_ids: Sequence[int] = ()  # beyond the model's own
    message_ends: Sequence[int] = ()  # of a chat, in tokens, where they were asked for
    system_tokens: int = 0  # those before the first message that is not the system's

    @property
    def continued_ids(self) -> Sequence[int]:
        """The tokens whose text the new text goes on from. A chat's reply is a text of its own."""
        return () if self.kind == "chat" else self.token_ids


class Infill(NamedTuple):
    """A text whose middle is to be written."""

    prefix: str
    suffix: str
    other_files: Sequence[tuple[str, str]] = ()  # names and texts, which the model reads first


class Filled(NamedTuple):
    """A template's own texts and a row's cells, in turn. Only the template can write a control token."""

    parts: Sequence[str]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def split_prompts(sequences: Any) -> Sequence[Any]:
    """One prompt or a list of them, as a list."""
    sequences = as_list(sequences)
    if not isinstance(sequences, str | list):
        raise StillshapeError(f"A prompt is text or a list of token ids, not {type(sequences).__name__}.")
    is_one = isinstance(sequences, str) or not sequences or isinstance(sequences[0], numbers.Number | Mapping)
    if is_one and sequences and isinstance(sequences[0], float):  # a column of texts may begin with a missing one
        is_one = not any(isinstance(each, str) for each in sequences)
    return [sequences] if is_one else sequences


def as_list(items: Any) -> Any:
    """Any sequence, such as a column of pandas, Polars or Arrow, in the order of its places. Anything else as it is."""
    for method in "tolist", "to_list", "to_pylist":
        if hasattr(items, method) and not hasattr(items, "column_names"):
            return getattr(items, method)()
    return list(items) if isinstance(items, Sequence) and not isinstance(items, str | bytes | bytearray) else items


class PromptReader:
    def __init__(self, tokenizer: Tokenizer, manifest: Manifest, sequence_length: int) -> None:
        self._tokenizer = tokenizer
        self._manifest = manifest
        self._sequence_length = sequence_length

    def read(self, prompt: Any, new_tokens: int) -> Prompt:
        """Text or token ids, which must leave room for `new_tokens`."""
        if prompt is DOCUMENT_START:
            prompt = self._tokenizer.named_token("bos_token")
        if isinstance(prompt, str):
            pieces = self._tokenizer.encode_in_pieces(prompt, add_special_tokens=True) if prompt else iter([])
            return Prompt(prompt, self.gather(pieces, new_tokens), "text")
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            raise StillshapeError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
        self._check_fits(len(prompt), new_tokens)
        token_ids = check_token_ids(prompt, self._manifest.vocabulary)
        return Prompt(self._tokenizer.decode_unchecked(token_ids), token_ids, "token ids")

    def read_continuation(self, prompt: Prompt, continuation: Any) -> list[int]:
        """The tokens of a text as it follows the prompt. One that the prompt's last token would merge with is apart."""
        if isinstance(continuation, str):
            token_ids = self._encode_after(prompt.text, continuation)
        else:
            token_ids = check_token_ids(continuation, self._manifest.vocabulary)
        if not token_ids:
            raise StillshapeError("It is empty. Give at least one token.")
        self._check_fits(len(prompt.token_ids) + len(token_ids), 0, "(with this continuation) ")
        return check_token_ids(token_ids, self._manifest.vocabulary)

    def _encode_after(self, text: str, continuation: str) -> list[int]:
        """Never alone if that can be helped, since some tokenizers put a space before a text."""
        for before in text[-_CONTEXT_CHARACTERS:], "\n":
            known, joined = (
                self._tokenizer.encode(before + each, add_special_tokens=False) for each in ("", continuation)
            )
            if joined[: len(known)] == known:
                return joined[len(known) :]
        return self._tokenizer.encode(continuation, add_special_tokens=False)

    def gather(self, pieces: Pieces, new_tokens: int) -> list[int]:
        """A huge text is refused without being tokenized to its end."""
        token_ids: list[int] = []
        for piece in pieces:
            if len(token_ids) > self._sequence_length:
                self._check_fits(len(token_ids) + len(piece), new_tokens, "at least ")
            token_ids += piece
        self._check_fits(len(token_ids), new_tokens)
        return check_token_ids(token_ids, self._manifest.vocabulary)

    def _check_fits(self, count: int, new_tokens: int, qualifier: str = "") -> None:
        if count == 0:
            raise StillshapeError("The prompt is empty. Give at least one token.")
        if (needed := count + new_tokens) <= self._sequence_length:
            return
        added = f", which with {new_tokens} to generate make {needed}" if new_tokens else ""
        if needed > (limit := self._manifest.max_positions):
            remedy = f"Shorten the prompt: this model allows no more than {limit}."
        else:
            remedy = (
                f"This model allows up to {limit}: open it with a larger sequence_length (--sequence-length on the "
                "command line), or shorten the prompt."
            )
        cause = f"The prompt has {qualifier}{count} tokens{added}, but sequence_length is {self._sequence_length}."
        raise PromptTooLong(f"{cause} {remedy}", needed, self._sequence_length)
