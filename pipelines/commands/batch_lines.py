"""A batch's input: cutting it into lines, and telling each line's options from its data."""

import contextlib
import difflib
import functools
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stillshape.errors import StillshapeError
from stillshape.files import decode_text, open_text, read_bytes
from stillshape.pipelines.commands.batch_results import OWN_FIELDS
from stillshape.pipelines.commands.tables import Rows, RowTemplate, is_table, open_table
from stillshape.pipelines.options import CHAT_KEYWORDS, OPTION_NAMES
from stillshape.pipelines.text.prompts import Filled, is_chat

_SPACE = re.compile(r"\s*")
_PROMPTS = ("prompt", "messages")
_TEMPLATE_INPUTS = (*CHAT_KEYWORDS, "system")  # copied too, as part of the prompt
_AMBIGUOUS = ("temperature", "stop", "seed", "system")  # data sets have such columns
# Columns of these names are commoner still, so they are options only under "options".
_USUALLY_DATA = ("choices", "regex", "task", "context", "config", "tokenizer", "scheduler", "executor", "batch_size")
# Other programs' options.
_NOT_OPTIONS = ("n", "best_of", "echo", "suffix", "top_logprobs", "system_prompt", "instructions", "num_predict")
_OPTIONS = [name for name in OPTION_NAMES if name not in _USUALLY_DATA]


class BatchSettings(NamedTuple):
    as_chat: bool = False
    ambiguous_fields: Literal["options", "data"] | None = None
    template: RowTemplate | None = None  # with one, every field is data


class Line(NamedTuple):
    number: int  # in the file, or among a document's items
    content: bytes  # UTF-8, if it is text at all


class Fields(NamedTuple):
    copied: dict[str, Any]  # to the result
    keywords: dict[str, Any]
    data: list[str]  # the names of those that are only copied
    ambiguous: list[str]  # the names of keywords that could be data too


Lines = Callable[[], Iterator[Line]]  # each call reads the file again, so that none of it need be kept


@contextlib.contextmanager
def open_lines(name: Path, template: RowTemplate | None) -> Iterator[tuple[Lines, RowTemplate | None]]:
    """The lines that are not blank, and the template, which a table always has."""
    with contextlib.ExitStack() as stack:
        path = name
        if name.exists() and not (name.is_file() or name.is_dir()):  # a pipe can be read only once
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "input")
            with name.open("rb") as pipe, path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        if is_table(path, name, names_columns=template is not None):
            rows, template = open_table(path, name, template)
            lines: Lines = functools.partial(_as_lines, rows)
        elif _is_json_lines(path, name):
            lines = functools.partial(_json_lines, path)
        else:
            items = _read_document(decode_text(read_bytes(path), name, "surrogateescape"), name) or []
            lines = functools.partial(_as_lines, lambda: iter(items))
        if next(lines(), None) is None:
            raise StillshapeError(f"{name} holds no prompts.")
        yield lines, template


def _as_lines(rows: Rows) -> Iterator[Line]:
    return (Line(number, json.dumps(row).encode()) for number, row in enumerate(rows(), 1))


def _json_lines(path: Path) -> Iterator[Line]:
    """Each is parsed later, so that one damaged line spoils no other."""
    try:
        with open_text(path, "surrogateescape") as file:
            for number, text in enumerate(file, 1):  # files that were joined have a byte order mark at each seam
                if content := text.removeprefix("\ufeff").encode(errors="surrogateescape").strip():
                    yield Line(number, content)
    except UnicodeError:
        raise StillshapeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _is_json_lines(path: Path, name: Path) -> bool:
    """Its first two lines tell."""
    opening = b"\n".join(line.content for line in itertools.islice(_json_lines(path), 2))
    try:
        return _read_document(opening.decode(errors="surrogateescape"), name) is None
    except StillshapeError:
        return False


def _read_document(text: str, path: Path) -> list[Any] | None:
    """The items of one array, or of objects that follow one another as jq prints them. None for JSON Lines."""
    first_line = re.match(r"\s*[^\r\n]*\s*", text)
    second_line = first_line.end() if first_line else 0
    values = _values_in(text)
    try:
        first, end = next(values, (None, 0))
        if end <= second_line and not (isinstance(first, list) and second_line == len(text)):
            return None
        items = [first, *(value for value, _ in values)]
    except (ValueError, RecursionError) as error:
        if getattr(error, "pos", 0) <= second_line and not (text.lstrip().startswith("[") and second_line == len(text)):
            return None  # only the first line is at fault
        raise StillshapeError(
            f"{path} is a JSON document rather than JSON Lines, and it is not valid: {error}."
        ) from None
    return first if len(items) == 1 and isinstance(first, list) else items


def _values_in(text: str) -> Iterator[tuple[Any, int]]:
    end, decoder = 0, json.JSONDecoder()
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        value, end = decoder.raw_decode(text, space.end())
        yield value, end


def read_fields(line: Line, settings: BatchSettings) -> Fields:
    """A line that has "options" has all its options there. Null, as in a table's empty cell, counts as absent."""
    fields = parse_line(line.content)
    if settings.template:
        return Fields(as_data(fields, OWN_FIELDS), {}, [], [])
    nested = fields.get("options")
    # In a data set, that name may hold a question's answers.
    if isinstance(nested, dict) and (not nested or any(map(_could_be_option, nested))):
        keywords, fields = nested, {name: value for name, value in fields.items() if name != "options"}
        keywords = {name: fields[name] for name in CHAT_KEYWORDS if name in fields} | keywords
        unused = [name for name in fields if name not in (*_PROMPTS, *CHAT_KEYWORDS)]
        return Fields(fields, {name: value for name, value in keywords.items() if value is not None}, unused, [])
    given = {name: value for name, value in fields.items() if value is not None}
    known = {*_OPTIONS, *_TEMPLATE_INPUTS} - {*(_AMBIGUOUS if settings.ambiguous_fields == "data" else ())}
    data = [name for name in given if name not in known and name not in _PROMPTS]
    ambiguous = [name for name in _AMBIGUOUS if name in given and data and settings.ambiguous_fields is None]
    copied = {name: value for name, value in fields.items() if name not in known or name in _TEMPLATE_INPUTS}
    keywords = {name: value for name, value in given.items() if name in known}
    # A misspelt option is passed on, for the table of options to refuse with the right spelling.
    keywords |= {name: given[name] for name in data if name not in _AMBIGUOUS and _resembles_option(name)}
    return Fields(copied, keywords, data, ambiguous)


def as_data(fields: dict[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """A row's fields, with those renamed whose names the result has for its own."""
    return {f"input.{name}" if name in taken else name: value for name, value in fields.items()}


def read_prompt(line: Line, fields: Fields, settings: BatchSettings) -> tuple[Any, dict[str, Any], bool]:
    """The prompt, its keywords, and whether it is a chat."""
    as_chat = settings.as_chat
    if template := settings.template:
        row = parse_line(line.content)
        if template.texts == ["", ""] and is_chat(messages := template.cells(row)[0]):
            return messages, {}, True
        parts = template.fill(row)
        return [{"role": "user", "content": "".join(parts)}] if as_chat else Filled(parts), {}, as_chat
    given, keywords = {name: value for name, value in fields.copied.items() if value is not None}, dict(fields.keywords)
    if clash := next((name for name in OWN_FIELDS if name in given), None):
        raise StillshapeError(f"The field {clash!r} would clash with the result's own. Rename it.")
    if ("prompt" in given) == ("messages" in given):
        raise StillshapeError("A line needs either 'prompt' or 'messages'.")
    prompt = given.get("messages", given.get("prompt"))
    if as_chat and "prompt" in given:
        prompt = [{"role": "user", "content": prompt}]
    has_messages = as_chat or "messages" in given or is_chat(prompt)
    if (system := keywords.pop("system", None)) is not None:
        if not (has_messages and isinstance(prompt, list)):
            raise StillshapeError("system goes with a chat: give 'messages', or add --chat.")
        prompt = [{"role": "system", "content": system}, *prompt]
    return prompt, keywords, has_messages


def check_fields(path: Path, lines: Iterable[Line], settings: BatchSettings) -> list[str]:
    """Refuses a field that could be an option or data. Returns those that look like options and are taken as data."""
    ignored: dict[str, None] = {}
    for line in lines:
        try:
            fields = read_fields(line, settings)
        except StillshapeError:  # it is reported when its turn comes
            continue
        if fields.ambiguous:
            raise StillshapeError(
                f"{path}, line {line.number}: {fields.ambiguous[0]!r} is ambiguous beside the column "
                f"{fields.data[0][:80]!r}: it could be an option, or data. Nothing was run. Say which with "
                '--ambiguous-fields options or --ambiguous-fields data, or put each line\'s options under "options".'
            )
        ignored |= dict.fromkeys(name for name in fields.data if name in ("choices", "regex", *_NOT_OPTIONS))
    return [*ignored]


def parse_line(content: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(decode_text(content, "The line"))
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise StillshapeError(f"Not valid JSON: {problem}. Each line holds one whole object.") from None
    if not isinstance(fields, dict | str):
        raise StillshapeError('A line must be an object such as {"prompt": "Once"}, or a string.')
    return {"prompt": fields} if isinstance(fields, str) else fields


def _could_be_option(name: str) -> bool:
    return name in (*OPTION_NAMES, *_TEMPLATE_INPUTS, *_NOT_OPTIONS) or _resembles_option(name)


@functools.lru_cache(1024)
def _resembles_option(name: str) -> bool:
    return bool(difflib.get_close_matches(name, _OPTIONS, 1, 0.85))
