"""A file of prompts, run as one long batch."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.identity import first_release_identity
from stillshape.pipelines.commands.batch_lines import BatchSettings, Line, read_fields, read_prompt
from stillshape.pipelines.commands.batch_results import OWN_FIELDS, Fingerprints, Record
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.scheduling.requests import GenerationRequest

_FIRST_DEFAULT_LENGTH = 2048


class LineDigests:
    """Of a line together with the settings that its result depends on."""

    def __init__(self, settings: str) -> None:
        self._settings = self._first_settings = settings

    def of(self, line: Line) -> int:
        return _digest(self._settings, line)

    def of_all(self, lines: Iterable[Line]) -> Fingerprints:
        rows = ((line.number, self.of(line), _digest(self._first_settings, line)) for line in lines)
        return Fingerprints(*np.fromiter(rows, (np.uint64, 3)).T)


class Fingerprinter(LineDigests):
    """A digest of all that a line's answer depends on. The sequence's length can only cut an answer short."""

    def __init__(self, model: LoadedModel, settings: BatchSettings) -> None:
        identity, reads_data = model.identity(), settings.ambiguous_fields == "data"
        given = {name: value for name, value in sorted(model.defaults.items()) if value is not None}
        self._settings = json.dumps(
            [identity, model.generation_config, settings.as_chat, reads_data, given, settings.template]
        )
        # As version 0.1 wrote them. Resuming replaces those.
        usual = dataclasses.asdict(GenerationOptions())
        changed = {name: given[name] for name, value in usual.items() if given.get(name) not in (None, value)}
        length = model.chosen_length or min(model.manifest.max_positions, _FIRST_DEFAULT_LENGTH)
        first_identity = first_release_identity(model.folder) or identity
        self._first_settings = json.dumps([first_identity, settings.as_chat, length, changed])
        if reads_data or settings.template:
            self._first_settings = self._settings


def _digest(settings: str, line: Line) -> int:
    return int.from_bytes(hashlib.sha256(settings.encode() + line.content).digest()[:8])


def is_answer(record: Record) -> bool:
    return bool(record["generation"].get("finish_reason") != "capacity")


def beginnings(lines: Iterable[Line], settings: BatchSettings) -> Iterator[Record]:
    """The first two fields of each line's record. Of an error, only the start is known."""
    for line in lines:
        with contextlib.suppress(StillshapeError):
            yield {"line": 0} | dict(itertools.islice(read_fields(line, settings).copied.items(), 1))
    yield {"line": 0, "error": ""}


def answer_lines(model: LoadedModel, lines: Iterable[Line], settings: BatchSettings) -> Iterator[Record]:
    """A record for each line, in the order that they finish."""
    running: dict[GenerationRequest, Record] = {}

    def collect() -> Iterator[Record]:
        model.loop.run_until(lambda: any(request.finished for request in running))
        for request in [request for request in running if request.finished]:
            yield running.pop(request) | _outcome(request)

    for line in lines:
        record: Record = {"line": line.number}
        try:
            fields = read_fields(line, settings)
            record |= {name: value for name, value in fields.copied.items() if name not in OWN_FIELDS}
            prompt, keywords, is_chat = read_prompt(line, fields, settings)
            (request,) = model.prepare([prompt], keywords, as_chat=is_chat)
        except StillshapeError as error:
            yield record | {"error": str(error)}
            continue
        model.loop.submit(request)
        running[request] = record
        if len(running) >= model.capacity.slots:
            yield from collect()
    while running:
        yield from collect()


def _outcome(request: GenerationRequest) -> Record:
    """An answer that ran out of room is kept for the reader, and counts as failed."""
    if (generation := request.generation) is None:
        return {"error": str(request.error)}
    outcome: dict[str, object] = {"generation": dataclasses.asdict(generation)}
    if generation.finish_reason == "capacity":
        outcome["error"] = (
            f"The answer ran out of room after {len(generation.token_ids)} tokens. "
            "Raise --sequence-length, or give the line a max_new_tokens that fits."
        )
    return outcome
