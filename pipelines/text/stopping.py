"""Stop strings, on text that arrives in pieces."""


class StopFilter:
    """Passes text on, holding back an ending that may yet become a stop string.

    Special tokens are no part of the text, but a stop string may spell one. So it is looked for with and without them.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""  # special tokens included
        self._shown: list[int] = []  # where the other characters are in that
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, piece: str, special: str = "", *, last: bool) -> str:
        """`special` spells a token that follows `piece`."""
        if not self._stops:
            return piece
        everything = self._held + piece + special
        shown = [*self._shown, *range(len(self._held), len(self._held) + len(piece))]
        text = "".join([everything[index] for index in shown])

        def shown_before(end: int) -> int:
            return sum(index < end for index in shown)

        starts = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        starts += [(shown_before(start), stop) for stop in self._stops if (start := everything.find(stop)) >= 0]
        end, self.found = min(starts) if starts else (len(text), None)
        if self.stopped or last:
            self._held, self._shown = "", []
            return text[:end]
        open_at = self._start_of_partial(everything)
        safe = min(self._start_of_partial(text), passed := shown_before(open_at))
        self._held = text[safe:passed] + everything[open_at:]
        self._shown = [*range(passed - safe), *(index - open_at + passed - safe for index in shown[passed:])]
        return text[:safe]

    def _start_of_partial(self, text: str) -> int:
        """Where the longest ending of `text` that begins a stop string starts, or the text's length."""
        earliest = len(text)
        for stop in self._stops:
            start = text.find(stop[0], max(len(text) - len(stop), 0))
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            earliest = earliest if start < 0 else min(earliest, start)
        return earliest
