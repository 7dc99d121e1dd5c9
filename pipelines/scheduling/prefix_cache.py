"""Which tokens each slot of an engine holds, so that a new sequence can start from a prefix that is there already."""

from collections.abc import Sequence

from stillshape.pipelines.engines.protocol import REWIND, Engine, Landmark, Segment

WORTH_KEEPING = 32  # tokens of a prefix


class PrefixCache:
    """A slot cannot always be cut back to any length, so the engine is asked where it can resume."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.held: list[list[int]] = [[] for _ in range(engine.capacity.slots)]  # exactly what each slot's cache holds
        self._landmarks: list[dict[Landmark, int]] = [{} for _ in self.held]  # those that are still ahead
        self._salts: list[object] = [None for _ in self.held]  # of the request that wrote it

    def segment(self, slot: int, token_ids: Sequence[int], end: int, first_logits: int) -> Segment:
        """The slot's next tokens, up to `end` or its next landmark. The few before a landmark are left unsettled."""
        landmark = min(self._landmarks[slot].values(), default=None)
        start, end = len(self.held[slot]), end if landmark is None else min(end, landmark)
        unsettled = 0 if landmark is None else max(end - landmark + REWIND, 0)
        return Segment(slot, start, token_ids[start:end], max(end - first_logits, 0), unsettled)

    def record(self, segments: Sequence[Segment]) -> None:
        """The engine has run these."""
        for segment in segments:
            self.held[segment.slot] += segment.token_ids
            ahead = self._landmarks[segment.slot]
            for landmark in [each for each, place in ahead.items() if place <= len(self.held[segment.slot])]:
                del ahead[landmark]
                self._engine.keep(segment.slot, landmark)

    def cut_back(self, slot: int, length: int) -> None:
        """To `length`, or to the nearest place before it that the engine can resume from."""
        del self.held[slot][self._engine.resume_point(slot, min(length, len(self.held[slot]))) :]

    def shared(self, token_ids: Sequence[int], limit: int, salt: object = None) -> list[int]:
        """For each slot, how many of these tokens it holds, up to `limit`. Under another salt it holds none."""
        slots = zip(self.held, self._salts, strict=True)
        return [shared_length(held, token_ids, limit) if own == salt else 0 for held, own in slots]

    def reusable(self, shared: Sequence[int]) -> list[int]:
        """For each slot, how many of those it could resume after."""
        return [self._engine.resume_point(slot, length) for slot, length in enumerate(shared)]

    def start(self, slot: int, reusable: Sequence[int], salt: object = None) -> int:
        """Give the slot the longest of those prefixes, and return its length."""
        longest = max(reusable)
        if reusable[slot] < longest:
            source, self.held[slot] = reusable.index(longest), []
            self._engine.copy_prefix(source, slot, longest)
            self.held[slot] = self.held[source][:longest]
        del self.held[slot][longest:]
        self._landmarks[slot], self._salts[slot] = {}, salt
        return longest

    def plan_landmarks(self, slot: int, prompt_length: int, shared: int) -> None:
        """A chat's next turn resumes near this prompt's end. A prefix that two sequences share may serve a third."""
        self._landmarks[slot] = {Landmark.PROMPT_END: prompt_length}
        if shared >= len(self.held[slot]) + WORTH_KEEPING and shared < prompt_length - REWIND:
            self._landmarks[slot][Landmark.BRANCH] = shared


def shared_length(first: Sequence[int], second: Sequence[int], limit: int, start: int = 0) -> int:
    """Of the common prefix, up to `limit`. They are known to agree before `start`."""
    limit = min(len(first), len(second), limit)
    return next((index for index in range(start, limit) if first[index] != second[index]), limit)
