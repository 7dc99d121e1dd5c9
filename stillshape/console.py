"""Notices and progress bars. They go to standard error, so that standard output holds results only."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def notice(message: str) -> None:
    print(f"stillshape: {message}", file=sys.stderr, flush=True)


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
