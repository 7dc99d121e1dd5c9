"""Prompt-lookup drafts: guess that the text goes on as it did the last time that it ended this way."""

import sys
from collections.abc import Sequence

_SHORTEST_MATCH = 3  # in prose, shorter matches miss too often to pay for their rows
_MOST_REQUIRED = 8
_LONGEST_MATCH = 16


class PromptLookup:
    """A draft is as long as the match that backs it. Each draft that misses outright raises the match required."""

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
