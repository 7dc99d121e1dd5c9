"""API keys, their names, and the limits that they share."""

import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from starlette.types import Scope

from stillshape.errors import StillshapeError
from stillshape.files import read_text

SCOPE_FIELD = "stillshape.key"

_FEWEST_CHARACTERS = 8  # in a file, so that a heading or a key with no name is not read as a name and a key
_LINE = re.compile(r"""(["']?)(?P<name>\w[\w.@+-]{0,63})\1\s*[\s=:,;]\s*(["']?)(?P<key>[!-~]+?)\3(\s+#.*)?""")


class Key(NamedTuple):
    name: str = ""  # for logs and metrics
    digest: str | None = None  # None where the server has no key

    @classmethod
    def of(cls, scope: Scope) -> "Key":
        return cls(*scope.get(SCOPE_FIELD, ()))


def digest_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def read_keys(given: Sequence[str], file: Path | None = None) -> list[Key]:
    """No message quotes a key, or a line that may hold one."""
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in given):
        raise StillshapeError("The API key must be printable ASCII, not empty, and have no space at either end.")
    named = [(f"key-{number}", key) for number, key in enumerate(given, 1)] + (_read_file(file) if file else [])
    keys: dict[str, Key] = {}
    for name, secret in named:
        key = Key(name, digest_of(secret.encode()))
        if (first := keys.setdefault(secret, key)) != key:
            raise StillshapeError(f"{first.name} and {name} have the same API key. Give each its own.")
    return list(keys.values())


def _read_file(path: Path) -> list[tuple[str, str]]:
    named = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if line and not line.startswith("#"):
            found = _LINE.fullmatch(line)
            if not found or len(found["key"]) < _FEWEST_CHARACTERS:
                raise StillshapeError(
                    f"Line {number} of {path} must be a name of one word, a space, and a key of at least "
                    f"{_FEWEST_CHARACTERS} ASCII characters with no space in it."
                )
            named.append((found["name"], found["key"]))
    if not named:
        raise StillshapeError(f"{path} has no key. Each line is a name, a space and a key.")
    return named


class Shares:
    """A limit that keys share. Past it, a key still gets its equal part, so that no other's flood shuts it out."""

    def __init__(self, keys: int) -> None:
        self._keys = max(keys, 1)
        self._held: Counter[Key] = Counter()

    @property
    def total(self) -> int:
        return self._held.total()

    def has_room(self, key: Key, limit: int) -> bool:
        return self.total < limit or self._held[key] < limit / self._keys

    def add(self, key: Key, count: int) -> None:
        self._held[key] += count

    @contextlib.contextmanager
    def holding(self, key: Key, count: int) -> Iterator[None]:
        self.add(key, count)
        try:
            yield
        finally:
            self.add(key, -count)
