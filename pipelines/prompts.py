"""Checking what users give as prompts."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.pipelines.tokenizer import Messages, Tokenizer, check_token_ids

_CHARACTERS_WORTH_BOUNDING = 1 << 16


class Prompt(NamedTuple):
    text: str
    token_ids: list[int]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def split_prompts(sequences: Any) -> Sequence[Any]:
    """One prompt or a list of them, as a list."""
    if isinstance(sequences, np.ndarray):
        sequences = sequences.tolist()
    if not isinstance(sequences, str | list | tuple | range):
        raise StillshapeError(f"A prompt is text or a list of token ids, not {type(sequences).__name__}.")
    is_one = isinstance(sequences, str) or not sequences or isinstance(sequences[0], numbers.Number | Mapping)
    return [sequences] if is_one else sequences


class PromptReader:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, sequence_length: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._sequence_length = sequence_length

    def read(self, prompt: Any, new_tokens: int) -> Prompt:
        """Text, token ids or messages, which must leave room for `new_tokens`."""
        if is_chat(prompt):
            return self.read_chat(prompt, new_tokens)
        if isinstance(prompt, str):
            return self._read_text(prompt, new_tokens, add_special_tokens=True)
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            raise StillshapeError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
        self._check_fits(len(prompt), new_tokens)
        token_ids = check_token_ids(prompt, self._vocabulary)
        return Prompt(self._tokenizer.decode_unchecked(token_ids), token_ids)

    def read_chat(self, messages: Messages, new_tokens: int) -> Prompt:
        return self._read_text(self._tokenizer.render_chat(messages), new_tokens, add_special_tokens=False)

    def _read_text(self, text: str, new_tokens: int, *, add_special_tokens: bool) -> Prompt:
        if len(text) > _CHARACTERS_WORTH_BOUNDING:
            self._check_fits(max(self._tokenizer.fewest_tokens(text), 1), new_tokens, "at least ")
        token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []
        self._check_fits(len(token_ids), new_tokens)
        return Prompt(text, check_token_ids(token_ids, self._vocabulary))

    def _check_fits(self, count: int, new_tokens: int, qualifier: str = "") -> None:
        if count == 0:
            raise StillshapeError("The prompt is empty. Give at least one token.")
        if count + new_tokens > self._sequence_length:
            added = f", which with {new_tokens} to generate make {count + new_tokens}" if new_tokens else ""
            raise StillshapeError(
                f"The prompt has {qualifier}{count} tokens{added}, but sequence_length is {self._sequence_length}. "
                "Shorten the prompt or raise sequence_length."
            )
