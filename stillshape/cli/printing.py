"""Showing a generation in the terminal."""

from collections.abc import Iterable

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.pipelines.results import Generation, Token


def print_stream(tokens: Iterable[Token], when_full: str = "--sequence-length sets its size") -> Generation:
    for token in tokens:
        print(token.text, end="", flush=True)
    print(flush=True)
    assert token.generation  # the last item of every stream has it
    if token.generation.finish_reason == "capacity":
        notice(f"the text stops here because the sequence is full. {when_full}.")
    return token.generation


def refuse_damaged(files: list[str] | None) -> None:
    if files:
        raise StillshapeError(
            f"{' and '.join(files)} changed after the model was exported: its checksum does not match. "
            "Copy or export the model again."
        )


def describe_speed(generation: Generation) -> str:
    timings, count = generation.timings, len(generation.token_ids)
    cached = f" ({timings.cached_tokens} cached)" if timings.cached_tokens else ""
    prompt_speed = (timings.prompt_tokens - timings.cached_tokens) / timings.prompt_seconds
    # The first new token comes out of the prompt's last step.
    speed = f" at {(count - 1) / timings.generation_seconds:.1f} tokens/s" if count > 1 else ""
    prompt = f"prompt {timings.prompt_tokens} tokens{cached} at {prompt_speed:.1f} tokens/s"
    return f"{prompt}, generation {count} tokens{speed}"
