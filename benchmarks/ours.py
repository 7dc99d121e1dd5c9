"""Stillshape as a contender."""

import subprocess
import sys
from pathlib import Path

import stillshape
from benchmarks import random_models
from benchmarks.cache import BenchmarkError
from benchmarks.contender import Contender
from benchmarks.models import Checkpoint

RUNTIME, BASELINE = "Stillshape", "Baseline"
DENSE = "SmolLM2-360M"  # ends the label of our dense model, where it runs beside a mixture


def contender(source: Checkpoint, precision: str) -> Contender:
    """The folder is the one that the pipeline itself would convert to and cache."""
    model = source.path if source.name in random_models.CONFIGS else source.name
    return of_folder(Path(stillshape.inspect(model, precision=precision, slots=1)["path"]), precision)


def of_folder(folder: Path, variant: str) -> Contender:
    weights = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    return Contender(RUNTIME, variant, Path(sys.executable), "run_stillshape.py", folder, weights)


def instruction_sets(python: Path) -> list[str]:
    """Those that the Stillshape in this interpreter runs here, best first."""
    code = "from stillshape.pipelines.engines import native; print(*native.usable_kernels())"
    done = subprocess.run([python, "-P", "-c", code], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{python} has no working Stillshape:\n{done.stderr[-1000:]}")
    return done.stdout.split()
