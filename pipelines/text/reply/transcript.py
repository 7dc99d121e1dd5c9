"""A chat's reply as it grows: its raw text, its parts, and in the end its message."""

import itertools
import json
import secrets
import string
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from stillshape.pipelines.results import Part
from stillshape.pipelines.text.reply.formats import CALL_ID_LENGTH
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.parser import Event, ReplyParser
from stillshape.pipelines.text.stopping import StopFilter


@dataclass
class Call:
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)  # of its arguments' JSON
    whole: bool = False


class Transcript:
    """When `split`, stop strings are looked for in the content alone. Otherwise in the raw text."""

    def __init__(self, parser: ReplyParser, marks: Marks, *, split: bool) -> None:
        self.split = split
        self.calls: list[Call] = []
        self.reasoning_tokens = 0
        self._parser, self._marks = parser, marks
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": []}
        self._held: deque[str] = deque()  # marked characters that the stop filter has not passed yet

    def push(
        self, token_id: int, piece: str, special: str, stops: StopFilter, *, last: bool
    ) -> tuple[str, tuple[Part, ...]]:
        """The raw text and the parts that this token completes."""
        self.reasoning_tokens += self._parser.phase == "reasoning"
        marked = self._marks.mark_token(token_id, piece) if piece or not last else ""  # an end token marks nothing
        if self.split:
            events = self._stopped(self._parser.push(marked, last=last), special, stops, last=last)
            text = "".join(event.text for event in events if event.kind in ("reasoning", "content", "markup"))
        else:
            text = stops.push(piece, special, last=last)
            events = self._parser.push(self._passed(marked, len(text)), last=last or stops.stopped)
        return text, tuple(self._record(events))

    def text_of(self, kind: Literal["reasoning", "content"]) -> str:
        return "".join(self._texts[kind])

    def place_of(self, call_id: str) -> int:
        return next(place for place in reversed(range(len(self.calls))) if self.calls[place].id == call_id)

    def message(self) -> dict[str, Any]:
        """A call that was cut short is left out, so that nobody runs it."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text_of("content")}
        if reasoning := self.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _loaded(call)}}
            for call in self.calls
            if call.whole
        ]
        return message | ({"tool_calls": calls} if calls else {})

    def _passed(self, marked: str, count: int) -> str:
        """The marked text behind the next `count` characters of raw text."""
        self._held.extend(marked)
        passed = []
        while self._held and (size := len(self._marks.shown(self._held[0]))) <= count:
            passed.append(self._held.popleft())
            count -= size
        if count:  # the filter holds part of a token's name, which is then no marker
            name = self._marks.shown(self._held.popleft())
            passed.append(name[:count])
            self._held.extendleft(reversed(name[count:]))
        return "".join(passed)

    def _stopped(self, events: list[Event], special: str, stops: StopFilter, *, last: bool) -> list[Event]:
        kept = []
        for event in events:
            is_content = event.kind == "content"
            kept.append(Event("content", stops.push(event.text if is_content else "", last=not is_content)))
            if stops.stopped:
                return kept
            kept += [] if is_content else [event]
        return [*kept, Event("content", stops.push("", special if self._parser.phase == "text" else "", last=last))]

    def _record(self, events: list[Event]) -> Iterable[Part]:
        shown = (event for event in events if event.kind == "call end" or (event.text and event.kind != "markup"))
        for kind, group in itertools.groupby(shown, lambda event: event.kind):
            text = "".join(event.text for event in group)
            if kind == "call":
                self.calls.append(Call(_new_id(), text))
                yield Part(kind, text, self.calls[-1].id)
            elif kind == "arguments":
                self.calls[-1].pieces.append(text)
                yield Part(kind, text, self.calls[-1].id)
            elif kind == "call end":
                self.calls[-1].whole = True
            elif kind != "markup":
                self._texts[kind].append(text)
                yield Part(kind, text)


def _loaded(call: Call) -> Any:
    return json.loads("".join(call.pieces))


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
