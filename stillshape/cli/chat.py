import contextlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

import stillshape
from stillshape.cli import arguments
from stillshape.cli.printing import describe_speed, print_stream
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.files import decode_text
from stillshape.pipelines.engines import DEFAULT_ENGINE

if TYPE_CHECKING:
    from stillshape.pipelines.text_generation import TextGenerationPipeline

Message = dict[str, str]

_HELP = "/reset starts again, Ctrl-C stops an answer, /help shows this, and /exit or Ctrl-D leaves."
_COMMAND = re.compile(r"/[a-z]+|/\?")  # alone on its line. Any other line is a message
_ROOM_FOR_AN_ANSWER = 256


def chat(
    model: arguments.Model,
    system: Annotated[str | None, Option("--system", help="A system message to begin with.")] = None,
    max_new_tokens: arguments.MaxNewTokens = None,
    temperature: arguments.Temperature = 0.0,
    top_k: arguments.TopK = None,
    top_p: arguments.TopP = None,
    min_p: arguments.MinP = None,
    seed: arguments.Seed = None,
    repetition_penalty: arguments.RepetitionPenalty = None,
    engine: arguments.Engine = DEFAULT_ENGINE,
    precision: arguments.Precision = None,
    sequence_length: arguments.SequenceLength = None,
    threads: arguments.Threads = None,
    draft_model: arguments.DraftModel = None,
    adapter: arguments.Adapter = None,
    stats: arguments.Stats = False,
) -> None:
    """Talk with a chat model, a line a message. /reset starts again; /exit or Ctrl-D leaves."""
    options = arguments.sampling_options(temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    options |= {"max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty}
    opening = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with stillshape.TextGenerationPipeline(
        model,
        engine,
        sequence_length,
        precision=precision,
        num_threads=threads,
        slots=1,
        draft_model=draft_model,
        adapter=adapter,
        **options,
    ) as pipe:
        pipe.tokenizer.encode_chat([*opening, {"role": "user", "content": "Hi"}])  # no template is refused at once
        turns: list[Message] = []
        for line in _typed_lines() if interactive else _piped_lines():
            if (command := line.strip()) in ("/exit", "/quit"):
                break
            if command == "/reset":
                turns = []
            elif _COMMAND.fullmatch(command):
                notice(_HELP if command in ("/help", "/?") else f"{command} is not a command. {_HELP}")
            elif command:
                try:
                    asked = _with_room(pipe, opening, [*turns, {"role": "user", "content": line}], max_new_tokens)
                    generation = print_stream(
                        pipe.stream([*opening, *asked]), "The next message will make room", is_chat=True
                    )
                except (StillshapeError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    print()
                    notice(f"{str(error) or 'Interrupted.'} That message is dropped.")
                    continue
                turns = [*asked, generation.message or {}]
                if stats:
                    notice(describe_speed(generation))


def _with_room(
    pipe: "TextGenerationPipeline", opening: list[Message], turns: list[Message], max_new_tokens: int | None
) -> list[Message]:
    """When an answer would not fit, the oldest exchanges go, until half of the sequence is free.

    Freeing so much at once lets the next few messages reuse the cache.
    """
    length = pipe.sequence_length

    def room_from(first: int) -> int:
        return length - len(pipe.tokenizer.encode_chat([*opening, *turns[first:]]))

    last = len(turns) - 1
    if not last or room_from(0) >= min(max_new_tokens or _ROOM_FOR_AN_ANSWER, length // 4) or room_from(last) < 1:
        return turns
    first = next((first for first in range(2, last, 2) if room_from(first) >= length // 2), last)
    notice(
        f"the conversation has outgrown {length} tokens, so the model no longer sees its first {first} messages. "
        "--sequence-length sets that size."
    )
    return turns[first:]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    notice(_HELP)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_text(line, "Standard input").removesuffix("\n")
