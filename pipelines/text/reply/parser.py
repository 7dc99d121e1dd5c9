"""The one streaming parser: a reply's text in, its reasoning, content and calls out."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stillshape.pipelines.text.reply.arguments import ArgumentReader
from stillshape.pipelines.text.reply.cursor import Cursor, Reading, TextEnded
from stillshape.pipelines.text.reply.formats import CallFormat, ReasoningFormat
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.schemas import Schema

# opening: it may yet reason. answer: it has reasoned, or may not. text: its content has begun.
Phase = Literal["opening", "reasoning", "answer", "text", "calls"]


class Event(NamedTuple):
    """The texts of the first three kinds join to the raw text. A call's whole text is markup."""

    kind: Literal["reasoning", "content", "markup", "call", "arguments", "call end"]
    text: str


@dataclass(frozen=True)
class ReplyPlan:
    """What one reply may hold."""

    marks: Marks
    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # those that may be called
    start: Phase = "opening"  # where the prompt leaves off
    text_before_calls: bool = True

    def triggers(self, *, leading: bool) -> tuple[str, ...]:
        """What begins the calls. `leading`: before any text."""
        if self.calls is None or not (leading or self.text_before_calls):
            return ()
        bare = list(self.calls.leading) if leading else []
        if not self.calls.opening:  # such a call could as well be an answer in JSON, until it has named a tool
            bare = [start + name + end for start in bare for name in self.tools for end in self.calls.after_name]
        return self.marks.mark_all([*self.calls.opening, *bare])


class ReplyParser:
    """`on_phase` hears of each new phase, and of the text that has arrived in it already."""

    def __init__(self, plan: ReplyPlan, on_phase: Callable[[Phase, str], None] = lambda phase, text: None) -> None:
        self.phase = plan.start
        self._plan, self._marks, self._on_phase = plan, plan.marks, on_phase
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._space: list[str] = []  # held back: beside a marker it is markup, and otherwise it is text
        self._trims = False  # the next text follows a marker
        self._headers = plan.marks.mark_all(plan.reasoning.headers if plan.reasoning else ())
        self._leading, self._anywhere = plan.triggers(leading=True), plan.triggers(leading=False)
        self._reading = self._reply()

    def push(self, marked: str, *, last: bool = False) -> list[Event]:
        self._cursor.unread += marked
        self._cursor.ended = last
        if self.phase == "calls":
            self._emit("markup", marked)
        with contextlib.suppress(TextEnded):
            next(self._reading, None)
        if last:
            self._emit("markup" if self._trims or self.phase == "reasoning" else "content", self._take_space())
        events, self._events = self._events, []
        return events

    def leads_to(self, marked: str) -> tuple[Phase, str] | None:
        """What `on_phase` would hear if this came next and ended the reasoning or began the calls."""
        text = self._cursor.unread + marked
        if self.phase == "reasoning":
            assert self._plan.reasoning
            _, closing, rest = text.partition(self._marks.mark(self._plan.reasoning.closing))
            return ("answer", rest) if closing else None
        if self.phase == "calls":
            return None
        if self.phase != "text" and text.lstrip().startswith(self._leading):
            return "calls", text.lstrip()
        starts = [start for trigger in self._anywhere if (start := text.find(trigger)) >= 0]
        return ("calls", text[min(starts) :]) if starts else None

    def _reply(self) -> Reading[None]:
        cursor, reasoning = self._cursor, self._plan.reasoning
        opening = self._marks.mark_all([reasoning.opening] if reasoning else [])
        again = opening if self._headers else ()  # with headers, reasoning may come at any point
        if self.phase == "reasoning":
            yield from self._reasoning()
        while True:
            marker = None
            if self.phase != "text":
                while (yield from cursor.need()).isspace():
                    self._space.append(cursor.take(1))
                marker = yield from cursor.peek(
                    (*(opening if self.phase == "opening" else again), *self._leading, *self._headers)
                )
            if marker is None:
                self.phase = "text"
                marker = yield from cursor.until((*again, *self._anywhere, *self._headers), self._content)
            self._emit("markup", self._take_space())
            if marker in self._leading:
                return (yield from self._calls())
            self._emit("markup", cursor.take(len(marker)))
            if marker in opening:
                self._enter("reasoning")
                yield from self._reasoning()
            elif self.phase == "text":
                self.phase = "answer"

    def _reasoning(self) -> Reading[None]:
        assert self._plan.reasoning
        self._trims = True
        closing = yield from self._cursor.until(
            (self._marks.mark(self._plan.reasoning.closing),), lambda text: self._spaced("reasoning", text)
        )
        self._emit("markup", self._take_space() + self._cursor.take(len(closing)))
        self._trims = True
        self._enter("answer")

    def _calls(self) -> Reading[None]:
        cursor, form, marked = self._cursor, self._plan.calls, self._marks.mark_all
        assert form
        self._emit("markup", cursor.unread)
        self._enter("calls")
        names = {name + ending: name for ending in marked(form.after_name) for name in self._plan.tools}
        arguments = ArgumentReader(cursor, self._marks, lambda text: self._emit("arguments", text))
        yield from cursor.expect(marked([*form.opening, *form.leading]))
        yield from cursor.expect(marked(form.after_opening))
        while True:
            yield from cursor.expect(marked(form.before_name))
            name = names[(yield from cursor.expect([*names]))]
            self._emit("call", name)
            yield from arguments.read(form.arguments, self._plan.tools[name])
            yield from cursor.expect(marked(form.after_arguments))
            self._events.append(Event("call end", ""))
            if not (separator := (yield from cursor.peek(marked(form.separator)))):
                return
            cursor.take(len(separator))

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        self._on_phase(phase, self._cursor.unread)

    def _content(self, text: str) -> None:
        self._spaced("content", text)
        if not (self._anywhere or self._trims):  # no call can follow, so nothing is held back
            self._emit("content", self._take_space())

    def _spaced(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if words := text.strip():
            start = text.index(words)
            self._emit("markup" if self._trims else kind, self._take_space() + text[:start])
            self._emit(kind, words)
            self._trims, text = False, text[start + len(words) :]
        self._space.append(text)

    def _take_space(self) -> str:
        space, self._space = "".join(self._space), []
        return space

    def _emit(self, kind: Literal["reasoning", "content", "markup", "call", "arguments"], marked: str) -> None:
        if text := self._marks.shown(marked):
            self._events.append(Event(kind, text))
