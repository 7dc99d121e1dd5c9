"""Generation options, and their checks."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from stillshape.errors import StillshapeError, check_choice, check_integer
from stillshape.pipelines.sampling.response_format import check_repeats, read_response_format
from stillshape.pipelines.text.tokenizer import check_text

SAMPLING_OPTIONS = ("sampling_temperature", "top_k", "top_p", "min_p", "seed")
_LENGTHS = ("num_tokens_to_generate", "max_new_tokens")
_ANSWER_SHAPES = ("response_format", "choices", "regex")

MOST_CHOICES = 1024
MOST_CHOICES_CHARACTERS = 1 << 16
MOST_REGEX_CHARACTERS = 1 << 12
MOST_SALT_CHARACTERS = 1 << 10


class Options(TypedDict, total=False):
    """The generation options, as keywords. None means the built-in default."""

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


CHAT_ONLY = tuple(name for name in ChatOptions.__annotations__ if name not in Options.__annotations__)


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
    speculate: bool | None = None  # None: on where the engine is exact
    reuse_prefix: bool | None = None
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

    def updated(self, given: Mapping[str, Any]) -> "GenerationOptions":
        """These options under `given`. A value of None means the built-in default."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name in CHAT_ONLY:
                raise StillshapeError(f"{name} goes with messages: give it to the call that has them.")
            check = _CHECKS[check_choice("option", name, _CHECKS)]
            changes[name] = getattr(GenerationOptions, name) if value is None else check(name, value)
        lengths = [name for name in _LENGTHS if changes.get(name)]
        if len(lengths) > 1:
            raise StillshapeError("Give num_tokens_to_generate (exactly) or max_new_tokens (at most), not both.")
        replaced: dict[str, Any] = dict.fromkeys(_LENGTHS) if lengths else {}
        shapes = [name for name in _ANSWER_SHAPES if changes.get(name) is not None]
        if len(shapes) > 1:
            raise StillshapeError(f"Give {shapes[0]} or {shapes[1]}, not both.")
        replaced |= dict.fromkeys(_ANSWER_SHAPES) if shapes else {}
        return dataclasses.replace(self, **replaced | changes)

    def for_call(self, given: Mapping[str, Any]) -> "GenerationOptions":
        options = self.updated(given)
        ignored = [name for name in SAMPLING_OPTIONS if given.get(name) is not None]
        if options.deterministic and ignored:
            raise StillshapeError(
                f"{', '.join(ignored)} would have no effect while deterministic is True. "
                "Pass deterministic=False to sample."
            )
        if (shape := options.answer_option) and options.num_tokens_to_generate:
            raise StillshapeError(f"{shape} decides where the text ends, so its length cannot be exact as well.")
        return options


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


def _natural(name: str, value: object) -> int:
    return check_integer(name, value, minimum=0)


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


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "deterministic": _flag,
    "sampling_temperature": _number(lambda value: value > 0, "above 0 (for greedy text, use deterministic=True)"),
    "top_k": _natural,
    "top_p": _number(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "min_p": _number(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "seed": _natural,
    "num_tokens_to_generate": check_integer,
    "max_new_tokens": check_integer,
    "stop": _stop_strings,
    "repetition_penalty": _number(lambda value: 1e-6 <= value <= 1e6, "from 1e-6 to 1e6"),
    "presence_penalty": _number(lambda value: abs(value) <= 2, "from -2 to 2"),
    "frequency_penalty": _number(lambda value: abs(value) <= 2, "from -2 to 2"),
    "logit_bias": _biases,
    "response_format": read_response_format,
    "choices": _choices,
    "regex": lambda name, value: check_repeats(name, _text(MOST_REGEX_CHARACTERS)(name, value)),
    "logprobs": _top_count,
    "prompt_logprobs": _top_count,
    "speculate": _flag,
    "reuse_prefix": _flag,
    "cache_salt": _text(MOST_SALT_CHARACTERS),
}
