"""The one streaming parser: a reply's text in, its reasoning, content and calls out.

It reads text that is still arriving, so each reader is a generator, which yields when it needs more.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from stillshape.errors import StillshapeError
from stillshape.pipelines.chat.formats import (
    ID_CHARACTER,
    PYTHON,
    CallFormat,
    Elements,
    Literals,
    Marks,
    ReasoningFormat,
    Syntax,
    Tags,
)
from stillshape.pipelines.chat.schemas import Branch, Document, Schema, Unenforceable, type_of

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
# opening: it may yet reason. answer: it has reasoned, or may not. text: its content has begun.
Phase = Literal["opening", "reasoning", "answer", "text", "calls"]

_WORD = re.compile(r"[A-Za-z0-9.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_FINAL_CHANNEL = re.compile(r"(final[\s:]*)?(.*)", re.DOTALL)
_ESCAPE_LENGTHS = {"x": 4, "u": 6, "U": 10}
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
    is_bound: bool = False  # all of it is a call, or an answer that has a shape to keep

    def triggers(self, *, leading: bool) -> tuple[str, ...]:
        """What begins the calls. `leading`: before any text."""
        if (form := self.calls) is None or (self.is_bound and not leading):
            return ()
        bare = () if self.is_bound and form.opening else (*form.bare, *(form.bare_leading if leading else ()))
        named = (start + name + end for start in bare for name in self.tools for end in form.after_name)
        return self.marks.mark_all([*form.opening, *(form.leading if leading else ()), *named])


class Guide(Protocol):
    """What keeps a reply to its grammars."""

    def enter(self, phase: Phase, text: str) -> None:
        """`text` has arrived in the new phase already."""

    def accepts_calls(self, text: str, *, whole: bool) -> bool: ...


class ReplyParser:
    def __init__(self, plan: ReplyPlan, guide: Guide | None = None) -> None:
        self.phase = plan.start
        self.next_is_text = False  # the next token is a marker's, and stands where only its text can
        self._plan, self.marks, self._guide = plan, plan.marks, guide
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._space: list[str] = []  # held back: beside a marker it is markup, and otherwise it is text
        self._trims = False  # the next text follows a marker
        self._has_stopped = False  # the model itself ended the reply
        form = plan.reasoning or ReasoningFormat("", "")
        self._closing, self._header_end = plan.marks.mark_all([form.closing, form.header_end])
        self._openings = plan.marks.mark_all(filter(None, [form.opening, *form.other_openings]))
        self._skipped, self._header_starts = map(plan.marks.mark_all, (form.skipped, form.header_starts))
        self._leading, self._anywhere = plan.triggers(leading=True), plan.triggers(leading=False)
        self._reading = self._reply()

    def push(self, marked: str, *, last: bool = False, has_stopped: bool = False) -> list[Event]:
        self._cursor.unread += marked
        self._cursor.ended, self._has_stopped = last, has_stopped
        if self.phase == "calls":
            self._emit("markup", marked)
        with contextlib.suppress(TextEnded):
            next(self._reading, None)
        if last:
            self._emit("markup" if self._trims or self.phase == "reasoning" else "content", self._take_space())
        events, self._events = self._events, []
        return events

    def leads_to(self, marked: str) -> tuple[Phase, str] | None:
        """What the guide would hear if this came next and ended the reasoning or began the calls."""
        text = self._cursor.unread + marked
        if self.phase == "reasoning":
            found = [
                (start, marker) for marker in (self._closing, *self._header_starts) if (start := text.find(marker)) >= 0
            ]
            start, marker = min(found, default=(0, ""))
            return ("answer", text[start + len(marker) * (marker == self._closing) :]) if found else None
        if self.phase == "calls":
            return None
        if self.phase != "text" and text.lstrip().startswith(self._leading):
            return "calls", text.lstrip()
        starts = [start for trigger in self._anywhere if (start := text.find(trigger)) >= 0]
        return ("calls", text[min(starts) :]) if starts else None

    def _reply(self) -> Reading[None]:
        cursor, is_bound = self._cursor, self._plan.is_bound
        markers = (*(self._openings if self._skipped else ()), *self._skipped, *self._header_starts)
        # Slips: a closing with no opening, and a recipient that is none of the tools.
        strays = () if is_bound else tuple(filter(None, [self._closing, "to=" * bool(self._header_starts)]))
        is_in_message = False
        if self.phase == "reasoning":
            yield from self._reasoning()
        while True:
            marker = None
            if self.phase != "text" and not is_in_message:
                while (yield from cursor.need()).isspace():
                    self._space.append(cursor.take(1))
                marker = yield from cursor.peek(
                    (*(self._openings if self.phase == "opening" else ()), *markers, *self._leading, *strays)
                )
            if marker is None:
                self.phase = "text"
                marker = yield from cursor.until(() if is_bound else (*markers, *self._anywhere), self._content)
            self._emit("markup", self._take_space())
            if marker in self._leading:
                return (yield from self._calls())
            self._emit("markup", cursor.take(len(marker)))
            reasons = marker in self._openings
            is_in_message = bool(self._header_end) and marker.endswith(self._header_end) and not reasons
            self.phase = "answer"
            if marker in (*self._header_starts, "to="):
                header = yield from self._header(marker)
                reasons = header.endswith(self._header_end) and bool(re.search("analysis|to=(?!assistant)", header))
                is_in_message = header.endswith(self._header_end) and not reasons
            if reasons:
                self._enter("reasoning")
                yield from self._reasoning()
            elif marker == self._closing:
                self._trims = not self._skipped

    def _header(self, start: str) -> Reading[str]:
        """One that is damaged, or that has no meaning here. It is never part of the answer."""
        pieces: list[str] = []
        ends = (self._header_end, self._closing, *(() if start == "to=" else self._header_starts))
        try:
            if (yield from self._cursor.until(ends, pieces.append)) == self._header_end:
                pieces.append(self._cursor.take(len(self._header_end)))
        except TextEnded:  # the answer may have followed its channel's name at once
            name, answer = _FINAL_CHANNEL.fullmatch("".join(pieces)).groups("")  # type: ignore[union-attr]
            self._emit("markup", name)
            self._emit("content" if name and self._has_stopped else "markup", answer)
            raise
        self._emit("markup", "".join(pieces))
        return start + "".join(pieces)

    def _reasoning(self) -> Reading[None]:
        cursor, self._trims = self._cursor, True
        think = functools.partial(self._spaced, "reasoning")
        triggers = self._anywhere if self._guide and not self._header_starts else ()
        calls = ""
        while (
            not calls and (yield from cursor.until((self._closing, *self._header_starts, *triggers), think)) in triggers
        ):
            if not (calls := (yield from self._calls_in_reasoning())):
                think(cursor.take(1))
        closing = cursor.take(len(self._closing)) if cursor.unread.startswith(self._closing) else ""
        self._enter("answer")
        while calls and not (cursor.ended or cursor.unread.strip()):
            yield
        if calls and self._has_stopped and not cursor.unread.strip():  # nothing followed, so they were meant
            self._emit("markup", self._take_space() + calls + closing + cursor.unread)
            cursor.unread = calls.rstrip()
            yield from self._read_calls()
            raise TextEnded
        think(calls)
        self._emit("markup", self._take_space() + closing)
        self._trims = not self._plan.is_bound  # a bound answer may itself begin with a space
        while self._plan.is_bound and (yield from cursor.need()) == "\n":
            self._emit("markup", cursor.take(1))

    def _calls_in_reasoning(self) -> Reading[str]:
        """The rest of the reasoning, if that is whole calls. It is held back for as long as it may be."""
        assert self._guide
        cursor, checked = self._cursor, 0
        while not (cursor.ended or self._closing in cursor.unread):
            if len(cursor.unread) > 2 * checked:
                checked = len(cursor.unread)
                certain = cursor.unread[: -len(self._closing)].rstrip()  # the closing may have begun
                if not self._guide.accepts_calls(certain, whole=False):
                    return ""
            yield
        text = cursor.unread.partition(self._closing)[0]
        return cursor.take(len(text)) if self._guide.accepts_calls(text.rstrip(), whole=True) else ""

    def _calls(self) -> Reading[None]:
        self._emit("markup", self._cursor.unread)
        self._enter("calls")
        yield from self._read_calls()

    def _read_calls(self) -> Reading[None]:
        cursor, form, marked = self._cursor, self._plan.calls, self.marks.mark_all
        assert form
        names = {name + ending: name for ending in marked(form.after_name) for name in self._plan.tools}
        arguments = ArgumentReader(cursor, self.marks, lambda text: self._emit("arguments", text))
        bare = marked([*form.bare, *form.bare_leading])
        if (yield from cursor.expect([*marked([*form.opening, *form.leading]), *bare])) not in bare:
            yield from cursor.expect(marked(form.after_opening))
            yield from cursor.expect(marked(form.before_name))
        while True:
            name = names[(yield from cursor.expect([*names]))]
            self._emit("call", name)
            yield from cursor.expect(marked([form.before_arguments_of(name)]))
            yield from arguments.read(form.arguments, self._plan.tools[name])
            yield from cursor.expect(marked(form.after_arguments))
            self._events.append(Event("call end", ""))
            if not (separator := (yield from cursor.peek(marked(form.separator)))):
                return
            cursor.take(len(separator))
            yield from cursor.expect(marked(form.before_name))

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        if self._guide:
            self._guide.enter(phase, self._cursor.unread)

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

    def read(self, syntax: Syntax, schema: Schema) -> Reading[None]:
        if isinstance(syntax, Literals):
            return self._nested(syntax, syntax.assign)
        document = Document(schema, strict=False)
        shapes = [each for each in document.branches((schema,)) if "object" in each.types and each.constants is None]

        def branches_of(key: str) -> list[Branch]:
            return [branch for each in shapes for branch in document.branches(each.member(key))] or document.branches(
                ()
            )

        return (
            self._tags(syntax, shapes, branches_of) if isinstance(syntax, Tags) else self._elements(syntax, branches_of)
        )

    def _nested(self, syntax: Literals, outer_assign: str) -> Reading[None]:
        cursor, quotes = self._cursor, self._marks.mark_all(syntax.quotes)
        assigns: list[str] = []  # for each open bracket, what follows a key. A list has none
        comma, is_key = "", False
        while True:
            sign = yield from cursor.need()
            if sign in " \n\t":
                cursor.take(1)
            elif sign == ",":  # it is written only if something follows
                comma, is_key = cursor.take(1) + " ", bool(assigns[-1])
            elif sign in ")}]":
                self._emit("]" if cursor.take(1) == "]" else "}")
                assigns.pop()
                comma, is_key = "", False
                if not assigns:
                    return
            else:
                self._emit(comma)
                quote, comma = (yield from cursor.peek(quotes)), ""
                if quote:
                    yield from self._string(quote, syntax.escapes)
                if is_key:
                    bare, _ = yield from self._text_before((assigns[-1],))
                    self._emit(": " if quote else f"{_quoted(bare)}: ")
                    is_key = False
                elif not quote and sign in "({[":
                    self._emit("[" if cursor.take(1) == "[" else "{")
                    is_key = sign != "["
                    assigns.append(((not assigns and outer_assign) or ":") if is_key else "")
                elif not quote:
                    word = (yield from cursor.run_of(_WORD)) or (yield from cursor.expect(()))
                    self._emit(_PYTHON_WORDS.get(word, word))

    def _string(self, quote: str, escapes: bool) -> Reading[None]:
        cursor = self._cursor
        cursor.take(len(quote))
        self._emit('"')
        while (yield from cursor.until((quote, "\\") if escapes else (quote,), self._emit_escaped)) == "\\":
            letter = (yield from cursor.need(2))[1]
            escape = cursor.take(len((yield from cursor.need(_ESCAPE_LENGTHS.get(letter, 2)))))
            if letter == "u":  # it may be half of a pair
                self._emit(escape)
            else:  # as in Python, an unknown escape keeps its backslash
                self._emit_escaped(chr(int(escape[2:], 16)) if escape[2:] else _ESCAPES.get(letter, escape))
        cursor.take(len(quote))
        self._emit('"')

    def _tags(self, tags: Tags, shapes: list[Branch], branches_of: Callable[[str], list[Branch]]) -> Reading[None]:
        cursor = self._cursor
        closed, before_key, before_end = tags.endings
        before_end = self._marks.mark_all(each + tags.last for each in before_end)
        keys: list[str] = []
        ending = closed[0]
        self._emit("{")
        while ending not in before_end:
            if ending in closed:
                tag = yield from cursor.expect(
                    [space + tag for space in ("", "\n") for tag in (tags.before_key, tags.end)]
                )
                if tag.endswith(tags.end):
                    break
            key, _ = yield from self._text_before((tags.after_key,))
            yield from cursor.expect(("\n", ""))
            self._emit(f"{', ' if keys else ''}{_quoted(key)}: ")
            keys.append(key)
            endings = closed
            if len(shapes) == 1 and (shape := shapes[0].shape).is_tracked:  # as in the grammar
                endings += before_key if shape.others or shape.named.keys() - keys else ()
                endings += before_end if {*keys} >= {*shape.required} else ()
            ending = yield from self._tagged_value(branches_of(key), endings)
        self._emit("}")

    def _elements(self, tags: Elements, branches_of: Callable[[str], list[Branch]]) -> Reading[None]:
        before_key, after_key, closing, end = map(
            self._marks.mark_all, (tags.before_key, tags.after_key, [tags.closing], tags.end)
        )
        comma = ""
        self._emit("{")
        while (yield from self._cursor.expect([*before_key, *end])) in before_key:
            key, _ = yield from self._text_before(after_key)
            self._emit(f"{comma}{_quoted(key)}: ")
            yield from self._tagged_value(branches_of(key), closing)
            comma = ", "
        self._emit("}")

    def _tagged_value(self, branches: list[Branch], endings: tuple[str, ...]) -> Reading[str]:
        cursor = self._cursor
        types = {
            name
            for each in branches
            for name in (each.types if each.constants is None else map(type_of, each.constants))
        }
        if types == {"string"}:
            self._emit('"')
            yield from cursor.until(endings, self._emit_escaped)
            ending = yield from cursor.expect(endings)
            self._emit('"')
        elif "string" not in types and (yield from cursor.need()) in "[{":
            yield from self._nested(PYTHON, "")
            ending = yield from cursor.expect(endings)
        else:
            text, ending = yield from self._text_before(endings)
            self._emit(json.dumps(_meaning(text, branches, types), ensure_ascii=False))
        return ending

    def _text_before(self, markers: tuple[str, ...]) -> Reading[tuple[str, str]]:
        pieces: list[str] = []
        marker = yield from self._cursor.until(markers, pieces.append)
        return self._marks.shown("".join(pieces)), self._cursor.take(len(marker))

    def _emit_escaped(self, text: str) -> None:
        self._emit(_quoted(self._marks.shown(text))[1:-1])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _meaning(text: str, branches: list[Branch], types: set[str]) -> Any:
    """Raw text is a string, unless it spells another value that the schema allows."""
    if text != text.strip() or any(text in (branch.constants or ()) for branch in branches):
        return text
    try:
        try:
            value = json.loads(_PYTHON_WORDS.get(text, text))
        except ValueError:
            value = ast.literal_eval(text) if text.startswith(("[", "{")) else text
        if isinstance(value, str) or json.loads(json.dumps(value, allow_nan=False)) != value:
            return text
        if "string" not in types:
            return value
        # An integer is never written with a point, unless the schema lists it so.
        has_floats = "number" in types or any(type(item) is float for each in branches for item in each.constants or ())
        is_allowed = any(branch.allows(value) for branch in branches) and (has_floats or type(value) is not float)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, Unenforceable):
        return text
    return value if is_allowed else text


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
