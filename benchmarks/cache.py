"""The folder outside the checkout where peers, converted models and results are kept."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from stillshape import publishing

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("STILLSHAPE_BENCH_CACHE", "~/.cache/stillshape-bench")).expanduser().resolve()

TELEMETRY_OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "CI": "true",  # older OpenVINO tools know only this switch
}


class BenchmarkError(Exception):
    """A failure that the command prints as a message, with no traceback."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def child_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {**os.environ, **TELEMETRY_OFF, **(extra or {})}


def run(*command: str | Path) -> str:
    """Run a set-up command, and return its output, which is shown only if it fails."""
    words = [str(word) for word in command]
    try:
        # Not in the checkout: its top-level folders would shadow installed packages.
        done = subprocess.run(
            words,
            cwd=CACHE,
            env=child_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except FileNotFoundError:
        raise BenchmarkError(f"{words[0]} is needed to set the peers up, and was not found") from None
    if done.returncode:
        raise BenchmarkError(f"`{' '.join(words)}` failed:\n{done.stdout[-4000:]}")
    return done.stdout


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep two benchmark processes from building `path` at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with publishing.locked(path):
        yield


def built(path: Path, build: Callable[[Path], object]) -> Path:
    """Return the file or folder `path`, made by `build` if it is missing. An interrupted build leaves no `path`."""
    if path.exists():
        return path
    with locked(path):
        if not path.exists():
            say(f"preparing {path}")
            scratch = path.parent / f".{path.name}.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            build(scratch / path.name)
            (scratch / path.name).rename(path)
            shutil.rmtree(scratch)
    return path


def built_in_place(folder: Path, recipe: Sequence[str], build: Callable[[], object]) -> Path:
    """Like `built`, for folders that cannot be renamed. `build` must be able to resume; a new recipe runs it again."""
    stamp, wanted = folder / "recipe.txt", "\n".join(recipe)
    with locked(folder):
        if not stamp.exists() or stamp.read_text() != wanted:
            say(f"preparing {folder}")
            build()
            stamp.write_text(wanted)
    return folder


def environment(name: str, requirements: Sequence[str], without: Sequence[str] = ()) -> Path:
    """The Python of a peer's own virtual environment. Their converters need different versions of transformers."""
    folder = CACHE / name / "venv"
    python = folder / "bin" / "python"

    def install() -> None:
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "install", "--no-compile", *requirements)
        if without:
            run(python, "-m", "pip", "uninstall", "--yes", *without)

    built_in_place(folder, [*requirements, *without], install)
    return python
