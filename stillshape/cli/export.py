from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import stillshape
from stillshape.cli import arguments
from stillshape.console import format_bytes
from stillshape.folder import folder_bytes


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, a model's folder or a GGUF file.")],
    out: Annotated[Path, Argument(metavar="OUT", help="The folder to write.")],
    precision: arguments.Precision = None,
    form: Annotated[str, Option("--form", help="fused, portable or coreml.")] = "fused",
    sequence_length: arguments.SequenceLength = None,
    sparsity: Annotated[
        str | None, Option("--sparsity", help="Prune to this share of zeros, or to 2:4. Needs --calibration.")
    ] = None,
    calibration: Annotated[
        str | None,
        Option(
            "--calibration",
            metavar="FILE|self",
            help="Text or JSON Lines to fit the weights to; self has the model write it. Alone, it gives int4.",
        ),
    ] = None,
    bits: Annotated[
        float | None, Option("--bits", help="The model's size in bits a weight, from about 2.5 up.")
    ] = None,
    measure: Annotated[
        bool | None, Option("--measure/--no-measure", help="Say what was lost. Default: if under int8 or calibrated.")
    ] = None,
    max_kl: Annotated[
        float | None, Option("--max-kl", help="Measure, and write nothing if the KL is past this. Default: 0.7.")
    ] = None,
    threads: arguments.Threads = None,
    adapter: arguments.Adapter = None,
) -> None:
    """Convert a checkpoint, or the weights inside an ONNX export, into a model folder."""
    folder = stillshape.export(
        model,
        out,
        precision=precision,
        form=form,
        sequence_length=sequence_length,
        sparsity=sparsity,
        calibration=calibration,
        bits=bits,
        num_threads=threads,
        adapter=adapter,
        measure=measure,
        max_kl=max_kl,
    )
    print(f"Wrote {folder} ({format_bytes(folder_bytes(folder))})")
