"""The one exception that users need to catch, and the argument checks that raise it."""

import contextlib
import difflib
import numbers
from collections.abc import Collection, Iterator


class StillshapeError(Exception):
    """A refusal. The message names the cause and, where there is one, the remedy."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option  # the keyword of a request that is at fault, if one is


@contextlib.contextmanager
def blaming(option: str) -> Iterator[None]:
    """A refusal in this block is of that keyword, unless it names another."""
    try:
        yield
    except StillshapeError as error:
        error.option = error.option or option
        raise


def install_hint(*extras: str) -> str:
    return f'In this Python environment, run `pip install "stillshape[{",".join(extras)}]"`'


def check_choice(what: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise StillshapeError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices) or 'nothing'}.")


def check_integer(what: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise StillshapeError(f"{what} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)
