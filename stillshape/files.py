"""Reading text and JSON files as people save them."""

import hashlib
import json
from pathlib import Path
from typing import Any, TextIO

from stillshape.errors import StillshapeError

_LFS_POINTER = b"version https://git-lfs"


def decode_text(data: bytes, origin: object, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32. Windows' line endings become line feeds."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise StillshapeError(f"{origin} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text and errors == "strict":
        raise StillshapeError(f"{origin} holds NUL bytes: it is binary, or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n")


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """As `decode_text`, for a file that is read a line at a time. Its line endings are left as they are."""
    return path.open(encoding=json.detect_encoding(read_bytes(path, 4)), errors=errors, newline="")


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
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8", newline="")
