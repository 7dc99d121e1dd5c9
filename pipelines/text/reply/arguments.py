"""A call's arguments, in any format, rewritten as JSON while they arrive."""

import json
import re
from collections.abc import Callable

from stillshape.pipelines.text.reply.cursor import Cursor, Reading
from stillshape.pipelines.text.reply.formats import JSON, Literals, Tags
from stillshape.pipelines.text.reply.marks import Marks
from stillshape.pipelines.text.reply.schemas import Schema, TaggedValue, tagged_shape

_WORD = re.compile(r"[A-Za-z0-9.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{each: each for each in "\\/'\""}}


class ArgumentReader:
    def __init__(self, cursor: Cursor, marks: Marks, emit: Callable[[str], None]) -> None:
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
