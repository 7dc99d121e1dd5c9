"""Cutting a batch's input into prompts: JSON Lines, or JSON that is spread over many lines."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.files import decode_text, read_bytes

_OPENS_A_DOCUMENT = re.compile(rb"[\[{\s]+|\[.*[,{\[]")  # a whole first line, such as `[` or `[{"prompt": "a"},`
_SPACE = re.compile(r"\s*")


class Line(NamedTuple):
    number: int  # in the file, or among a document's items
    content: bytes  # UTF-8, if it is text at all


def read_lines(path: Path) -> list[Line]:
    """Those that are not blank. Each is decoded later, so that one damaged line spoils no other."""
    data = read_bytes(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) or b"\0" in data[:4]:
        data = decode_text(data, path).encode()
    lines = [line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines()]
    found = [Line(number, line) for number, line in enumerate(lines, 1) if line]
    if found and _is_document(found):
        items = _read_document(decode_text(data, path), path)
        found = [Line(number, json.dumps(item).encode()) for number, item in enumerate(items, 1)]
    if not found:
        raise StillshapeError(f"{path} holds no prompts.")
    return found


def _is_document(lines: list[Line]) -> bool:
    first, last = lines[0].content, lines[-1].content
    is_array = first.startswith(b"[") and last.endswith(b"]") and (len(lines) == 1 or not first.endswith(b"]"))
    return is_array or bool(_OPENS_A_DOCUMENT.fullmatch(first))


def _read_document(text: str, path: Path) -> list[Any]:
    """The items of one array, or objects that follow one another, as jq prints them."""
    values, position, decoder = [], 0, json.JSONDecoder()
    try:
        while (space := _SPACE.match(text, position)) and space.end() < len(text):
            value, position = decoder.raw_decode(text, space.end())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise StillshapeError(
            f"{path} is a JSON document rather than JSON Lines, and it is not valid: {error}."
        ) from None
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values
