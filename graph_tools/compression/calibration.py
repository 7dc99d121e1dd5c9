"""Calibration text: reading it from plain text or JSON Lines, and cutting it into windows of tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from stillshape.arrays import Array
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.files import read_text, refuse_lfs_pointer
from stillshape.folder import TOKENIZER_FILE
from stillshape.patches.architecture import Architecture

_WINDOW_TOKENS = 512
_FEWEST_TOKENS = 256
_HELD_OUT_WINDOWS = 4
_CHARACTERS_A_TOKEN = 12  # more than any language needs, so that only the parts of a large file that are used are read
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LABELS = ("role", "from", "id")  # fields of a record that are not its text


class Windows(NamedTuple):
    """Token ids, [windows, tokens]. No token is in both."""

    fitted: Array
    held_out: Array


def read_corpus(path: Path) -> str:
    """A record of JSON Lines gives its "text" field, or else all of its strings, as a chat or a question has them."""
    refuse_lfs_pointer(path)
    text = read_text(path)
    if not text.strip():
        raise StillshapeError(f"{path} holds no text.")
    try:
        records = _records(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() in _JSON_SUFFIXES:
            raise StillshapeError(f"{path} is not valid JSON Lines: {error}.") from None
        return text.rstrip()
    if path.suffix.lower() not in _JSON_SUFFIXES and not all(isinstance(record, dict) for record in records):
        return text.rstrip()
    documents = ["\n".join(_strings(record)) for record in records]
    text = "\n\n".join(document for document in documents if document.strip())
    if not text:
        raise StillshapeError(f'{path} holds no text. Give each record a "text" field.')
    return text.encode(errors="replace").decode()  # JSON can spell half a character


def cut_windows(corpus: str, folder: Path, model: Architecture) -> Windows:
    """Windows from all over the text. `folder` holds the tokenizer."""
    if not (folder / TOKENIZER_FILE).exists():
        raise StillshapeError("Calibration needs the model's tokenizer, and this checkpoint has none.")
    tokenizer = Tokenizer.from_str((folder / TOKENIZER_FILE).read_text(encoding="utf-8"))
    wanted = 1 << 14 if model.intermediate <= 4096 else 1 << 15  # a matrix needs several tokens for each input
    ids = _encode_sample(tokenizer, corpus, wanted + _HELD_OUT_WINDOWS * _WINDOW_TOKENS)
    if len(ids) < _FEWEST_TOKENS:
        raise StillshapeError(
            f"The calibration text has {len(ids)} tokens, which is too few. About {wanted:,} are best."
        )
    if ids.max() >= model.vocabulary:
        raise StillshapeError(f"The tokenizer gives id {ids.max()}, past the model's vocabulary of {model.vocabulary}.")
    marked = tokenizer.encode("a")
    opening = marked.ids[: marked.special_tokens_mask.index(0)] if 0 in marked.special_tokens_mask else []
    size = min(_WINDOW_TOKENS, model.max_positions, len(ids) // 4) - len(opening)
    windows = ids[: len(ids) // size * size].reshape(-1, size)
    windows = np.hstack([np.tile(np.array(opening, ids.dtype), (len(windows), 1)), windows])
    held = _spread(len(windows), min(_HELD_OUT_WINDOWS, max(len(windows) // 8, 1)))
    rest = np.delete(windows, held, axis=0)
    fitted = rest[_spread(len(rest), min(len(rest), -(-wanted // windows.shape[1])))]
    if fitted.size < wanted // 2:
        notice(f"warning: calibrating on only {fitted.size:,} tokens. About {wanted:,} give a better model")
    return Windows(fitted, windows[held])


def _records(text: str) -> list[object]:
    try:
        whole = json.loads(text)
        return whole if isinstance(whole, list) else [whole]
    except ValueError:
        records = []
    for number, line in enumerate(text.split("\n"), 1):  # not splitlines(), which also splits at U+2028 in a string
        try:
            if line := line.strip().removeprefix("\ufeff"):  # files that were joined keep their byte order marks
                records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}, column {error.colno}: {error.msg}") from None
    return records


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        has_text = isinstance(value.get("text"), str)
        value = value["text"] if has_text else [field for name, field in value.items() if name not in _LABELS]
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value


def _encode_sample(tokenizer: Tokenizer, corpus: str, tokens: int) -> Array:
    size = _WINDOW_TOKENS * _CHARACTERS_A_TOKEN
    count = tokens // _WINDOW_TOKENS
    if len(corpus) > size * count:
        corpus = "\n".join(corpus[start : start + size] for start in _spread(len(corpus) // size, count) * size)
    return np.array(tokenizer.encode(corpus, add_special_tokens=False).ids, np.int64)


def _spread(total: int, count: int) -> Array:
    """The middles of `count` equal parts of range(total)."""
    return (2 * np.arange(count) + 1) * total // (2 * count)
