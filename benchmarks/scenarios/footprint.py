"""Our own load time, private memory and export peak memory, each in a fresh process."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import stillshape
from benchmarks import random_models
from benchmarks.cache import CACHE, BenchmarkError, child_environment
from benchmarks.contender import WORKERS, Contender
from benchmarks.models import SMALL_MODEL, checkpoint
from benchmarks.scenarios.races import STANDARD
from benchmarks.scenarios.setting import Scenario, Setting
from benchmarks.timing import Result


def in_fresh_process(job: str, cache: Path | None = None, **arguments: Any) -> dict[str, float]:
    """One of the jobs in workers/footprint.py."""
    command = [sys.executable, WORKERS / "footprint.py", job, json.dumps(arguments | {"started": time.time()})]
    environment = child_environment({"STILLSHAPE_CACHE": str(cache)} if cache else None)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"the {job} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout)


def _only_fetch(model: str, setting: Setting) -> list[Contender]:
    """The export is part of what is measured, so there is nothing to convert beforehand."""
    checkpoint(model)
    return []


def _measure(model: str, contenders: list[Contender], setting: Setting) -> Result:
    request = {"prompt": STANDARD.prompts(seed=0)[0], "new_tokens": STANDARD.new_tokens}
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        source, out = str(checkpoint(model).path), f"{folder}/model"
        export = in_fresh_process("export", model=source, out=out, precision=setting.precision)
        loads = [in_fresh_process("load", model=out, threads=setting.threads, **request) for _ in range(setting.rounds)]
        report = stillshape.inspect(out, sequence_length=STANDARD.prompt_tokens + STANDARD.new_tokens, slots=1)
    sizes = {name: report[name] for name in ("cache_bytes", "weights_bytes")}
    return {name: median(load[name] for load in loads) for name in loads[0]} | export | sizes


def _of(model: str, summary: str, rounds: int) -> Scenario:
    return Scenario(summary, rounds, partial(_only_fetch, model), partial(_measure, model))


FOOTPRINT = _of(SMALL_MODEL, "our load time and memory", 5)
LARGE = _of(random_models.LARGE_MIXTURE, "the same, for a mixture with 17 GB of random weights", 1)
