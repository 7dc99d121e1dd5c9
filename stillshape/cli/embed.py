"""`stillshape embed`."""

import functools
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stillshape
from stillshape.cli import arguments
from stillshape.errors import StillshapeError


def embed(
    model: arguments.Model,
    texts: Annotated[list[str] | None, Argument(help="Texts, whose vectors are printed a line each.")] = None,
    source: Annotated[
        Path | None, Option("--input", help="Embed each row of a CSV, TSV, Parquet or JSON file.")
    ] = None,
    target: Annotated[
        Path | None,
        Option("--output", help="Write --input's rows and vectors to this .parquet or .jsonl, or resume it."),
    ] = None,
    column: arguments.Column = None,
    template: arguments.Template = None,
    prompt_name: Annotated[
        str | None, Option("--prompt-name", help="One of the model's prompts, such as query.")
    ] = None,
    dimensions: Annotated[int | None, Option("--dimensions", help="Keep only so many numbers of each vector.")] = None,
    truncate: Annotated[bool, Option("--truncate", help="Cut a text that is too long, rather than refuse it.")] = False,
    precision: arguments.Precision = None,
    sequence_length: Annotated[
        int | None, Option("--sequence-length", help="The most tokens in a text. Default: the model's own.")
    ] = None,
    threads: arguments.Threads = None,
) -> None:
    """Turn texts, or the rows of a table, into vectors."""
    if source and target and not texts:
        from stillshape.cli.batch import run_embedding
        from stillshape.pipelines.commands.batch_vectors import EmbeddingSettings
        from stillshape.pipelines.commands.tables import RowTemplate
        from stillshape.pipelines.encoding.loaded_encoder import LoadedEncoder

        load = functools.partial(LoadedEncoder, model, "embed", sequence_length, precision, threads)
        settings = EmbeddingSettings(RowTemplate.read(column, template), prompt_name, dimensions, truncate)
        return run_embedding(source.expanduser(), target.expanduser(), load, settings)
    if not texts or source or target or column is not None or template is not None:
        raise StillshapeError("Give either texts, or --input and --output. --column and --template go with those.")
    with stillshape.EmbeddingPipeline(
        model, sequence_length=sequence_length, precision=precision, num_threads=threads
    ) as pipe:
        for vector in pipe(texts, prompt_name, dimensions, truncate):
            print(json.dumps(vector.tolist()))
