"""mistral.rs, from its own wheel. It reads GGUF files."""

from pathlib import Path

from benchmarks.cache import environment
from benchmarks.contender import Contender

VERSION = "0.9.5"


def on_file(model: Path) -> list[Contender]:
    python = environment("mistral.rs", [f"mistralrs=={VERSION}", "numpy"])
    return [Contender("mistral.rs", model.stem, python, "run_mistral_rs.py", model, model)]
