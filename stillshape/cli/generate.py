import dataclasses
import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import stillshape
from stillshape.cli import arguments
from stillshape.cli.printing import describe_speed, print_stream
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.files import decode_text, read_text
from stillshape.pipelines.engines import DEFAULT_ENGINE


def generate(
    model: arguments.Model,
    prompt: Annotated[str | None, Argument(help="The text to continue. Omit it, or give -, to read stdin.")] = None,
    prompt_file: Annotated[Path | None, Option("--prompt-file", help="Read the prompt from this file.")] = None,
    as_chat: Annotated[bool, Option("--chat", help="Answer the prompt as a user's message to a chat model.")] = False,
    source: Annotated[Path | None, Option("--input", help="Run each row of a JSON, CSV, TSV or Parquet file.")] = None,
    target: Annotated[Path | None, Option("--output", help="Write --input's results here, or resume them.")] = None,
    column: arguments.Column = None,
    template: arguments.Template = None,
    ambiguous: Annotated[
        Literal["options", "data"] | None,
        Option(
            "--ambiguous-fields", help="What a line's temperature, stop, seed and system are, beside other columns."
        ),
    ] = None,
    max_new_tokens: arguments.MaxNewTokens = None,
    temperature: arguments.Temperature = 0.0,
    top_k: arguments.TopK = None,
    top_p: arguments.TopP = None,
    min_p: arguments.MinP = None,
    seed: arguments.Seed = None,
    repetition_penalty: arguments.RepetitionPenalty = None,
    stop: arguments.Stop = None,
    choices: Annotated[
        list[str] | None, Option("--choices", help="Answer with one of these. Repeat it for each.")
    ] = None,
    engine: arguments.Engine = DEFAULT_ENGINE,
    precision: arguments.Precision = None,
    sequence_length: arguments.SequenceLength = None,
    threads: arguments.Threads = None,
    slots: arguments.Slots = None,
    draft_model: arguments.DraftModel = None,
    adapter: arguments.Adapter = None,
    stats: arguments.Stats = False,
    as_json: arguments.Json = False,
) -> None:
    """Continue a prompt, printing the new text as it is written. Or run a file of prompts."""
    options = arguments.sampling_options(temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    options |= {"max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty, "stop": stop}
    if choices and len(choices) == 1 and "," in choices[0]:
        raise StillshapeError("Give --choices once for each, as in --choices yes --choices no.")
    options["choices"] = choices or None
    if source or target:
        if not (source and target) or prompt is not None or prompt_file:
            raise StillshapeError("--input and --output go together, and with no other prompt.")
        from stillshape.cli.batch import run_batch
        from stillshape.pipelines.commands.batch_lines import BatchSettings
        from stillshape.pipelines.commands.tables import RowTemplate
        from stillshape.pipelines.opening.loaded_model import LoadedModel

        load = functools.partial(
            LoadedModel, model, engine, sequence_length, precision, threads, slots, None, options, draft_model, adapter
        )
        settings = BatchSettings(as_chat, ambiguous, RowTemplate.read(column, template))
        return run_batch(source.expanduser(), target.expanduser(), load, settings)
    if column is not None or template is not None:
        raise StillshapeError("--column and --template go with --input.")
    text = _read_prompt(prompt, prompt_file)
    given = [{"role": "user", "content": text}] if as_chat else text
    began = time.perf_counter()
    with stillshape.TextGenerationPipeline(
        model,
        engine,
        sequence_length,
        precision=precision,
        num_threads=threads,
        slots=slots or 1,
        draft_model=draft_model,
        adapter=adapter,
        **options,
    ) as pipe:
        load_seconds = time.perf_counter() - began
        if as_json:
            generation = pipe(given).generations[0]
            print(json.dumps({"prompt": text, **dataclasses.asdict(generation), "load_seconds": load_seconds}))
        else:
            generation = print_stream(pipe.stream(given), "--sequence-length sets that", is_chat=as_chat)
    if generation.finish_reason == "stop" and len(generation.token_ids) == 1 and not generation.text and not stop:
        is_chat_model = pipe.tokenizer.has_chat_template and not as_chat
        advice = "This is a chat model: --chat asks it to answer" if is_chat_model else "Try an unfinished prompt"
        notice(f"the model ended the text at once, with nothing added. {advice}.")
    if stats:
        notice(f"load {load_seconds:.2f} s, {describe_speed(generation)}")


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if file and prompt is not None:
        raise StillshapeError("Give the prompt as an argument or with --prompt-file, not both.")
    if file:
        text = read_text(file.expanduser())
    elif prompt is None and sys.stdin.isatty():
        raise StillshapeError("No prompt. Give it as an argument, with --prompt-file or on standard input.")
    elif prompt is None or prompt == "-":
        text = decode_text(sys.stdin.buffer.read(), "Standard input")
    else:  # under a C locale, Python leaves an argument's other bytes undecoded
        return decode_text(os.fsencode(prompt), "The prompt") if sys.getfilesystemencoding() == "ascii" else prompt
    last_line_end = text.find("\n", len(text.rstrip()))  # editors and `echo` add line ends that nobody meant
    return text if last_line_end < 0 else text[:last_line_end]
