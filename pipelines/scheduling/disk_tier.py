"""The prefix cache's second tier: what one slot reads from disk, and what it leaves there.

Keys and values are stored in blocks, each named by a hash of all the tokens up to its end. So a conversation's turns
share their earlier blocks. Windows and recurrent layers also need their state, which is stored at a few blocks' ends.
"""

import bisect
import functools
import hashlib
import json
import time
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stillshape.pipelines.engines.page_pool import PAGE
from stillshape.pipelines.engines.protocol import REWIND, CacheContents
from stillshape.prompt_store import PromptStore

BLOCK = 64  # tokens. A stranger may resume at any multiple of this in memory too
SHORTEST_PROMPT = 512
_WORTH_READING = 128  # tokens beyond what memory holds
_STATES_APART = 256, 4096  # tokens, at least and at most
_READ_AT_ONCE = 1 << 25  # bytes, between two steps of other requests
_WRITTEN_AT_ONCE = 8  # blocks, after one step
_PAGES = BLOCK // PAGE


class DiskTier(NamedTuple):
    store: PromptStore
    model: str  # its content, and all else outside the engine that the bits depend on


class Audience(NamedTuple):
    """Who may reuse a sequence."""

    everyone_of: object  # the key and the salt
    user: object
    shared_tokens: int  # past these, only that user


class SlotTransfer:
    """For one request's time in a slot. Block number `n` is the one that ends after `n * BLOCK` tokens."""

    def __init__(
        self, tier: DiskTier, contents: CacheContents, slot: int, token_ids: Sequence[int], audience: Audience
    ) -> None:
        self._store, self._contents, self._slot, self._audience = tier.store, contents, slot, audience
        self._token_ids = token_ids  # the request's own list, which grows
        self._hashes = [_hash(json.dumps([tier.model, contents.layout, audience.everyone_of]).encode())]
        self._given_tokens, self._began = len(token_ids), time.time()
        self._next_written = 1
        self._held = self._next_page = self._read_until = 0
        self._state_ends: list[int] = []  # rising: where the state is to be stored

    @property
    def is_reading(self) -> bool:
        return self._read_until > 0

    @property
    def next_state_end(self) -> int | None:
        return self._state_ends[0] if self._state_ends else None

    def plan(self, held: int, limit: int) -> None:
        """The slot holds so many tokens already, and may be given up to `limit`."""
        names: list[str] = []
        last, self._state_ends, self._read_until = limit // BLOCK, [], 0
        while self._contents.page_bytes and len(names) < last and (name := self._find("pages", len(names) + 1)):
            names.append(name)
        dates = [(name, self._date(block)) for block, name in enumerate(names, 1)]
        reach = len(names) if self._contents.page_bytes else last
        if self._contents.state_bytes:
            states = [(name, block) for block in range(1, reach + 1) if (name := self._find("state", block))]
            # One that an opening's end has may serve other conversations. Those between it and the latest will not.
            opening = [each for each in states if each[1] * BLOCK <= self._audience.shared_tokens]
            dates += [(name, self._date(block)) for name, block in (*opening[-1:], *states[-1:])]
            reach = states[-1][1] if states else 0
            self._plan_states(reach * BLOCK, max(held, reach * BLOCK), len(names) * BLOCK)
        self._store.renew(dates)
        if reach * BLOCK >= held + _WORTH_READING:
            self._held, self._next_page, self._read_until = held, held // PAGE, reach * BLOCK

    def read_more(self) -> int:
        """When it has finished, how many tokens the slot has been given. Until then, 0."""
        contents, pages = self._contents, self._read_until // PAGE if self._contents.page_bytes else 0
        for _ in range(_READ_AT_ONCE // (_PAGES * contents.page_bytes or 1) + 1):
            if self._next_page >= pages:
                break
            block, skipped = divmod(self._next_page, _PAGES)
            if (data := self._read("pages", block + 1, _PAGES * contents.page_bytes)) is None:
                return self._do_without(block)
            contents.write_pages(self._slot, self._next_page, data[skipped * contents.page_bytes :])
            self._next_page += _PAGES - skipped
        if self._next_page < pages:
            return 0
        length = self._read_until
        if contents.state_bytes:
            if (data := self._read("state", length // BLOCK, contents.state_bytes)) is None:
                return self._do_without(length // BLOCK)
            contents.write_state(self._slot, length, data, self._held)
        self._read_until = 0
        return length

    def write_new(self, start: int, end: int) -> None:
        """A step has run the slot from `start` to `end`. Past its first token, a new one may be only a guess."""
        contents, certain = self._contents, max(min(end, self._given_tokens), start + 1)
        copied = 0
        while contents.page_bytes and (block := self._next_written) * BLOCK <= certain and copied < _WRITTEN_AT_ONCE:
            if self._is_wanted("pages", block):
                pages, copied = range((block - 1) * _PAGES, block * _PAGES), copied + 1
                if not self._offer("pages", block, functools.partial(contents.read_pages, self._slot, pages)):
                    break
            self._next_written += 1
        if end == self.next_state_end and self._is_wanted("state", end // BLOCK):
            self._offer("state", end // BLOCK, functools.partial(contents.read_state, self._slot, end))
        self._state_ends = [each for each in self._state_ends if each > end]

    def _do_without(self, sound_blocks: int) -> int:
        """A file was unusable. Keys and values serve as far as they go, and a state must be an earlier one."""
        if self._contents.state_bytes:
            self.plan(self._held, min(sound_blocks * BLOCK, self._read_until - 1))
            return 0
        self._read_until = 0
        return sound_blocks * BLOCK

    def _plan_states(self, stored: int, resumed: int, branch: int) -> None:
        """Where its opening ends, where its next turn will part from it, and where it parts from a stored sequence."""
        least, most = _STATES_APART
        last = self._given_tokens - REWIND
        for place in self._audience.shared_tokens, last, branch, *range(most, last, most):
            end = min(place, last) // BLOCK * BLOCK
            if end > resumed and not any(0 <= end - other < least for other in (stored, *self._state_ends)):
                bisect.insort(self._state_ends, end)

    def _names(self, kind: str, block: int) -> list[str]:
        """As anyone's of this key and salt, and as this user's."""
        while len(self._hashes) <= block:
            start = (len(self._hashes) - 1) * BLOCK
            self._hashes.append(
                _hash(self._hashes[-1].encode() + array("i", self._token_ids[start : start + BLOCK]).tobytes())
            )
        return [_hash(json.dumps([self._hashes[block], kind, *user]).encode()) for user in ([], [self._audience.user])]

    def _own_name(self, kind: str, block: int) -> str:
        return self._names(kind, block)[block * BLOCK > self._audience.shared_tokens]

    def _find(self, kind: str, block: int) -> str | None:
        return next(filter(self._store.has, self._names(kind, block)), None)

    def _read(self, kind: str, block: int, size: int) -> memoryview | None:
        return self._store.read(name, size) if (name := self._find(kind, block)) else None

    def _is_wanted(self, kind: str, block: int) -> bool:
        return all(map(self._store.wants, {self._names(kind, block)[0], self._own_name(kind, block)}))

    def _offer(self, kind: str, block: int, make: Callable[[], bytes]) -> bool:
        return self._store.offer(self._own_name(kind, block), self._date(block), make)

    def _date(self, block: int) -> float:
        """A later block counts as older, so that a sequence is dropped from its end backwards."""
        return self._began - block / 1e6


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
