"""Work that a fork must not cut in two, such as what is put off until its first use."""

import concurrent.futures.thread  # noqa: F401 (see the end)
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from stillshape import system

Value = TypeVar("Value")

# A child would wait for ever on a lock or an import that another thread had begun, so a fork waits for this instead.
BEFORE_FORK = threading.RLock()
_ENTERING, _UNDER_WAY = threading.RLock(), set[contextlib.AbstractContextManager[object]]()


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


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """For native code with locks of its own, as the tokenizer has. Any number of threads may be inside."""
    own = threading.RLock()
    with own:
        try:
            with _ENTERING:
                _UNDER_WAY.add(own)
            yield
        finally:
            _UNDER_WAY.discard(own)


def _wait_for_those_inside() -> None:
    _ENTERING.acquire()
    for each in list(_UNDER_WAY):
        with each:
            pass


# Before a fork, the last that was registered runs first. A thread that holds BEFORE_FORK may still need the tokenizer,
# or the lock that concurrent.futures takes before a fork.
system.at_fork(before=_wait_for_those_inside, after_in_parent=_ENTERING.release, after_in_child=_ENTERING.release)
system.at_fork(before=BEFORE_FORK.acquire, after_in_parent=BEFORE_FORK.release, after_in_child=BEFORE_FORK.release)
