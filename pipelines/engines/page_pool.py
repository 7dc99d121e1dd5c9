"""Which pages of the pool each slot has. Slots share the pages of a prefix until one of them writes there."""

import heapq
from collections.abc import Callable, Iterable

from stillshape.arrays import Array

PAGE = 16  # positions whose keys and values lie together


def count_pages(positions: int) -> int:
    return -(-positions // PAGE)


class PagePool:
    def __init__(self, size: int, table: Array, copy_page: Callable[[int, int], None]) -> None:
        """`table` is the graph's [slots, pages] input. `copy_page(source, target)` copies keys and values."""
        self.size = size
        self.most_used = 0  # so many pages have been touched
        self._table, self._copy_page = table, copy_page
        self._pages: list[list[int]] = [[] for _ in table]
        self._users = [0] * size
        self._free = list(range(size))  # a heap. Taking the lowest keeps sequences in runs, and untouched memory so

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def room_of(self, slot: int) -> int:
        """In positions."""
        return len(self._pages[slot]) * PAGE

    def pages_of(self, slot: int, indices: range) -> list[int]:
        return [self._pages[slot][index] for index in indices]

    def shortfall(self, slot: int, start: int, end: int) -> int:
        """How many more free pages it would take for the slot to write from `start` to `end`."""
        return max(len(self._not_its_own(slot, start, end)) - len(self._free), 0)

    def reserve(self, slot: int, start: int, end: int) -> bool:
        """Give the slot pages of its own from `start` to `end`, if there are enough."""
        wanted, pages = self._not_its_own(slot, start, end), self._pages[slot]
        if len(wanted) > len(self._free):
            return False
        for index in wanted:
            self._users[page := heapq.heappop(self._free)] = 1
            if index < len(pages):
                if index * PAGE < start:
                    self._copy_page(pages[index], page)
                self._users[pages[index]] -= 1
            pages[index : index + 1] = [page]
            self._table[slot, index] = page
            self.most_used = max(self.most_used, page + 1)
        return True

    def release(self, slot: int, length: int) -> None:
        """Take away the slot's pages after its first `length` positions."""
        pages = self._pages[slot]
        while len(pages) > count_pages(length):
            self._users[page := pages.pop()] -= 1
            if not self._users[page]:
                heapq.heappush(self._free, page)

    def share(self, source: int, target: int, length: int) -> None:
        shared = self._pages[source][: count_pages(length)]
        for page in shared:
            self._users[page] += 1
        self.release(target, 0)
        self._pages[target], self._table[target, : len(shared)] = shared, shared

    def could_hold(self, busy: Iterable[int], source: int, shared: int, length: int) -> bool:
        """Whether a sequence that begins with `shared` positions of slot `source` fits beside the busy slots."""
        whole = self._pages[source][: shared // PAGE]
        kept = set(whole).union(*(self._pages[slot] for slot in busy))
        return len(kept) + count_pages(length) - len(whole) <= self.size

    def _not_its_own(self, slot: int, start: int, end: int) -> list[int]:
        pages = self._pages[slot]
        indices = range(min(start // PAGE, len(pages)), count_pages(end))
        return [index for index in indices if index >= len(pages) or self._users[pages[index]] > 1]
