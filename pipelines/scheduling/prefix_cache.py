"""Which tokens each slot of an engine holds, so that a new sequence can start from a prefix that is there already."""

from collections.abc import Sequence

from stillshape.pipelines.engines.protocol import Engine, Segment


class PrefixCache:
    """A slot cannot always be cut back to any length, so the engine is asked where it can resume."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.held: list[list[int]] = [[] for _ in range(engine.capacity.slots)]  # exactly what each slot's cache holds

    def record(self, segments: Sequence[Segment]) -> None:
        """The engine has run these."""
        for segment in segments:
            self.held[segment.slot] += segment.token_ids

    def cut_back(self, slot: int, length: int) -> None:
        """To `length`, or to the nearest place before it that the engine can resume from."""
        if length < len(self.held[slot]):
            del self.held[slot][self._engine.resume_point(slot, length) :]

    def reusable(self, token_ids: Sequence[int], limit: int) -> list[int]:
        """For each slot, how many of these tokens it could resume after, up to `limit`."""
        return [
            self._engine.resume_point(slot, shared_length(held, token_ids, limit))
            for slot, held in enumerate(self.held)
        ]

    def start(self, slot: int, reusable: Sequence[int]) -> int:
        """Give the slot the longest of those prefixes, and return its length."""
        longest = max(reusable)
        if reusable[slot] < longest:
            source, self.held[slot] = reusable.index(longest), []
            self._engine.copy_prefix(source, slot, longest)
            self.held[slot] = self.held[source][:longest]
        del self.held[slot][longest:]
        return longest


def shared_length(first: Sequence[int], second: Sequence[int], limit: int, start: int = 0) -> int:
    """Of the common prefix, up to `limit`. They are known to agree before `start`."""
    limit = min(len(first), len(second), limit)
    return next((index for index in range(start, limit) if first[index] != second[index]), limit)
