"""Calibration text: reading it from plain text or JSON Lines, and cutting it into windows of tokens."""

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Literal, NamedTuple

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
_SAMPLE_TOKENS = {"fitted": 640, "measured": 192}  # at most, of the built-in texts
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


def tokens_needed(model: Architecture, *, pruning: bool) -> int:
    """Held-out ones included. A matrix needs several for each input, and pruning moves its weights much further."""
    return (8192 if model.intermediate <= 4096 else 16384) * (2 if pruning else 1) + _HELD_OUT_WINDOWS * _WINDOW_TOKENS


def open_tokenizer(folder: Path) -> Tokenizer | None:
    file = folder / TOKENIZER_FILE
    return Tokenizer.from_str(file.read_text(encoding="utf-8")) if file.exists() else None


def require_tokenizer(folder: Path) -> Tokenizer:
    if (tokenizer := open_tokenizer(folder)) is None:
        raise StillshapeError("Calibration needs the model's tokenizer, and this checkpoint has none.")
    return tokenizer


def built_in_windows(name: Literal["fitted", "measured"], folder: Path, model: Architecture) -> Array | None:
    """A short mix of prose, code and chat. None if the folder has no tokenizer that suits the model."""
    if (tokenizer := open_tokenizer(folder)) is None:
        return None
    text = resources.files("stillshape.graph_tools.compression").joinpath(f"{name}.txt").read_text(encoding="utf-8")
    ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids[: _SAMPLE_TOKENS[name]], np.int64)
    count = 2 if name == "fitted" else 1  # a thread for each
    if len(ids) < 32:
        return None
    windows = _opened_windows(tokenizer, ids, min(len(ids) // count, model.max_positions))[:count]
    return windows if windows.max() < model.vocabulary else None


def sample_windows(folder: Path, model: Architecture) -> Array:
    """For plain int4. Without a tokenizer, random ids still show which inputs are always large."""
    windows = built_in_windows("fitted", folder, model)
    shape = 2, min(_SAMPLE_TOKENS["fitted"] // 2, model.max_positions)
    return np.random.default_rng(0).integers(model.vocabulary, size=shape) if windows is None else windows


def cut_windows(corpus: str, folder: Path, model: Architecture, *, pruning: bool = False) -> Windows:
    """Windows from all over the text. `folder` holds the tokenizer."""
    tokenizer, needed = require_tokenizer(folder), tokens_needed(model, pruning=pruning)
    ids, wanted = _encode_sample(tokenizer, corpus, needed), needed - _HELD_OUT_WINDOWS * _WINDOW_TOKENS
    if len(ids) < _FEWEST_TOKENS:
        raise StillshapeError(
            f"The calibration text has {len(ids)} tokens, which is too few. About {wanted:,} are best."
        )
    if ids.max() >= model.vocabulary:
        raise StillshapeError(f"The tokenizer gives id {ids.max()}, past the model's vocabulary of {model.vocabulary}.")
    windows = _opened_windows(tokenizer, ids, min(_WINDOW_TOKENS, model.max_positions, len(ids) // 4))
    held = _spread(len(windows), min(_HELD_OUT_WINDOWS, max(len(windows) // 8, 1)))
    rest = np.delete(windows, held, axis=0)
    fitted = rest[_spread(len(rest), min(len(rest), -(-wanted // windows.shape[1])))]
    if fitted.size < wanted // 2:
        notice(f"warning: calibrating on only {fitted.size:,} tokens. About {wanted:,} give a better model")
    return Windows(fitted, windows[held])


def _opened_windows(tokenizer: Tokenizer, ids: Array, length: int) -> Array:
    """Each opens as the tokenizer opens a text."""
    marked = tokenizer.encode("a")
    opening = marked.ids[: marked.special_tokens_mask.index(0)] if 0 in marked.special_tokens_mask else []
    size = length - len(opening)
    windows = ids[: len(ids) // size * size].reshape(-1, size)
    return np.hstack([np.tile(np.array(opening, ids.dtype), (len(windows), 1)), windows])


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
