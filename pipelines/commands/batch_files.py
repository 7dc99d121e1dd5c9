"""A file of prompts, run as one long batch."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence

from stillshape.errors import StillshapeError
from stillshape.pipelines.commands.batch_lines import BatchSettings, Line, read_fields, read_prompt
from stillshape.pipelines.commands.batch_results import OWN_FIELDS, Record
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.scheduling.requests import GenerationRequest

_FIRST_DEFAULT_LENGTH = 2048


def fingerprints(model: LoadedModel, lines: Sequence[Line], settings: BatchSettings) -> dict[int, str]:
    """For each line, a digest of all that its answer depends on. The sequence's length can only cut an answer short."""
    given = {name: value for name, value in sorted(model.defaults.items()) if value is not None}
    reads_data = settings.ambiguous_fields == "data"
    return _digests([model.identity(), model.generation_config, settings.as_chat, reads_data, given], lines)


def first_fingerprints(model: LoadedModel, lines: Sequence[Line], settings: BatchSettings) -> dict[int, str]:
    """As version 0.1 wrote them. Resuming replaces them."""
    if settings.ambiguous_fields == "data":
        return {}
    usual = dataclasses.asdict(GenerationOptions())
    changed = {name: given for name, value in usual.items() if (given := model.defaults.get(name)) not in (None, value)}
    length = model.chosen_length or min(model.manifest.max_positions, _FIRST_DEFAULT_LENGTH)
    return _digests([model.identity(), settings.as_chat, length, changed], lines)


def _digests(settings: object, lines: Sequence[Line]) -> dict[int, str]:
    text = json.dumps(settings).encode()
    return {number: hashlib.sha256(text + content).hexdigest()[:16] for number, content in lines}


def beginnings(lines: Sequence[Line], settings: BatchSettings) -> Iterator[Record]:
    """The first two fields of each line's record. Of an error, only the start is known."""
    for line in lines:
        with contextlib.suppress(StillshapeError):
            yield {"line": 0} | dict(itertools.islice(read_fields(line, settings).copied.items(), 1))
    yield {"line": 0, "error": ""}


def answer_lines(model: LoadedModel, lines: Sequence[Line], settings: BatchSettings) -> Iterator[Record]:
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
            prompt, keywords, is_chat = read_prompt(fields, settings.as_chat)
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
