"""What a scenario is given, and what it is."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import ours
from benchmarks.contender import Contender
from benchmarks.models import SMALL_MODEL, checkpoint
from benchmarks.peers import PEERS
from benchmarks.peers.llama_cpp import Build
from benchmarks.timing import Result
from benchmarks.tuning import best

PRECISIONS = ("int8", "int4")


@dataclass(frozen=True)
class Setting:
    precision: str
    peers: tuple[str, ...]
    threads: int
    rounds: int
    text: Path
    humaneval: Path
    llama_cpp_builds: tuple[Build, ...] = ()
    baseline: Path | None = None  # a Python that has another version of Stillshape


@dataclass(frozen=True)
class Scenario:
    summary: str
    rounds: int  # the default
    contenders: Callable[[Setting], list[Contender]]  # installs and converts what is missing; ours comes first
    measure: Callable[[list[Contender], Setting], Result]
    precisions: tuple[str, ...] = PRECISIONS  # it runs once for each


def ours_alone(setting: Setting) -> list[Contender]:
    return [ours.contender(checkpoint(SMALL_MODEL), setting.precision)]


def ours_and_best_peers(setting: Setting) -> list[Contender]:
    contenders = ours_alone(setting)
    for peer in (peer for peer in setting.peers if peer in PEERS):
        contenders += best(PEERS[peer](checkpoint(SMALL_MODEL), setting.precision), setting.threads)
    return contenders
