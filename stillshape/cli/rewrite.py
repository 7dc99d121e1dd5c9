from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stillshape.cli import arguments
from stillshape.console import format_bytes
from stillshape.folder import folder_bytes
from stillshape.resources import using_threads


def rewrite(
    model: Annotated[str, Argument(metavar="ONNX_FOLDER", help="A with-past ONNX export, or a hub id that has one.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    sequence_length: Annotated[int, Option("--sequence-length", help="Prompt plus new tokens.")],
    chunk_length: Annotated[
        int | None, Option("--chunk-length", help="Prompt tokens a step. Default: up to 32.")
    ] = None,
    batch_size: Annotated[int, Option("--batch-size", help="Sequences a step.")] = 1,
    threads: arguments.Threads = None,
) -> None:
    """Make an ONNX decoder static and padding-aware, and check the result against the original."""
    from stillshape.graph_tools.foreign.rewriting import rewrite_reporting

    with using_threads(threads):
        folder = rewrite_reporting(model, out, sequence_length, chunk_length, batch_size, print)
    print(f"Wrote {folder} ({format_bytes(folder_bytes(folder))})")
