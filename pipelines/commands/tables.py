"""Tables of text: reading CSV, TSV and Parquet a row at a time, and making a text from a row's cells."""

import base64
import csv
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stillshape.console import notice
from stillshape.errors import StillshapeError, install_hint
from stillshape.files import open_text, read_bytes

Row = dict[str, Any]
Rows = Callable[[], Iterator[Row]]  # each call reads the file again

MOST_CELL_CHARACTERS = 1 << 24
_MOST_TITLE_ROWS = 20
_PARQUET_ROWS = 256  # read at once
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_SLOT = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")
_USUAL_COLUMNS = ("prompt", "text")


class RowTemplate(NamedTuple):
    """Its own texts, with a column between each two."""

    texts: Sequence[str]
    columns: Sequence[str]

    @classmethod
    def read(cls, column: str | None, template: str | None) -> "RowTemplate | None":
        if column is not None and template is not None:
            raise StillshapeError("Give --column or --template, not both.")
        if template is None:
            return None if column is None else cls(["", ""], [column])
        texts, columns = [""], list[str]()
        for index, piece in enumerate(_SLOT.split(template)):
            if index % 2 and piece not in ("{{", "}}"):
                texts, columns = [*texts, ""], [*columns, piece[1:-1]]
            else:
                texts[-1] += piece[0] if index % 2 else piece
        if not columns:
            raise StillshapeError("--template names no column. Write one in braces, as in 'Review: {text}'.")
        if "\\n" in template:
            notice("\\n in --template is taken as those two characters. For a line break, type one inside the quotes.")
        return cls(texts, columns)

    def cells(self, row: Mapping[str, Any]) -> list[Any]:
        return [row[_find_column(name, row, "The line")] for name in self.columns]

    def fill(self, row: Mapping[str, Any]) -> list[str]:
        """Its own texts and the row's cells, in turn."""
        cells = [_as_text(cell) for cell in self.cells(row)]
        if not any(cell.strip() for cell in cells):
            raise StillshapeError(f"There is no text under {' or '.join(map(repr, dict.fromkeys(self.columns)))}.")
        return [*itertools.chain.from_iterable(zip(self.texts, cells, strict=False)), self.texts[-1]]


def is_table(path: Path, name: Path, *, names_columns: bool) -> bool:
    """Otherwise it is JSON. `name` is what the user called the file, which may have been a pipe."""
    if read_bytes(path, 4) in _WORKBOOKS:
        raise StillshapeError(f"{name} is a workbook or an archive. Save its table as CSV UTF-8.")
    if read_bytes(path, 4) == b"PAR1":
        return True
    with open_text(path, "replace") as file:
        opening = file.read(1024).lstrip()
    if name.suffix.lower() in _TEXT_SUFFIXES:
        return not opening.startswith('{"')
    return names_columns and not opening.startswith(("{", "["))


def open_table(path: Path, name: Path, template: RowTemplate | None) -> tuple[Rows, RowTemplate]:
    """With no template, the text is in a column of a usual name. All of a text file is checked here."""
    wanted = [template] if template else [RowTemplate(["", ""], [column]) for column in _USUAL_COLUMNS]
    if read_bytes(path, 4) != b"PAR1":
        return _open_delimited(path, name, wanted)
    header = open_parquet(path, name).schema_arrow.names
    if (found := _first_fitting(wanted, header)) is None:
        raise _no_such_column(name, wanted, header)
    return functools.partial(_parquet_rows, path, name, _distinct(header, found, name)), found


class _Dialect(NamedTuple):
    delimiter: str
    quoting: Any = csv.QUOTE_MINIMAL
    skipinitialspace: bool = False


# The header has to hold the columns that were named, and every row has to fit it. So nothing is guessed.
# The unit separator stands for none, in a table of one column.
_DIALECTS = *map(_Dialect, ",;\t|\x1f"), _Dialect("\t", csv.QUOTE_NONE)


def _open_delimited(path: Path, name: Path, wanted: list[RowTemplate]) -> tuple[Rows, RowTemplate]:
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    headed: list[tuple[_Dialect, int, list[str], RowTemplate]] = []
    seen: list[list[str]] = []
    for dialect in _DIALECTS:
        try:
            for index, (_, cells) in enumerate(itertools.islice(_records(path, name, dialect), _MOST_TITLE_ROWS)):
                seen += [] if index else [cells]
                if template := _first_fitting(wanted, cells):
                    is_spaced = all(cell.startswith(" ") for cell in cells[1:]) and len(cells) > 1
                    headed.append((dialect._replace(skipinitialspace=is_spaced), index, cells, template))
                    break
        except _Misfit:
            continue
    if not headed:
        raise _no_such_column(name, wanted, max(seen, key=len, default=[]))
    # A dialect that finds fewer columns, or finds them later, has only met the name in a cell.
    best = min((titles, -len(header)) for _, titles, header, _ in headed)
    misfits = []
    for dialect, titles, header, template in (each for each in headed if (each[1], -len(each[2])) == best):
        if dialect.quoting == csv.QUOTE_NONE and len(header) == 1 and name.suffix.lower() == ".csv":
            continue  # there a quote that does not close is damage
        rows = functools.partial(_delimited_rows, path, name, dialect, titles, _distinct(header, template, name))
        try:
            sum(1 for _ in rows())
        except _Misfit as misfit:
            misfits.append(misfit)
            continue
        if titles:
            notice(f"{name}: its header is taken to be row {titles + 1} of those that are not empty")
        return rows, template
    raise misfits[0]


class _Misfit(StillshapeError):
    """The file is no table in this dialect."""


def _records(path: Path, name: Path, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the number of its first line."""
    with open_text(path) as file:
        reader, line = csv.reader(file, strict=True, **dialect._asdict()), 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, [cell.replace("\r\n", "\n") for cell in cells]
                line = reader.line_num + 1
        except csv.Error as error:
            raise _Misfit(f"{name}, line {line}: {error}. A quote may be stray, or not closed.") from None
        except UnicodeDecodeError:
            raise StillshapeError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None


def _delimited_rows(path: Path, name: Path, dialect: _Dialect, titles: int, columns: list[str]) -> Iterator[Row]:
    records = itertools.islice(_records(path, name, dialect), titles, None)
    _, header = next(records)
    for line, cells in records:
        if any(map(str.strip, cells[len(columns) :])) or len(cells) > len(columns) == 1:
            raise _Misfit(
                f"{name}, line {line} has {len(cells)} cells, and its header has {len(columns)}. "
                f"Put quotes around a cell that holds {dialect.delimiter!r}."
            )
        if len(columns) == 1 or [cell.lstrip("\ufeff") for cell in cells] != header:  # files may have been joined
            yield dict(itertools.zip_longest(columns, cells[: len(columns)], fillvalue=""))


def require_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise StillshapeError(f"Parquet needs pyarrow. {install_hint('tables')}.") from None
    return pyarrow


def open_parquet(path: Path, name: Path) -> Any:
    pyarrow = require_pyarrow()
    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise StillshapeError(f"{name} is truncated or damaged: {error}") from None


def _parquet_rows(path: Path, name: Path, columns: list[str]) -> Iterator[Row]:
    with open_parquet(path, name) as file:
        try:
            for batch in file.iter_batches(_PARQUET_ROWS, use_threads=False):
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    yield dict(zip(columns, map(_as_json, cells), strict=True))
        except (OSError, ValueError) as error:  # pyarrow's own derive from these
            raise StillshapeError(f"{name} is truncated or damaged: {error}") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | float | None) else str(value)


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else json.dumps(cell, ensure_ascii=False)


def _plain(name: str) -> str:
    return " ".join(name.casefold().split())


def _matches(name: str, header: Collection[str]) -> list[str]:
    """Its exact spelling, or else any that differs in case or spaces."""
    return [each for each in header if each == name] or [each for each in header if _plain(each) == _plain(name)]


def _find_column(name: str, header: Collection[str], holder: object) -> str:
    if len(found := _matches(name, header)) != 1:
        raise StillshapeError(f"{holder} has {len(found) or 'no'} column{'s' * bool(found)} named {name[:80]!r}.")
    return found[0]


def _first_fitting(wanted: list[RowTemplate], header: list[str]) -> RowTemplate | None:
    return next((each for each in wanted if all(_matches(column, header) for column in each.columns)), None)


def _distinct(header: list[str], template: RowTemplate, name: Path) -> list[str]:
    """A name for each column. One that has none, or another's, is named by its place."""
    for column in template.columns:
        _find_column(column, header, name)
    names = [each.strip() for each in header]
    counts = Counter(names)
    return [
        each if each and counts[each] == 1 else f"{each} (column {place})".strip()
        for place, each in enumerate(names, 1)
    ]


def _no_such_column(name: Path, wanted: list[RowTemplate], header: list[str]) -> StillshapeError:
    if not header:
        return StillshapeError(f"{name} holds no table.")
    missing = next((column for column in wanted[0].columns if not _matches(column, header)), wanted[0].columns[0])
    remedy = "Name the one that holds the text with --column, or several with --template."
    if len(wanted) == 1:
        remedy = "A table needs a header. In a template, double a brace that is only text."
    shown = ", ".join(repr(each[:40]) for each in header[:20])
    return StillshapeError(f"{name} has no column {missing[:80]!r}. Its first row is {shown}. {remedy}")
