"""Deciding what each step runs. Requests join and leave between steps. No tensor is touched here."""

import itertools
import threading
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from stillshape.pipelines.engines.page_pool import count_pages
from stillshape.pipelines.engines.protocol import REWIND, Engine, Segment
from stillshape.pipelines.scheduling.disk_tier import DiskTier
from stillshape.pipelines.scheduling.prefix_cache import WORTH_KEEPING, PrefixCache
from stillshape.pipelines.scheduling.requests import Request
from stillshape.pipelines.scheduling.stepper import CacheUse

_CHUNK_BESIDE_DECODING = 66  # prompt tokens in a step that others are waiting on


@dataclass(frozen=True, eq=False)
class Slot:
    index: int
    request: Request
    number: int = field(default_factory=itertools.count().__next__)  # of this use of it


class Scheduler:
    def __init__(self, engine: Engine, waiting: "WaitingLine | None" = None, disk: DiskTier | None = None) -> None:
        self._capacity = engine.capacity
        self.cache = PrefixCache(engine, disk)
        self.slots: list[Slot] = []  # those that have a request, oldest first. It is replaced, so any thread may read
        self.waiting = WaitingLine() if waiting is None else waiting
        self.is_reading = False  # a prefix is coming from disk, so an empty step is not the end
        self._no_room: list[Request] = []  # one that did not fit, and those beside which it did not
        # What a waiting request shares with each running one, so that no step compares the two again.
        self._shared_lengths: weakref.WeakKeyDictionary[Request, dict[int, int]] = weakref.WeakKeyDictionary()

    @property
    def cache_use(self) -> CacheUse:
        capacity, pool = self._capacity, self.cache.pool
        if not (capacity.page_bytes or capacity.slot_bytes):
            return CacheUse(capacity.cache_bytes, capacity.cache_bytes)
        pages = pool.most_used if pool else 0
        running_pages = min(sum(count_pages(len(slot.request.token_ids)) for slot in self.slots), pages)
        return CacheUse(
            pages * capacity.page_bytes + len(self.cache.ever_used) * capacity.slot_bytes,
            running_pages * capacity.page_bytes + len(self.slots) * capacity.slot_bytes,
        )

    def schedule(self) -> list[tuple[Request, Segment]]:
        """One step: a token for each sequence that is decoding, then chunks of the prompts with least left to read.

        Half of the prompts' rows are kept for the oldest, so that a flow of short prompts cannot starve a long one.
        """
        self.release_finished()
        for slot in self.slots:
            self.cache.cut_back(slot.index, slot.request.next_logits)  # rejected drafts, or an interrupted step
        self._make_room()
        self._even_out_keys()
        self._admit()
        by_age = [slot for slot in self.slots if not slot.request.paused and self._has_room(slot)]
        for slot in [slot for slot in by_age if self.cache.is_reading(slot.index)][:1]:
            self.cache.read_from_disk(slot.index, slot.request.token_ids)
            slot.request.restored(len(self.cache.held[slot.index]))
        self.is_reading = any(self.cache.is_reading(slot.index) for slot in by_age)
        by_age = [slot for slot in by_age if not self.cache.is_reading(slot.index)]
        running = sorted(by_age, key=self._missing)
        decoding = sum(self._missing(slot) == 1 for slot in running)
        rows, logit_rows = self._capacity.rows, self._capacity.logit_rows
        if decoding:
            rows = min(rows, decoding + _CHUNK_BESIDE_DECODING)
        oldest = next((slot for slot in by_age if self._missing(slot) > 1), None)
        kept_rows, kept_logit_rows = (max(count - decoding, 0) // 2 if oldest else 0 for count in (rows, logit_rows))

        step = []
        for slot in running:
            request = slot.request
            if slot is oldest:
                kept_rows = kept_logit_rows = 0
            start = len(self.cache.held[slot.index])
            end = min(start + rows - kept_rows, request.next_logits + logit_rows - kept_logit_rows)
            if (end := min(end, len(request.token_ids))) > start:
                segment = self.cache.segment(slot.index, request.token_ids, end, request.next_logits)
                step.append((request, segment))
                rows, logit_rows = rows - len(segment.token_ids), logit_rows - segment.logit_rows
        return step

    def release_finished(self) -> None:
        for slot in self.slots:
            if slot.request.finished:
                self._vacate(slot)

    def release_engine(self) -> None:
        """Nothing more is scheduled, and nothing here keeps the engine's memory."""
        self.slots, self._no_room = [], []
        vars(self).pop("cache", None)

    def _vacate(self, slot: Slot) -> None:
        if not slot.request.reuse_prefix:
            self.cache.cut_back(slot.index, 0)
        self.cache.rest(slot.index)
        self.slots = [each for each in self.slots if each is not slot]

    def _set_aside(self, slot: Slot) -> None:
        """Its request waits again. Whatever the cache has lost of it by then is recomputed, to the same bits."""
        self.waiting.put_back(slot.request)
        self._vacate(slot)

    def _room_wanted(self, request: Request) -> int:
        """Drafts are added to a step after it is scheduled."""
        return min(len(request.token_ids) + REWIND, self._capacity.sequence_length)

    def _has_room(self, slot: Slot) -> bool:
        return self.cache.make_room(slot.index, self._room_wanted(slot.request), [each.index for each in self.slots])

    def _make_room(self) -> None:
        """When the pool is full, paused requests give way, and then the youngest. One alone always fits."""
        for slot in self.slots:
            while slot in self.slots and not slot.request.paused and not self._has_room(slot):
                self._set_aside(next((each for each in self.slots if each.request.paused), self.slots[-1]))

    def _even_out_keys(self) -> None:
        """A key that waits takes a slot from one that holds at least two more."""
        held = Counter(slot.request.owner.key for slot in self.slots if not slot.request.paused)
        if None not in held and held.total() == self._capacity.slots:
            ((richest, most),) = held.most_common(1)
            waiting = self.waiting.first((slot.request for slot in self.slots), self._should_wait)
            if waiting and held[waiting.owner.key] + 2 <= most:
                self._set_aside(next(slot for slot in reversed(self.slots) if slot.request.owner.key == richest))

    def _admit(self) -> None:
        """A request that does not fit yet holds back those behind it, so that short ones cannot starve it."""
        while True:
            active = [slot for slot in self.slots if not slot.request.paused]
            is_free = len(active) < self._capacity.slots
            request = self.waiting.first((slot.request for slot in self.slots), self._should_wait) if is_free else None
            attempt = [request, *(slot.request for slot in active)] if request else []
            if request is None or attempt == self._no_room:
                return
            shared = self.cache.shared(
                request.token_ids, request.next_logits if request.reuse_prefix else 0, request.owner
            )
            reusable, busy = self.cache.reusable(shared), [slot.index for slot in active]
            if self.cache.could_hold(busy, reusable, self._room_wanted(request)):
                self._place(request, shared, reusable)  # which may still find the pool a page short
            self._no_room = attempt if active and all(slot.request is not request for slot in self.slots) else []

    def _should_wait(self, request: Request) -> bool:
        """Another request is about to compute a long prefix that this one can then share."""
        if not request.reuse_prefix:
            return False
        known = self._shared_lengths.setdefault(request, {})
        for slot in self.slots:
            other = slot.request
            if other.reuse_prefix and not (other.paused or other.finished):
                if slot.number not in known:
                    known[slot.number] = min(
                        other.owner.lends(other.token_ids, request.owner, request.token_ids), request.next_logits
                    )
                if known[slot.number] >= len(self.cache.held[slot.index]) + WORTH_KEEPING:
                    return True
        return False

    def _place(self, request: Request, shared: list[int], reusable: list[int]) -> None:
        displaced = None
        if len(self.slots) == self._capacity.slots:
            displaced = next((slot for slot in self.slots if slot.request.paused), None)
            if displaced is None:  # its reader has just caught up
                return
        taken = {slot.index for slot in self.slots if slot is not displaced}
        # With no slot to spare, a few tokens are worth less than the copy that would save them.
        negligible = 0 if self._capacity.spare_slots else WORTH_KEEPING - 1

        def cost(index: int) -> int:
            """Overwrite nothing where possible, and then copy little. Otherwise the oldest content goes."""
            return -reusable[index] if len(self.cache.held[index]) - reusable[index] <= negligible else 1

        index = min((index for index in self.cache.by_age if index not in taken), key=cost)
        if displaced:
            self.waiting.append(displaced.request)
            self.slots = [slot for slot in self.slots if slot is not displaced]
        cached = self.cache.start(index, reusable, request.owner)
        if displaced and displaced.index != index:
            self._vacate(displaced)
        if request.sets_checkpoints:
            self.cache.plan_checkpoints(index, len(request.token_ids), max(shared))
            self.cache.look_on_disk(index, request.token_ids, request.next_logits)
        self.slots = [*self.slots, Slot(index, request)]
        self.waiting.take(request)
        request.admitted(cached)
        self._make_room()

    def _missing(self, slot: Slot) -> int:
        return len(slot.request.token_ids) - len(self.cache.held[slot.index])


class WaitingLine:
    """Requests that have no slot yet. Each caller has a queue, so that a long list holds up nobody else's prompt.

    Any thread may append. No step's cost grows with the number of callers, or with the length of a queue.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[object, deque[Request]] = OrderedDict()  # by caller
        self._lock = threading.RLock()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Request]:
        with self._lock:
            return iter([request for queue in self._queues.values() for request in queue])

    def append(self, request: Request) -> None:
        with self._lock:
            self._queues.setdefault(request.owner.caller, deque()).append(request)

    def put_back(self, request: Request) -> None:
        """Before all others."""
        with self._lock:
            self._queues.setdefault(request.owner.caller, deque()).appendleft(request)
            self._queues.move_to_end(request.owner.caller, last=False)

    def withdraw(self, caller: object) -> None:
        with self._lock:
            self._queues.pop(caller, None)

    def clear(self) -> None:
        with self._lock:
            self._queues.clear()

    def first(self, running: Iterable[Request], should_wait: Callable[[Request], bool]) -> Request | None:
        """Of each caller's first request that could run, that of the key and then the caller with fewest slots."""
        owners, found, emptied = [request.owner for request in running], [], []
        by_key, by_caller = Counter(each.key for each in owners if each.key), Counter(each.caller for each in owners)

        def slots_held(request: Request) -> tuple[int, int]:
            return by_key[request.owner.key or ""], by_caller[request.owner.caller]

        with self._lock:
            for caller, queue in self._queues.items():
                while queue and queue[0].finished:
                    queue.popleft()
                emptied += [] if queue else [caller]
                if (request := next(filter(_can_run, queue), None)) and not should_wait(request):
                    found.append(request)
                    if slots_held(request) == (0, 0):
                        break
            for caller in emptied:
                del self._queues[caller]
        return min(found, key=slots_held, default=None)

    def take(self, request: Request) -> None:
        """Its caller goes to the back of the line."""
        with self._lock:
            queue = self._queues.pop(request.owner.caller, deque())
            if request in queue:  # unless it has just been withdrawn
                queue.remove(request)
            if queue:
                self._queues[request.owner.caller] = queue

    def send_back(self, request: Request) -> None:
        """As `take`, for a request that has more to run and so stays."""
        with self._lock:
            if request.owner.caller in self._queues:
                self._queues.move_to_end(request.owner.caller)

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # the thread that held it may not exist here


def _can_run(request: Request) -> bool:
    return not (request.paused or request.finished)
