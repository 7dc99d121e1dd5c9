"""A file of prompts, run as one long batch."""

import dataclasses
import difflib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.files import decode_text
from stillshape.pipelines.commands.batch_lines import Line
from stillshape.pipelines.commands.batch_results import Record
from stillshape.pipelines.opening.chats import read_chat_settings
from stillshape.pipelines.opening.loaded_model import LoadedModel
from stillshape.pipelines.options import SAMPLING_OPTIONS, GenerationOptions
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.prompts import is_chat

_DATA = ("choices", "regex")  # data sets have columns of these names, which must not bind the answer
_OPTIONS = [field.name for field in dataclasses.fields(GenerationOptions) if field.name not in _DATA]
_SERVER_LENGTHS = ("max_tokens", "max_completion_tokens")
_NOT_COPIED = [*_OPTIONS, *_SERVER_LENGTHS, "temperature"]
_RESERVED = ("line", "fingerprint", "generation", "error")


def fingerprints(model: LoadedModel, lines: Sequence[Line], as_chat: bool) -> dict[int, str]:
    """For each line, a digest of all that its answer depends on."""
    return _digests([model.identity(), as_chat], model, lines)


def fingerprints_by_name(model: LoadedModel, lines: Sequence[Line]) -> dict[int, str]:
    """As output files of format version 1's release have them. They cannot tell two models of one name apart."""
    return _digests([model.manifest.source, model.manifest.precision], model, lines)


def _digests(which_model: list[Any], model: LoadedModel, lines: Sequence[Line]) -> dict[int, str]:
    defaults = dataclasses.asdict(model.defaults).items()
    changed = {name: value for name, value in defaults if value != getattr(GenerationOptions, name)}
    settings = json.dumps([*which_model, model.capacity.sequence_length, changed])
    return {number: hashlib.sha256(settings.encode() + content).hexdigest()[:16] for number, content in lines}


def answer_lines(model: LoadedModel, lines: Sequence[Line], as_chat: bool) -> Iterator[Record]:
    """A record for each line, in the order that they finish."""
    running: dict[GenerationRequest, Record] = {}

    def collect() -> Iterator[Record]:
        model.loop.run_until(lambda: any(request.finished for request in running))
        for request in [request for request in running if request.finished]:
            generation = request.generation
            outcome = {"generation": dataclasses.asdict(generation)} if generation else {"error": str(request.error)}
            yield running.pop(request) | outcome

    for line in lines:
        record: Record = {"line": line.number}
        try:
            fields = _parse(line.content)
            record |= {name: fields[name] for name in fields if name not in (*_NOT_COPIED, *_RESERVED)}
            request = _request(model, fields, as_chat)
        except StillshapeError as error:
            yield record | {"error": str(error)}
            continue
        model.loop.submit(request)
        running[request] = record
        if len(running) >= model.capacity.slots:
            yield from collect()
    while running:
        yield from collect()


def _parse(content: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(decode_text(content, "The line"))
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise StillshapeError(f"Not valid JSON: {problem}. Each line holds one whole object.") from None
    if not isinstance(fields, dict | str):
        raise StillshapeError('A line must be an object such as {"prompt": "Once"}, or a string.')
    return {"prompt": fields} if isinstance(fields, str) else fields


def _request(model: LoadedModel, fields: dict[str, Any], as_chat: bool) -> GenerationRequest:
    # A table with empty cells is exported with nulls, and with its whole numbers as floats.
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }
    fields = _from_server_spellings(fields)
    for name in fields.keys() - _OPTIONS:
        if name in _RESERVED:
            raise StillshapeError(f"The field {name!r} would clash with the result's own. Rename it.")
        for meant in difflib.get_close_matches(name, _NOT_COPIED, 1, 0.85):
            raise StillshapeError(f"{name!r} is not an option. Did you mean {meant!r}?")
    if ("prompt" in fields) == ("messages" in fields):
        raise StillshapeError("A line needs either 'prompt' or 'messages'.")
    options = model.options_for({name: fields[name] for name in fields if name in _OPTIONS})
    if as_chat and "prompt" in fields:
        fields["messages"] = [{"role": "user", "content": fields["prompt"]}]
    if "messages" in fields or is_chat(fields["prompt"]):
        messages = fields["messages" if "messages" in fields else "prompt"]
        return model.request(model.chats.read(messages, read_chat_settings(fields), options), options)
    return model.request(model.prompts.read(fields["prompt"], options.room_needed), options)


def _from_server_spellings(fields: dict[str, Any]) -> dict[str, Any]:
    """A temperature of 0 is greedy whatever the filters and the seed, and any other samples."""
    ours = dict(fields)
    for name in _SERVER_LENGTHS:
        if name in ours and ours.setdefault("max_new_tokens", ours[name]) != ours.pop(name):
            raise StillshapeError(f"{name} and another limit on new tokens differ. Give one of them.")
    if "temperature" not in ours:
        return ours
    temperature = ours.pop("temperature")
    if clashing := [name for name in ("deterministic", "sampling_temperature") if name in ours]:
        raise StillshapeError(f"Give temperature or {clashing[0]}, not both.")
    if isinstance(temperature, bool) or not isinstance(temperature, int | float) or not temperature >= 0:
        raise StillshapeError(f"temperature must be a number of at least 0, not {repr(temperature)[:80]}.")
    if temperature:
        return ours | {"deterministic": False, "sampling_temperature": temperature}
    return {name: value for name, value in ours.items() if name not in SAMPLING_OPTIONS} | {"deterministic": True}
