"""Stop strings, on text that arrives in pieces."""


class StopFilter:
    """Passes text on, holding back an ending that may yet become a stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str, *, last: bool) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        safe = len(text) if last else min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts, or the text's length."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
