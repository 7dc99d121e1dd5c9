import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

import stillshape
from stillshape.cli import arguments
from stillshape.cli.printing import describe_speed, print_stream
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.files import decode_text
from stillshape.pipelines.engines import DEFAULT_ENGINE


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
        **options,
    ) as pipe:
        pipe.tokenizer.encode_chat([*opening, {"role": "user", "content": "Hi"}])  # no template is refused at once
        history = opening
        for line in _typed_lines() if interactive else _piped_lines():
            if line.strip() == "/exit":
                break
            if line.strip() == "/reset":
                history = opening
            elif line.strip():
                asked = [*history, {"role": "user", "content": line}]
                try:
                    generation = print_stream(pipe.stream(asked))
                except (StillshapeError, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    print()
                    notice(f"{str(error) or 'Interrupted.'} That message is dropped; /reset starts again.")
                    continue
                history = [*asked, {"role": "assistant", "content": generation.text}]
                if stats:
                    notice(describe_speed(generation))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    notice("/reset starts again, Ctrl-C stops an answer, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode_text(line, "Standard input").removesuffix("\n")
