"""A table of texts, embedded as one long batch."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.pipelines.commands.batch_files import LineDigests
from stillshape.pipelines.commands.batch_lines import Line, as_data, parse_line
from stillshape.pipelines.commands.batch_results import Record
from stillshape.pipelines.commands.tables import RowTemplate
from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder

VECTOR_FIELD = "embedding"
CUT_FIELD = "truncated_at"  # the tokens that a text was cut to, if it was
OWN_FIELDS = ("line", "fingerprint", VECTOR_FIELD, CUT_FIELD, "error")
_ROWS_AT_ONCE = 64


class EmbeddingSettings(NamedTuple):
    template: RowTemplate | None  # with none, a JSON line's text is its "text" or its "prompt"
    prompt_name: str | None = None
    dimensions: int | None = None
    truncate: bool = False


def fingerprinter(model: LoadedEncoder, settings: EmbeddingSettings) -> LineDigests:
    """`truncate` and the length change only the rows that were cut, and those are marked."""
    model.prepare_texts([], settings.prompt_name, settings.dimensions, settings.truncate)  # refuses a bad option
    return LineDigests(json.dumps([model.identity(), settings.template, settings.prompt_name, settings.dimensions]))


def is_current(model: LoadedEncoder, settings: EmbeddingSettings, record: Record) -> bool:
    """Whether a record's vector is the one that this run would give."""
    return bool(record[VECTOR_FIELD]) and record.get(CUT_FIELD) in (
        None,
        settings.truncate and model.settings.sequence_length,
    )


def beginnings(lines: Iterable[Line]) -> Iterator[Record]:
    """How a record may begin."""
    yield from ({"line": 0, name: ""} for name in ("error", "fingerprint", VECTOR_FIELD))
    for line in lines:
        with contextlib.suppress(StillshapeError):
            yield {"line": 0} | dict(itertools.islice(as_data(parse_line(line.content), OWN_FIELDS).items(), 1))


def as_numbers(vector: Floats) -> list[float]:
    """Each in the fewest digits that give the same float32."""
    return list(map(float, vector.astype(str)))


def embed_lines(
    model: LoadedEncoder, lines: Iterable[Line], settings: EmbeddingSettings, spell: Callable[[Floats], object]
) -> Iterator[Record]:
    """A record for each line. A row that cannot be embedded spoils no other."""
    remaining = iter(lines)
    while chunk := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        records, texts = [], []
        for line in chunk:
            record: Record = {"line": line.number}
            try:
                record |= as_data(fields := parse_line(line.content), OWN_FIELDS)
                texts.append(_text_of(fields, settings.template))
                records.append(record)
            except StillshapeError as error:
                yield record | {"error": str(error)}
        for record, outcome in zip(records, _embed(model, texts, settings, spell), strict=True):
            yield record | outcome


def _text_of(fields: Record, template: RowTemplate | None) -> str:
    usual = RowTemplate(["", ""], ["prompt" if "prompt" in fields and "text" not in fields else "text"])
    return "".join((template or usual).fill(fields))


def _embed(
    model: LoadedEncoder, texts: list[str], settings: EmbeddingSettings, spell: Callable[[Floats], object]
) -> list[Record]:
    try:
        request = model.prepare_texts(texts, settings.prompt_name, settings.dimensions, settings.truncate)
    except StillshapeError as error:
        if len(texts) == 1:
            return [{"error": str(error).replace("Text 0", "The text", 1).replace("set truncate", "add --truncate")}]
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return [record for half in halves for record in _embed(model, half, settings, spell)]
    records: list[Record] = [{VECTOR_FIELD: spell(vector)} for vector in model.complete(request)]
    for index in request.texts.truncated:
        records[index][CUT_FIELD] = model.settings.sequence_length
    return records
