"""Work that is put off until its first use, and that a fork must not cut in two."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from stillshape import system

Value = TypeVar("Value")

# A child would wait for ever on a lock or an import that another thread had begun, so a fork waits for this instead.
BEFORE_FORK = threading.RLock()


class on_first_use(Generic[Value]):
    """As `functools.cached_property`."""

    def __init__(self, make: Callable[[Any], Value]) -> None:
        self._make = make

    def __get__(self, owner: object, kind: type | None = None) -> Value:
        with BEFORE_FORK:
            known: dict[str, Value] = vars(owner)
            if self._make.__name__ not in known:
                known[self._make.__name__] = self._make(owner)
            return known[self._make.__name__]


system.at_fork(before=BEFORE_FORK.acquire, after_in_parent=BEFORE_FORK.release, after_in_child=BEFORE_FORK.release)
