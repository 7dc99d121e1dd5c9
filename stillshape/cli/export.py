from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stillshape
from stillshape.cli import arguments
from stillshape.console import format_bytes
from stillshape.folder import folder_bytes


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id or a checkpoint folder.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    precision: arguments.Precision = None,
    form: Annotated[str, Option("--form", help="fused, portable or coreml.")] = "fused",
    sequence_length: arguments.SequenceLength = None,
) -> None:
    """Convert a checkpoint into a model folder."""
    folder = stillshape.export(model, out, precision=precision, form=form, sequence_length=sequence_length)
    print(f"Wrote {folder} ({format_bytes(folder_bytes(folder))})")
