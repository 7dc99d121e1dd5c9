"""Adding guesses to a step in which every request is decoding: from its own text, and from any draft."""

import sys
import weakref
from collections.abc import Mapping, Sequence

from stillshape.arrays import Floats
from stillshape.pipelines.drafts.proposer import Draft, Proposer
from stillshape.pipelines.engines.protocol import Capacity, Engine, Segment
from stillshape.pipelines.scheduling.requests import GenerationRequest, Request

_ROWS_WORTH_LOOKING_UP = 12  # up to here a row adds little to a step, whose time goes into reading the weights
_SHORTEST_MATCH = 3  # in prose, shorter matches miss too often to pay for their rows
_MOST_REQUIRED = 8
_LONGEST_MATCH = 16


class Drafter:
    def __init__(self, capacity: Capacity, proposer: Proposer | None = None) -> None:
        self.proposer = proposer
        self._most_rows = min(capacity.rows, capacity.logit_rows)
        self._lookups: weakref.WeakKeyDictionary[Request, PromptLookup] = weakref.WeakKeyDictionary()
        self._drafts: list[Draft] = []  # of the step that is running
        self._step: list[tuple[Request, Segment]] = []

    @property
    def engines(self) -> list[Engine]:
        return self.proposer.model.engines if self.proposer else []

    def extend(self, step: list[tuple[Request, Segment]]) -> list[Segment]:
        self._drafts = self._make_drafts(step)
        extra, self._step = {draft.slot: draft.token_ids for draft in self._drafts}, []
        for request, (slot, start, token_ids, logit_rows, uncommitted, _) in step:
            added = extra.get(slot, [])
            segment = Segment(slot, start, [*token_ids, *added], logit_rows + len(added), uncommitted + len(added))
            if self.proposer and isinstance(request, GenerationRequest) and request.options.speculate:
                segment = segment._replace(hidden_rows=self.proposer.model.hidden_rows(segment))
            self._step.append((request, segment))
        return [segment for _, segment in self._step]

    def observe(self, outputs: Mapping[str, Floats], seconds: float) -> None:
        drafts, step, self._drafts, self._step = self._drafts, self._step, [], []
        if self.proposer:
            self.proposer.follow(step, outputs)
            self.proposer.observe(drafts, sum(len(segment.token_ids) for _, segment in step), seconds)

    def _make_drafts(self, step: list[tuple[Request, Segment]]) -> list[Draft]:
        """One for each request, or none."""
        decoding = [
            (request, segment)
            for request, segment in step
            if isinstance(request, GenerationRequest) and segment.start + 1 == len(request.token_ids)
        ]
        if len(decoding) < len(step):
            return []
        each, drafts = min(self._most_rows, _ROWS_WORTH_LOOKING_UP) // len(step) - 1, []
        for request, segment in decoding:
            lookup, limit = self._lookups.setdefault(request, PromptLookup()), min(each, request.draft_room)
            looked_up = lookup.draft(request.token_ids, limit) if limit > 0 else []
            chosen = [] if self.proposer else looked_up
            drafts.append(Draft(request, segment.slot, segment.start + 1, looked_up, lookup.match_length, chosen))
        if self.proposer:
            self.proposer.propose(drafts, self._most_rows)
        return drafts


class PromptLookup:
    """Guesses that the text goes on as it did the last time that it ended this way.

    A draft is as long as the match that backs it. Each draft that misses outright raises the match required.
    """

    def __init__(self) -> None:
        self._history = ""  # a character a token, so that searching runs at the speed of str.rfind
        self._required = _SHORTEST_MATCH
        self._expected: int | None = None  # the first token of the last draft
        self.match_length = 0  # behind the last draft

    def draft(self, token_ids: Sequence[int], limit: int) -> list[int]:
        known = len(self._history)
        if self._expected is not None and len(token_ids) > known:
            hit = token_ids[known] == self._expected
            self._required = min(max(self._required + (-1 if hit else 1), _SHORTEST_MATCH), _MOST_REQUIRED)
        self._history += "".join([chr(token % (sys.maxunicode + 1)) for token in token_ids[known:]])
        self.match_length, follows = self._longest_match()
        # A match near the end means that the text is cycling, so the draft goes round again.
        period = len(token_ids) - follows
        draft = [token_ids[follows + index % period] for index in range(min(self.match_length, limit))]
        self._expected = draft[0] if draft else None
        return draft

    def _longest_match(self) -> tuple[int, int]:
        """The length of the longest ending that occurred before, and where its latest occurrence ends."""
        history, best, end = self._history, 0, len(self._history) - 1
        for length in range(self._required, min(_LONGEST_MATCH, end) + 1):
            start = history.rfind(history[-length:], 0, end)
            if start < 0:
                break
            best, end = length, start + length
        return best, end
