"""Requests that have no slot yet. Each caller has a queue, so that a long list holds up nobody else's prompt."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator

from stillshape.pipelines.scheduling.requests import Request


class WaitingLine:
    """Any thread may append. No step's cost grows with the length of a caller's queue."""

    def __init__(self) -> None:
        self._queues: OrderedDict[object, deque[Request]] = OrderedDict()  # by caller
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Request]:
        with self._lock:
            return iter([request for queue in self._queues.values() for request in queue])

    def append(self, request: Request) -> None:
        with self._lock:
            self._queues.setdefault(request.caller, deque()).append(request)

    def put_back(self, request: Request) -> None:
        """Before all others."""
        with self._lock:
            self._queues.setdefault(request.caller, deque()).appendleft(request)
            self._queues.move_to_end(request.caller, last=False)

    def candidates(self, running: Iterable[Request]) -> list[Request]:
        """Each caller's first request that could run. Callers that hold fewer slots come first."""
        slots_held = Counter(request.caller for request in running)
        with self._lock:
            for caller, queue in list(self._queues.items()):
                while queue and queue[0].finished:
                    queue.popleft()
                if not queue:
                    del self._queues[caller]
            firsts = [next(filter(_can_run, queue), None) for queue in self._queues.values()]
        return sorted(filter(None, firsts), key=lambda request: slots_held[request.caller])

    def take(self, request: Request) -> None:
        """Its caller goes to the back of the line."""
        with self._lock:
            self._queues[request.caller].remove(request)
            self._queues.move_to_end(request.caller)

    def after_fork(self) -> None:
        self._lock = threading.Lock()  # the thread that held it may not exist here


def _can_run(request: Request) -> bool:
    return not (request.paused or request.finished)
