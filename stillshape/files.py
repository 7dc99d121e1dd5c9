"""Reading text and JSON files as people save them."""

import codecs
import hashlib
import json
from pathlib import Path
from typing import Any

from stillshape.errors import StillshapeError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LFS_POINTER = b"version https://git-lfs"


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte order mark. Every line ending becomes a line feed."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise StillshapeError(f"{origin} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise StillshapeError(f"{origin} holds NUL bytes: it is binary, or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise StillshapeError(f"Cannot read {path}: {error.strerror}.") from None


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise StillshapeError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def refuse_lfs_pointer(path: Path) -> None:
    if read_bytes(path, len(_LFS_POINTER)) == _LFS_POINTER:
        raise StillshapeError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The object in a JSON file. A missing optional file reads as empty."""
    if optional and not path.exists():
        return {}
    refuse_lfs_pointer(path)
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StillshapeError(f"{path} is truncated or not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StillshapeError(f"{path} must hold a JSON object, not {type(content).__name__}.")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
