"""Showing a generation in the terminal."""

import sys
from collections.abc import Iterable

from stillshape.console import notice, show
from stillshape.errors import StillshapeError
from stillshape.pipelines.results import Generation, Part, Token


def print_stream(tokens: Iterable[Token], when_full: str, *, is_chat: bool) -> Generation:
    """A chat's reasoning goes to standard error, and only its answer to standard output."""
    was_reasoning = False
    for token in tokens:
        for part in token.parts if is_chat else [Part("content", token.text)]:
            if was_reasoning and part.kind != "reasoning":
                print(file=sys.stderr)
            was_reasoning = part.kind == "reasoning"
            show(part.text, sys.stderr if was_reasoning else sys.stdout, end="")
    print(flush=True)
    assert token.generation  # the last item of every stream has it
    if token.generation.finish_reason == "capacity":
        notice(f"the text stops here because it has used all its room. {when_full}.")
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
