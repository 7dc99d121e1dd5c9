"""A chat's reply as it grows: its raw text, its parts, and in the end its message."""

import itertools
import json
import secrets
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stillshape.pipelines.chat.formats import CALL_ID_LENGTH
from stillshape.pipelines.chat.parser import Event, ReplyParser
from stillshape.pipelines.results import Part
from stillshape.pipelines.text.output import Output
from stillshape.pipelines.text.tokenizer import Tokenizer


@dataclass
class Call:
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)  # of its arguments' JSON
    whole: bool = False


class Transcript(Output):
    """Stop strings are looked for in the content alone."""

    def __init__(
        self, tokenizer: Tokenizer, earlier_ids: Sequence[int], stops: tuple[str, ...], parser: ReplyParser
    ) -> None:
        super().__init__(tokenizer, earlier_ids, stops)
        self.calls: list[Call] = []
        self.reasoning_tokens = 0
        self._parser, self._markers = parser, parser.marks.by_token
        self._texts: dict[str, list[str]] = {"reasoning": [], "content": []}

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

    def _read(self, token_id: int | None, piece: str, special: str, *, last: bool) -> tuple[str, tuple[Part, ...]]:
        parser = self._parser
        self.reasoning_tokens += parser.phase == "reasoning"
        is_marker = token_id is not None and not parser.next_is_text and (piece or not last)
        marked, parser.next_is_text = parser.marks.mark_token(token_id or 0, piece) if is_marker else piece, False
        events = parser.push(marked, last=last, has_stopped=token_id is None)
        is_answer = parser.phase == "text" or (
            parser.phase in ("opening", "answer") and token_id not in parser.marks.by_token
        )
        events = self._until_stop(events, special if is_answer else "", last=last)
        text = "".join(event.text for event in events if event.kind in ("reasoning", "content", "markup"))
        return text, tuple(self._record(events))

    def _until_stop(self, events: list[Event], special: str, *, last: bool) -> list[Event]:
        kept = []
        for event in events:
            is_content = event.kind == "content"
            kept.append(Event("content", self.stops.push(event.text if is_content else "", last=not is_content)))
            if self.stops.stopped:
                return kept
            kept += [] if is_content else [event]
        return [*kept, Event("content", self.stops.push("", special, last=last))]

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
