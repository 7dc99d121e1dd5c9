"""The job that most people have: a real K-quant file, with a short prompt, a long one, and a busy machine."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace

from benchmarks import ours, traffic
from benchmarks.contender import Contender
from benchmarks.models import LARGE_MODEL, checkpoint
from benchmarks.peers import llama_cpp, mistral_rs
from benchmarks.scenarios.setting import Scenario, Setting
from benchmarks.timing import Result, Row, Workload, race
from benchmarks.tuning import winners

SHORT, LONG = Workload(prompt_tokens=256, new_tokens=32), Workload(prompt_tokens=8000, new_tokens=32)
BUSY = "256 tokens, with one core busy"
# It ends with its standard input, so it cannot outlive this process.
_SPIN = "import select\nwhile not select.select([0], [], [], 0)[0]: sum(range(100_000))"


def _contenders(setting: Setting) -> list[Contender]:
    file = llama_cpp.gguf(checkpoint(LARGE_MODEL), setting.precision)
    return [
        ours.of_file(file, setting.precision),
        *(llama_cpp.every_build_on_file(file) if "llama.cpp" in setting.peers else []),
        *(llama_cpp.build_on_file(build, file) for build in setting.llama_cpp_builds),
        *(mistral_rs.on_file(file) if "mistral.rs" in setting.peers else []),
    ]


def finalists(contenders: list[Contender], rows: list[Row]) -> list[Contender]:
    """Each runtime's best settings. Flash attention goes on both ways, since a short prompt says little about it."""
    rivals = defaultdict(list)
    for contender, row in zip(contenders, rows, strict=True):
        rivals[contender.runtime, contender.settings.get("flash_attention")].append(row)
    labels = set().union(*map(winners, rivals.values()))
    return [contender for contender in contenders if contender.label in labels]


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdin=subprocess.PIPE):
        yield


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    def run(workload: Workload, entrants: list[Contender], rounds: int) -> Result:
        cached = traffic.cache_bytes(contenders[0].model, workload.prompt_tokens)
        rows = race(entrants, workload, setting.threads, rounds)
        return {"workload": asdict(workload), "rounds": rounds, "cache_bytes": cached, "rows": rows}

    short = run(SHORT, contenders, setting.rounds)
    best = finalists(contenders, short["rows"])
    with busy_core():
        busy = run(replace(SHORT, new_tokens=16), best, -(-setting.rounds // 2))
    return {"races": {"256 tokens": short, "8,000 tokens": run(LONG, best, -(-setting.rounds // 5)), BUSY: busy}}


HEADLINE = Scenario("a K-quant file, at 256 and 8,000 tokens", 5, _contenders, _measure, precisions=("Q4_K_M",))
