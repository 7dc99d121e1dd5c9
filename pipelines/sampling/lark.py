"""Writing grammars in llguidance's dialect of Lark. Methods return expressions, which rules are made of."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stillshape.pipelines.sampling.response_format import GrammarError
from stillshape.pipelines.text.reply.formats import ID_CHARACTER
from stillshape.pipelines.text.reply.marks import Marks

# With free whitespace, small models write blank lines until they run out of tokens. A schema cannot loosen these.
JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": False,
    "coerce_one_of": False,
}
_ESCAPED = {"/": r"\/", "\n": r"\n", "\r": r"\r", r"\d": "[0-9]"}  # the compiler's \d has the digits of every script


class Lark:
    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """Matched as one regular expression, which is much the faster, and which may use & and ~."""
        return self._named("terminal", body)

    def marker(self, *spellings: str) -> str:
        """Any of these texts of a format, with its control tokens as tokens."""
        runs = (self.marks.split(self.marks.mark(text)) for text in spellings if text)
        written = [" ".join(f"<[{run}]>" if isinstance(run, int) else _with_ids(run) for run in each) for each in runs]
        return any_of(written) + "?" * ("" in spellings) if written else ""

    def json(self, schema: Mapping[str, Any], *, strict: bool = True) -> str:
        style = JSON_STYLE | {"lenient": not strict, "coerce_one_of": not strict}
        return self.rule("%json " + json.dumps({**schema, "x-guidance": style}))

    def _named(self, kind: str, body: str) -> str:
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.new_name().upper() if kind == "terminal" else self.new_name()
            self.define(name, body)
        return self._names[kind, body]


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    if re.sub(r"\\.", "", pattern, flags=re.DOTALL).endswith("\\"):
        raise GrammarError("A regular expression ends in a lone backslash.", "regex")
    escaped = re.sub(r"\\.|[/\n\r]", _escape, pattern, flags=re.DOTALL)
    return f"/(?:{escaped})/"


def _escape(found: re.Match[str]) -> str:
    is_line_end = found[0][-1] in "\n\r"
    return _ESCAPED.get(found[0][-1] if is_line_end else found[0], found[0])


def _with_ids(text: str) -> str:
    runs = filter(None, re.split(f"({ID_CHARACTER}+)", text))
    return " ".join(f"/[A-Za-z0-9]{{{len(run)}}}/" if ID_CHARACTER in run else literal(run) for run in runs)
