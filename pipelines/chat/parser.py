"""The one streaming parser: a reply's text in, its reasoning, content and calls out.

It reads text that is still arriving, so each reader is a generator, which yields when it needs more.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.formats import ID_CHARACTER, JSON, CallFormat, Literals, Marks, ReasoningFormat, Tags
from stillshape.pipelines.chat.schemas import Schema, TaggedValue, tagged_shape

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
# opening: it may yet reason. answer: it has reasoned, or may not. text: its content has begun.
Phase = Literal["opening", "reasoning", "answer", "text", "calls"]

_WORD = re.compile(r"[A-Za-z0-9.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{each: each for each in "\\/'\""}}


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
        self._plan, self.marks, self._on_phase = plan, plan.marks, on_phase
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
            _, closing, rest = text.partition(self.marks.mark(self._plan.reasoning.closing))
            return ("answer", rest) if closing else None
        if self.phase == "calls":
            return None
        if self.phase != "text" and text.lstrip().startswith(self._leading):
            return "calls", text.lstrip()
        starts = [start for trigger in self._anywhere if (start := text.find(trigger)) >= 0]
        return ("calls", text[min(starts) :]) if starts else None

    def _reply(self) -> Reading[None]:
        cursor, reasoning = self._cursor, self._plan.reasoning
        opening = self.marks.mark_all([reasoning.opening] if reasoning else [])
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
            (self.marks.mark(self._plan.reasoning.closing),), lambda text: self._spaced("reasoning", text)
        )
        self._emit("markup", self._take_space() + self._cursor.take(len(closing)))
        self._trims = True
        self._enter("answer")

    def _calls(self) -> Reading[None]:
        cursor, form, marked = self._cursor, self._plan.calls, self.marks.mark_all
        assert form
        self._emit("markup", cursor.unread)
        self._enter("calls")
        names = {name + ending: name for ending in marked(form.after_name) for name in self._plan.tools}
        arguments = ArgumentReader(cursor, self.marks, lambda text: self._emit("arguments", text))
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
        if text := self.marks.shown(marked):
            self._events.append(Event(kind, text))


class ArgumentReader:
    """A call's arguments, in any format, rewritten as JSON while they arrive."""

    def __init__(self, cursor: "Cursor", marks: Marks, emit: Callable[[str], None]) -> None:
        self._cursor, self._marks, self._emit = cursor, marks, emit

    def read(self, syntax: Literals | Tags | None, schema: Schema) -> Reading[None]:
        if syntax is None:
            return self._json()
        return self._tags(syntax, schema) if isinstance(syntax, Tags) else self._nested(syntax, outermost=True)

    def _json(self) -> Reading[None]:
        """An object or a list, exactly as the model spells it."""
        cursor, depth = self._cursor, 0
        while True:
            sign = yield from cursor.until(("{", "}", "[", "]", '"'), self._emit)
            self._emit(cursor.take(1))
            if sign == '"':
                while (yield from cursor.until(('"', "\\"), self._emit)) == "\\":
                    yield from cursor.need(2)
                    self._emit(cursor.take(2))
                self._emit(cursor.take(1))
            elif not (depth := depth + (1 if sign in "{[" else -1)):
                return

    def _nested(self, syntax: Literals, *, outermost: bool) -> Reading[None]:
        cursor, quotes = self._cursor, self._marks.mark_all(syntax.quotes)
        after_bare_key: list[str] = []  # for each open bracket; empty where it has no bare keys
        previous = ""
        while True:
            sign = yield from cursor.need()
            if sign == " " and not (previous == "{" and after_bare_key[-1]):
                cursor.take(1)
                continue
            if sign in ")}]":
                self._emit("]" if cursor.take(1) == "]" else "}")
                after_bare_key.pop()
                if not after_bare_key:
                    return
            elif previous in ("(", "{", ",") and after_bare_key[-1]:
                key = yield from self._text_before((after_bare_key[-1],))
                self._emit(f"{_quoted(key)}: ")
                sign = ":"
            elif sign in "({[":
                self._emit("[" if cursor.take(1) == "[" else "{")
                is_arguments = outermost and not after_bare_key
                after_bare_key.append(syntax.assign if is_arguments else ":" * (syntax.bare_keys and sign == "{"))
            elif sign in ",:":
                self._emit(cursor.take(1) + " ")
            elif quote := (yield from cursor.peek(quotes)):
                yield from self._string(quote, syntax.escapes)
            elif word := (yield from cursor.run_of(_WORD)):
                self._emit(_PYTHON_WORDS.get(word, word))
            else:
                yield from cursor.expect(())
            previous = sign

    def _string(self, quote: str, escapes: bool) -> Reading[None]:
        cursor = self._cursor
        cursor.take(len(quote))
        self._emit('"')
        while (yield from cursor.until((quote, "\\") if escapes else (quote,), self._emit_escaped)) == "\\":
            letter = (yield from cursor.need(2))[1]
            if letter == "u":
                yield from cursor.need(6)
                self._emit(cursor.take(6))
            else:  # as in Python, an unknown escape keeps its backslash
                self._emit_escaped(_ESCAPES.get(letter, cursor.take(2)))
        cursor.take(len(quote))
        self._emit('"')

    def _tags(self, tags: Tags, schema: Schema) -> Reading[None]:
        cursor, separator = self._cursor, ""
        endings = ("\n" + tags.closing, tags.closing)
        shape = tagged_shape(schema)
        self._emit("{")
        while (yield from cursor.peek((tags.before_key,))):
            cursor.take(len(tags.before_key))
            key = yield from self._text_before((tags.after_key,))
            self._emit(f"{separator}{_quoted(key)}: ")
            value = TaggedValue(schema, shape.get("properties", {}).get(key, shape.get("additionalProperties", True)))
            yield from self._tagged_value(value, endings)
            yield from cursor.expect(("\n",))
            separator = ", "
        yield from cursor.need(2)  # the tag that follows: otherwise another argument may have been on its way
        if not tags.before_key.startswith(cursor.unread):
            self._emit("}")

    def _tagged_value(self, value: TaggedValue, endings: tuple[str, ...]) -> Reading[None]:
        cursor = self._cursor
        first = {"[": "array", "{": "object"}.get((yield from cursor.need()))
        if value.types == {"string"}:
            self._emit('"')
            yield from cursor.until(endings, self._emit_escaped)
            yield from cursor.expect(endings)
            self._emit('"')
        elif first in value.types and not value.is_anything:
            yield from self._nested(JSON, outermost=False)
            yield from cursor.expect(endings)
        else:
            text = yield from self._text_before(endings)
            word = _PYTHON_WORDS.get(text, text)
            self._emit(_quoted(text) if value.is_string(text) or not _is_json(word) else word)

    def _text_before(self, markers: tuple[str, ...]) -> Reading[str]:
        pieces: list[str] = []
        marker = yield from self._cursor.until(markers, pieces.append)
        self._cursor.take(len(marker))
        return self._marks.shown("".join(pieces))

    def _emit_escaped(self, text: str) -> None:
        self._emit(_quoted(self._marks.shown(text))[1:-1])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        json.dumps(json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return True


class TextEnded(Exception):
    """The reply was cut short in the middle of something."""


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def need(self, count: int = 1) -> Reading[str]:
        """The next characters, which stay unread."""
        while len(self.unread) < count:
            if self.ended:
                raise TextEnded
            yield
        return self.unread[:count]

    def peek(self, options: Sequence[str]) -> Reading[str | None]:
        """The longest option that comes next, which stays unread."""
        while True:
            fitting = [option for option in options if _agree(option, self.unread)]
            whole = [option for option in fitting if len(option) <= len(self.unread)]
            if self.ended or len(whole) == len(fitting):
                return max(whole, key=len, default=None)
            yield

    def expect(self, options: Sequence[str]) -> Reading[str]:
        if (found := (yield from self.peek(options))) is not None:
            self.take(len(found))
            return found
        if self.ended:
            raise TextEnded
        raise StillshapeError("The model wrote a tool call that its grammar should have ruled out.")

    def run_of(self, pattern: re.Pattern[str]) -> Reading[str]:
        """All the next characters of a class, once another has followed them."""
        taken = []
        while (yield from self.need()) and (found := pattern.match(self.unread)):
            taken.append(self.take(found.end()))
        return "".join(taken)

    def until(self, markers: tuple[str, ...], emit: Callable[[str], object]) -> Reading[str]:
        """Pass text on as it comes, up to the first marker, which stays unread."""
        while True:
            beginning = _first_characters(markers).search(self.unread)
            if text := self.take(beginning.start() if beginning else len(self.unread)):
                emit(text)
            if not beginning:
                yield from self.need()
            elif marker := (yield from self.peek(markers)):
                return marker
            else:
                emit(self.take(1))


def _agree(option: str, text: str) -> bool:
    """As far as both go."""
    if ID_CHARACTER in option:
        return all(wanted in (found, ID_CHARACTER) for wanted, found in zip(option, text, strict=False))
    return text.startswith(option) or option.startswith(text)


@functools.lru_cache(64)
def _first_characters(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(marker[0]) for marker in markers) or "(?!)")
