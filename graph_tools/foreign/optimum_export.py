"""Architectures that have no patch: optimum exports them with past, in a process of its own."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from stillshape.console import notice
from stillshape.errors import StillshapeError, install_hint
from stillshape.files import read_json
from stillshape.graph_tools.source_kinds import describe_unsupported
from stillshape.resources import usable_cores

# Those that are tested to come out right. optimum is asked for any other too, and the self-check has the last word.
TESTED_MODEL_TYPES = (
    "arcee",
    "cohere",
    "falcon",
    "gemma",
    "glm",
    "gpt_bigcode",
    "gpt_neo",
    "helium",
    "nemotron",
    "olmo",
    "stablelm",
)


def describe_optimum_support(checkpoint: Path) -> str:
    if read_json(checkpoint / "config.json").get("model_type") in TESTED_MODEL_TYPES:
        return "This one runs more slowly through optimum."
    return "optimum can be tried, but is not known to export this one."


def require_optimum(checkpoint: Path) -> list[str]:
    """The command that runs it."""
    if (command := _find_optimum()) is None:
        raise StillshapeError(
            f"{describe_unsupported(checkpoint)} {describe_optimum_support(checkpoint)} "
            f"{install_hint('optimum')}, or put the optimum-cli of another environment on the PATH."
        )
    return command


def export_with_optimum(checkpoint: Path, out: Path) -> None:
    command = require_optimum(checkpoint)
    notice("Stillshape's kernels do not run this architecture, so optimum is exporting it; that can take minutes")
    arguments = ["export", "onnx", "--model", str(checkpoint), "--task", "text-generation-with-past", str(out)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # the checkpoint is here already
    done = subprocess.run(
        [*command, *arguments],
        env=os.environ | offline | {"OMP_NUM_THREADS": str(usable_cores())},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        last_words = done.stdout.strip().rpartition("\n")[2][:600] or f"exit status {done.returncode}"
        raise StillshapeError(f"optimum could not export this checkpoint: {last_words}")


def _find_optimum() -> list[str] | None:
    """A separate environment serves too, since optimum holds transformers at an old version."""
    if importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.onnx"):
        return [sys.executable, "-P", "-m", "optimum.commands.optimum_cli"]
    return [found] if (found := shutil.which("optimum-cli")) else None
