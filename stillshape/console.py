"""Notices and progress bars. They go to standard error, so that standard output holds results only."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO, TypeVar

Item = TypeVar("Item")

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed


def show(text: str, stream: TextIO, end: str = "\n") -> None:
    """A terminal gets control characters spelled out, since it would obey them. A file or a pipe gets the text."""
    if stream.isatty():
        text = _CONTROL_CHARACTER.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    print(text, end=end, file=stream, flush=True)


def notice(message: str) -> None:
    show(f"stillshape: {message}", sys.stderr)


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Yield the items, with a progress bar where a person can see one."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as progress:
        yield from progress.track(items, description=description)


def format_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
