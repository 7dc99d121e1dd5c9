"""Stillshape as a contender."""

import sys
from pathlib import Path

import stillshape
from benchmarks.contender import Contender
from benchmarks.models import RANDOM_PHI2, Checkpoint

RUNTIME = "Stillshape"


def contender(source: Checkpoint, precision: str) -> Contender:
    """The folder is the one that the pipeline itself would convert to and cache."""
    model = source.path if source.name == RANDOM_PHI2 else source.name
    return of_folder(Path(stillshape.inspect(model, precision=precision, slots=1)["path"]), precision)


def of_folder(folder: Path, variant: str) -> Contender:
    weights = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    return Contender(RUNTIME, variant, Path(sys.executable), "run_stillshape.py", folder, weights)
