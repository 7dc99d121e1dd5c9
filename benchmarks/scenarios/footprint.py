"""Our own load time, private memory and export peak memory, each in a fresh process."""

import json
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import Any

import stillshape
from benchmarks.cache import CACHE, BenchmarkError, child_environment
from benchmarks.contender import WORKERS, Contender
from benchmarks.models import HEADLINE_MODEL, checkpoint
from benchmarks.scenarios.races import STANDARD
from benchmarks.scenarios.setting import Result, Scenario, Setting, ours_alone


def _in_fresh_process(job: str, **arguments: Any) -> dict[str, float]:
    command = [sys.executable, WORKERS / "footprint.py", job, json.dumps(arguments | {"started": time.time()})]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"the {job} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout)


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    request = {"prompt": STANDARD.prompts(seed=0)[0], "new_tokens": STANDARD.new_tokens}
    loads = [
        _in_fresh_process("load", model=str(contenders[0].model), threads=setting.threads, **request)
        for _ in range(setting.rounds)
    ]
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        source = str(checkpoint(HEADLINE_MODEL).path)
        export = _in_fresh_process("export", model=source, out=f"{folder}/model", precision=setting.precision)
    length = STANDARD.prompt_tokens + STANDARD.new_tokens
    in_use = stillshape.inspect(contenders[0].model, sequence_length=length, slots=1)["cache_bytes"]
    return {name: median(load[name] for load in loads) for name in loads[0]} | export | {"cache_bytes": in_use}


FOOTPRINT = Scenario("our load time and memory", 5, ours_alone, _measure)
