"""The one table of generation options, with their ranges and spellings. Python, files and routes all read it."""

import json
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from stillshape.errors import StillshapeError, blaming, check_choice, check_integer
from stillshape.pipelines.text.tokenizer import check_text

MOST_CHOICES = 1024
MOST_CHOICES_CHARACTERS = 1 << 16
MOST_REGEX_CHARACTERS = 1 << 12
MOST_SALT_CHARACTERS = 1 << 10
MOST_SCHEMA_DEPTH = 32  # levels of JSON nesting
MOST_SCHEMA_BYTES = 1 << 16

_FILTERS = ("sampling_temperature", "top_k", "top_p", "min_p", "seed")  # these act only on a call that samples
_LENGTHS = ("num_tokens_to_generate", "max_new_tokens")
_ANSWER_SHAPES = ("response_format", "choices", "regex")
_MODEL_SETTINGS = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_SCHEMA_FIELDS = ("schema", "name", "description", "strict")


class Options(TypedDict, total=False):
    """The generation options, as keywords. None means the default."""

    deterministic: bool | None
    sampling_temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    num_tokens_to_generate: int | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    response_format: Mapping[str, Any] | None
    choices: Sequence[str] | None
    regex: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    speculate: bool | None
    reuse_prefix: bool | None
    cache_salt: str | None


class ChatOptions(Options, total=False):
    """Those, and the keywords that only a conversation takes."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    reasoning_effort: str | None
    reasoning_budget: int | None


CHAT_KEYWORDS = tuple(name for name in ChatOptions.__annotations__ if name not in Options.__annotations__)


@dataclass(frozen=True)
class GenerationOptions:
    deterministic: bool = True
    sampling_temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    num_tokens_to_generate: int | None = None
    max_new_tokens: int | None = None
    stop: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    response_format: Mapping[str, Any] | None = None  # once read: the JSON schema itself
    logprobs: int | None = None  # how many of the likeliest tokens to report
    prompt_logprobs: int | None = None
    speculate: bool = False
    reuse_prefix: bool = False
    choices: tuple[str, ...] | None = None
    regex: str | None = None
    cache_salt: str | None = None

    @property
    def answer_option(self) -> str | None:
        """The name of the option that gives the answer its shape, if one does."""
        return next((name for name in _ANSWER_SHAPES if getattr(self, name) is not None), None)

    @property
    def room_needed(self) -> int:
        """Positions that a prompt must leave free."""
        return self.num_tokens_to_generate or (0 if self.max_new_tokens == 0 else 1)


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values under the names of `GenerationOptions`, from any of their spellings. None stays None."""
    read: dict[str, Any] = {}
    spelled: dict[str, str] = {}

    def put(option: str, value: object, name: str) -> None:
        if read.get(option) is None:
            read[option], spelled[option] = value, name
        elif value is not None and value != read[option]:
            raise StillshapeError(f"{spelled[option]} and {name} differ. Give one of them.", spelled[option])

    for name, value in given.items():
        with blaming(name):
            if name in CHAT_KEYWORDS:
                raise StillshapeError(f"{name} goes with messages: give it to the call that has them.")
            if name in _UNSUPPORTED:
                neutral, advice = _UNSUPPORTED[name]
                if not (neutral is ... or value is None or value in neutral):
                    raise StillshapeError(f"{name} is another library's, and works differently here. {advice}")
                continue
            option, check = _SPELLINGS[check_choice("option", name, _SPELLINGS)]
            put(option, None if value is None else check(name, value), name)
    if (temperature := read.pop("temperature", None)) is not None:
        put("deterministic", temperature == 0, "temperature")
        put("sampling_temperature", temperature or None, "temperature")
        if temperature == 0:  # the likeliest token wins, whatever the filters and the seed
            read |= dict.fromkeys(_FILTERS)
    if read.pop("ignore_eos", None):
        if read.get("max_new_tokens") is None:
            raise StillshapeError("ignore_eos needs max_tokens.", "ignore_eos")
        if read["max_new_tokens"]:
            put("num_tokens_to_generate", read.pop("max_new_tokens"), "ignore_eos")
    for rivals in _LENGTHS, _ANSWER_SHAPES:
        chosen = [option for option in rivals if read.get(option) is not None]
        if len(chosen) > 1:
            raise StillshapeError(f"Give {chosen[0]} or {chosen[1]}, not both.", chosen[1])
        if chosen:  # it replaces its rivals among the defaults
            read = dict.fromkeys(rivals) | read
    return read


def combine_options(
    model_settings: Mapping[str, Any], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> GenerationOptions:
    """A call's options over the defaults, both as read. If it samples, generation_config.json fills in the rest."""
    chosen = {name: value for name, value in {**defaults, **given}.items() if value is not None}
    if chosen.get("deterministic", True):
        if ignored := [name for name in _FILTERS if given.get(name) is not None]:
            raise StillshapeError(
                f"{', '.join(ignored)} would have no effect while deterministic is True. "
                "Pass deterministic=False to sample."
            )
    else:
        chosen |= _from_the_model(model_settings, chosen)
    options = GenerationOptions(**chosen)
    if (shape := options.answer_option) and options.num_tokens_to_generate:
        raise StillshapeError(f"{shape} decides where the text ends, so its length cannot be exact as well.", shape)
    return options


def _from_the_model(settings: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    wanted = {name: settings.get(name) for name in _MODEL_SETTINGS if name not in chosen}
    if "sampling_temperature" not in chosen:
        temperature = settings.get("temperature")
        wanted |= {"deterministic": True} if temperature == 0 else {"sampling_temperature": temperature}
    try:
        return {name: value for name, value in read_options(wanted).items() if value is not None}
    except StillshapeError as error:
        remedy = "Give that option yourself, or correct the file."
        raise StillshapeError(f"In the model's generation_config.json, {error} {remedy}", error.option) from None


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise StillshapeError(f"{name} must be True or False, not {value!r}.")
    return value


def _number(holds: Callable[[float], bool], wanted: str) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and abs(value) < 1e300 and math.isfinite(value) and holds(value)):
            raise StillshapeError(f"{name} must be a number {wanted}, not {value!r}.")
        return float(value)

    return check


def _integer(minimum: int) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        is_whole = isinstance(value, float) and value.is_integer()  # JSON and tables have one kind of number
        return check_integer(name, int(value) if is_whole else value, minimum)

    return check


_natural = _integer(0)


def _token_limit(name: str, value: object) -> int | None:
    """0 only reads the prompt, and llama.cpp's -1 is no limit."""
    return None if (limit := _integer(-1)(name, value)) == -1 else limit


def _seed(name: str, value: object) -> int | None:
    """llama.cpp's -1 asks for a new one."""
    if (seed := _integer(-(2**63))(name, value)) >= 2**64:
        raise StillshapeError(f"{name} must be below 2**64.")
    return None if seed == -1 else seed % 2**64


def _top_count(name: str, value: object) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return _natural(name, value)


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(text, str) and text for text in strings):
        raise StillshapeError(f"{name} must be a string or a list of strings, none empty, not {value!r}.")
    return tuple(strings)


def _text(most: int) -> Callable[[str, object], str]:
    def check(name: str, value: object) -> str:
        if not (isinstance(value, str) and 0 < len(value) <= most):
            raise StillshapeError(f"{name} must be a string of 1 to {most} characters, not {repr(value)[:80]}.")
        return check_text(value)

    return check


def _choices(name: str, value: object) -> tuple[str, ...]:
    if not (isinstance(value, list | tuple) and value and all(isinstance(text, str) and text for text in value)):
        raise StillshapeError(f"{name} must be a list of strings, none empty, not {repr(value)[:80]}.")
    if len(value) > MOST_CHOICES or sum(map(len, value)) > MOST_CHOICES_CHARACTERS:
        raise StillshapeError(
            f"{name} is past the limit of {MOST_CHOICES}, or of {MOST_CHOICES_CHARACTERS} characters."
        )
    return tuple(map(check_text, value))


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise StillshapeError(f"{name} must be a dict of token id to bias, not {type(value).__name__}.")
    check_bias = _number(lambda bias: abs(bias) <= 100, "from -100 to 100")
    biases = {}
    for key, bias in value.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 12  # JSON's keys are always text
        token_id = _natural(f"A token id in {name}", int(key) if is_digits else key)
        biases[token_id] = check_bias(f"A bias in {name}", bias)
    return biases


def _response_format(name: str, value: object) -> dict[str, Any] | None:
    """A private copy of the JSON schema that the text must match, or None for free text."""
    if not isinstance(value, Mapping):
        raise StillshapeError(f"{name} must be a dict such as {{'type': 'json_object'}}, not {type(value).__name__}.")
    kind = check_choice(f"{name} type", value.get("type"), ("text", "json_object", "json_schema"))
    for field in value:
        check_choice(f"{name} field", field, ("type", "json_schema") if kind == "json_schema" else ("type",))
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    wrapper = value.get("json_schema")
    if not isinstance(wrapper, Mapping) or not isinstance(schema := wrapper.get("schema"), dict | None):
        raise StillshapeError(
            f"{name} needs its schema as {{'type': 'json_schema', 'json_schema': {{'schema': ...}}}}."
        )
    for field in wrapper:
        check_choice(f"{name} json_schema field", field, _SCHEMA_FIELDS)
    return {"type": "object"} if schema is None else bounded_schema(name, schema)


def bounded_schema(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    try:
        text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise StillshapeError(f"{name} has a schema that is not JSON: {error}.") from None
    if len(text) > MOST_SCHEMA_BYTES:
        raise StillshapeError(f"{name} has a schema of {len(text)} bytes, past the limit of {MOST_SCHEMA_BYTES}.")
    copy: dict[str, Any] = json.loads(text)
    if nests_past(copy, MOST_SCHEMA_DEPTH):
        raise StillshapeError(f"{name} has a schema nested past the depth limit of {MOST_SCHEMA_DEPTH}.")
    return copy


def nests_past(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


Check = Callable[[str, Any], Any]  # from a value's name and the value, to the value that is used

_CHECKS: dict[str, Check] = {
    "deterministic": _flag,
    "sampling_temperature": _number(lambda value: value > 0, "above 0 (for greedy text, use deterministic=True)"),
    "top_k": lambda name, value: max(_integer(-1)(name, value), 0),
    "top_p": _number(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "min_p": _number(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "seed": _seed,
    "num_tokens_to_generate": _integer(1),
    "max_new_tokens": _integer(1),
    "stop": _stop_strings,
    "repetition_penalty": _number(lambda value: 1e-6 <= value <= 1e6, "from 1e-6 to 1e6"),
    "presence_penalty": _number(lambda value: abs(value) <= 2, "from -2 to 2"),
    "frequency_penalty": _number(lambda value: abs(value) <= 2, "from -2 to 2"),
    "logit_bias": _biases,
    "response_format": _response_format,
    "choices": _choices,
    "regex": _text(MOST_REGEX_CHARACTERS),
    "logprobs": _top_count,
    "prompt_logprobs": _top_count,
    "speculate": _flag,
    "reuse_prefix": _flag,
    "cache_salt": _text(MOST_SALT_CHARACTERS),
    # The APIs have these two, which `read_options` turns into those above.
    "temperature": _number(lambda value: 0 <= value <= 2, "from 0 to 2"),
    "ignore_eos": _flag,
}
_SPELLINGS: dict[str, tuple[str, Check]] = {  # name -> the option that it sets, and its own check
    **{name: (name, check) for name, check in _CHECKS.items()},
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "n_predict"), ("max_new_tokens", _token_limit)),
    "repeat_penalty": ("repetition_penalty", _CHECKS["repetition_penalty"]),
    "cache_prompt": ("reuse_prefix", lambda name, value: None if _flag(name, value) else False),
    "max_output_tokens": ("max_new_tokens", _integer(1)),
    "stop_sequences": ("stop", _stop_strings),
    "do_sample": ("deterministic", lambda name, value: not _flag(name, value)),
}

_NO_POOL = "Calls from any number of threads share one engine: see `slots` and `num_threads`."
_OWN_FILES = "The config and the tokenizer are read from the model's folder."
_NO_BEAMS = "There is no beam search."
# DeepSparse's and transformers'. name -> the values that ask for nothing (... for all), and what to write otherwise.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "streaming": ((False,), "Write `for token in pipe.stream(prompt): print(token.text)`."),
    "callback": ((), "Loop over `pipe.stream(prompt)`, and break to stop."),
    "max_length": ((), "Write `max_new_tokens`, or `sequence_length` for the prompt and the new tokens together."),
    "num_return_sequences": ((1,), "Give a list that holds the prompt several times, with `deterministic=False`."),
    "output_scores": ((False,), "Write `logprobs=N`, or call `pipe.logits(ids)` for the whole vocabulary's."),
    "include_prompt_logits": ((False,), "Write `prompt_logprobs=N`, or call `pipe.logits(prompt)`."),
    "return_input_tokens": ((False,), "Call `pipe.tokenizer.encode(prompt)`."),
    "fixed_sequences_length": ((False,), "Prompts are never padded or cut: give a list of any lengths."),
    "force_max_tokens": ((False,), "Write `num_tokens_to_generate=N` for exactly N tokens."),
    "session_ids": ((), "Give the whole conversation to `pipe.chat`. What it shares with the last is not read again."),
    "batch_size": ((1,), "Give a list of any length. `slots` says how many prompts run at once."),
    "continuous_batch_sizes": ((), "Batching is always continuous. `slots` says how many prompts run at once."),
    "task": (
        ("text_generation", "text-generation", "codegen", "code_generation", "opt", "llama"),
        "It only writes text.",
    ),
    "engine_kwargs": (({},), "Write `engine_options`, or give `num_threads` and the like directly."),
    "input_shapes": ((), "Write `sequence_length`."),
    **dict.fromkeys(("scheduler", "num_streams", "context", "executor"), ((), _NO_POOL)),
    **dict.fromkeys(("config", "tokenizer"), ((), _OWN_FILES)),
    "trust_remote_code": ((False,), "A model's own code is never run: leave it out."),
    **dict.fromkeys(("num_beams", "length_penalty"), ((1,), _NO_BEAMS)),
    **dict.fromkeys(("min_length", "min_new_tokens"), ((0,), "Write `num_tokens_to_generate=N` for exactly N tokens.")),
    "no_repeat_ngram_size": ((0,), "Write `repetition_penalty`."),
    **dict.fromkeys(("prompt_sequence_length", "internal_kv_cache"), (..., "")),  # they tuned speed, and not the text
}
OPTION_NAMES = (*_SPELLINGS, *_UNSUPPORTED)
