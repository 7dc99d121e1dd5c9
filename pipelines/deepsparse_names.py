"""The keywords of DeepSparse's text generation pipeline. Each becomes ours, or is refused with our spelling."""

from collections.abc import Mapping
from typing import Any

from stillshape.errors import StillshapeError

_RENAMED = {"temperature": "sampling_temperature"}
_BUNDLES = ("generation_config", "generation_kwargs")  # dicts of further keywords, which those beside them override
_NO_POOL = "Calls from any number of threads share one engine: see `slots` and `num_threads`."
_OWN_FILES = "The config and the tokenizer are read from the model's folder."
# name -> the values that ask for nothing, and what to write otherwise. None always asks for nothing.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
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
}
_WITHOUT_EFFECT = ("prompt_sequence_length", "internal_kv_cache")  # they tuned DeepSparse's speed, and not its text


def in_our_spelling(given: Mapping[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name in _BUNDLES:
        if not isinstance(bundle := given.get(name), Mapping | None):
            raise StillshapeError(f"{name} must be a dict here, such as {{'max_new_tokens': 20}}.")
        merged |= bundle or {}
    merged |= {name: value for name, value in given.items() if name not in _BUNDLES}
    ours = {}
    for name, value in merged.items():
        if name in _REFUSED:
            idle, advice = _REFUSED[name]
            if value is not None and value not in idle:
                raise StillshapeError(f"{name} is DeepSparse's, and works differently here. {advice}")
        elif name not in _WITHOUT_EFFECT:
            ours[name] = value
    if (samples := ours.pop("do_sample", None)) is not None:
        if not isinstance(samples, bool):
            raise StillshapeError(f"do_sample must be True or False, not {samples!r}.")
        ours["deterministic"] = either("deterministic", ours.get("deterministic"), "do_sample", not samples)
    for theirs, name in _RENAMED.items():
        if theirs in ours:
            ours[name] = either(name, ours.get(name), theirs, ours.pop(theirs))
    return ours


def either(name: str, value: Any, their_name: str, their_value: Any) -> Any:
    if value is not None and their_value is not None:
        raise StillshapeError(f"Give {name} or DeepSparse's {their_name}, not both.")
    return their_value if value is None else value
