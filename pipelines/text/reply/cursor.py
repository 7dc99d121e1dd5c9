"""Reading text that is still arriving. A reader is a generator, which yields when it needs more."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from stillshape.errors import StillshapeError
from stillshape.pipelines.text.reply.formats import ID_CHARACTER

Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class TextEnded(Exception):
    """The reply was cut short in the middle of something."""


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def need(self, count: int = 1) -> Reading[str]:
        """The next characters, which stay unread."""
        while len(self.unread) < count:
            if self.ended:
                raise TextEnded
            yield
        return self.unread[:count]

    def peek(self, options: Sequence[str]) -> Reading[str | None]:
        """The longest option that comes next, which stays unread."""
        while True:
            fitting = [option for option in options if _agree(option, self.unread)]
            whole = [option for option in fitting if len(option) <= len(self.unread)]
            if self.ended or len(whole) == len(fitting):
                return max(whole, key=len, default=None)
            yield

    def expect(self, options: Sequence[str]) -> Reading[str]:
        if (found := (yield from self.peek(options))) is not None:
            self.take(len(found))
            return found
        if self.ended:
            raise TextEnded
        raise StillshapeError("The model wrote a tool call that its grammar should have ruled out.")

    def run_of(self, pattern: re.Pattern[str]) -> Reading[str]:
        """All the next characters of a class, once another has followed them."""
        taken = []
        while (yield from self.need()) and (found := pattern.match(self.unread)):
            taken.append(self.take(found.end()))
        return "".join(taken)

    def until(self, markers: tuple[str, ...], emit: Callable[[str], object]) -> Reading[str]:
        """Pass text on as it comes, up to the first marker, which stays unread."""
        while True:
            beginning = _first_characters(markers).search(self.unread)
            if text := self.take(beginning.start() if beginning else len(self.unread)):
                emit(text)
            if not beginning:
                yield from self.need()
            elif marker := (yield from self.peek(markers)):
                return marker
            else:
                emit(self.take(1))


def _agree(option: str, text: str) -> bool:
    """As far as both go."""
    if ID_CHARACTER in option:
        return all(wanted in (found, ID_CHARACTER) for wanted, found in zip(option, text, strict=False))
    return text.startswith(option) or option.startswith(text)


@functools.lru_cache(64)
def _first_characters(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
