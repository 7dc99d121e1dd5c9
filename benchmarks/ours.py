"""Stillshape as a contender."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import stillshape
from benchmarks import random_models
from benchmarks.cache import BenchmarkError
from benchmarks.contender import Contender
from benchmarks.models import Checkpoint

RUNTIME, BASELINE = "Stillshape", "Baseline"


def contender(source: Checkpoint, precision: str) -> Contender:
    """The folder is the one that the pipeline itself would convert to and cache."""
    return of_folder(Path(stillshape.inspect(_model(source), precision=precision, slots=1)["path"]), precision)


def baseline(python: Path, source: Checkpoint, precision: str) -> Contender:
    """It converts for itself, since an older Stillshape may not open our folder."""
    code = "import sys, stillshape; print(stillshape.inspect(sys.argv[1], precision=sys.argv[2], slots=1)['path'])"
    folder = Path(_printed(python, code, _model(source), precision))
    return replace(of_folder(folder, precision), runtime=BASELINE, python=python)


def of_file(file: Path, variant: str) -> Contender:
    """A GGUF file, converted as the pipeline would convert it."""
    return of_folder(Path(stillshape.inspect(file, slots=1)["path"]), variant)


def of_folder(folder: Path, variant: str) -> Contender:
    weights = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    return Contender(RUNTIME, variant, Path(sys.executable), "run_stillshape.py", folder, weights)


def instruction_sets(python: Path) -> list[str]:
    """Those that the Stillshape in this interpreter runs here, best first."""
    code = "from stillshape.pipelines.engines import native; print(*native.usable_kernels())"
    return _printed(python, code).split()


def _model(source: Checkpoint) -> str:
    return str(source.path) if source.name in random_models.CONFIGS else source.name


def _printed(python: Path, code: str, *arguments: str) -> str:
    done = subprocess.run([python, "-P", "-c", code, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{python} has no working Stillshape:\n{done.stderr[-1000:]}")
    return done.stdout.strip()
