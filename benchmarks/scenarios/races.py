"""The scenarios that race contenders on one workload."""

from dataclasses import asdict, replace
from functools import partial

from benchmarks import ours
from benchmarks.contender import Contender
from benchmarks.models import MIXTURE_MODEL, SMALL_MODEL, checkpoint
from benchmarks.peers import llama_cpp
from benchmarks.scenarios.setting import Scenario, Setting, ours_alone, ours_and_best_peers
from benchmarks.timing import Result, Workload, race
from stillshape.pipelines.engines.native import read_bandwidth

STANDARD = Workload(prompt_tokens=256, new_tokens=64)


def measure(workload: Workload, contenders: list[Contender], setting: Setting) -> Result:
    bandwidths: list[float] = []  # one for each round, since a shared machine's changes by the second

    def probe() -> None:
        bandwidths.append(read_bandwidth(setting.threads))

    return {
        "workload": asdict(workload),
        "rows": race(contenders, workload, setting.threads, setting.rounds, probe),
        "bandwidths": bandwidths,
    }


def against_llama_cpp(setting: Setting, model: str = SMALL_MODEL) -> list[Contender]:
    """Flash attention both on and off, since the tuning on the standard workload need not hold here."""
    source = checkpoint(model)
    peers = llama_cpp.candidates(source, setting.precision) if "llama.cpp" in setting.peers else []
    return [
        ours.contender(source, setting.precision),
        *peers,
        *llama_cpp.other_builds(setting.llama_cpp_builds, source, setting.precision),
    ]


def _against_everyone(setting: Setting) -> list[Contender]:
    builds = llama_cpp.other_builds(setting.llama_cpp_builds, checkpoint(SMALL_MODEL), setting.precision)
    return ours_and_best_peers(setting) + builds


def _each_instruction_set(setting: Setting) -> list[Contender]:
    """Ours on each vector path that this processor runs, and a baseline on each of those that it has."""
    releases = ours_alone(setting)
    if setting.baseline:
        releases.append(ours.baseline(setting.baseline, checkpoint(SMALL_MODEL), setting.precision))
    return [
        replace(release, variant=f"{release.variant}, {isa}", environment={"STILLSHAPE_ISA": isa})
        for release in releases
        for isa in ours.instruction_sets(release.python)
        if isa != "portable"
    ]


def _two_lengths(setting: Setting) -> list[Contender]:
    (base,) = ours_alone(setting)
    return [
        replace(base, variant=f"{base.variant}, sequence_length={length}", settings={"sequence_length": length})
        for length in (8192, 512)
    ]


RUNTIMES = Scenario("a checkpoint in every runtime's own format", 7, _against_everyone, partial(measure, STANDARD))
BATCH = Scenario("eight requests at once", 3, against_llama_cpp, partial(measure, Workload(128, 64, requests=8)))
KERNELS = Scenario("each instruction set, and --baseline", 15, _each_instruction_set, partial(measure, STANDARD))
LENGTH = Scenario("sequence_length 8192 against 512", 15, _two_lengths, partial(measure, STANDARD))
MIXTURE = Scenario(
    "Granite's mixture of experts", 7, partial(against_llama_cpp, model=MIXTURE_MODEL), partial(measure, STANDARD)
)
