"""The scenarios that race contenders on one workload."""

from dataclasses import asdict, replace
from functools import partial

import stillshape
from benchmarks import ours, random_models
from benchmarks.contender import Contender
from benchmarks.models import HEADLINE_MODEL, MIXTURE_MODEL, checkpoint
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
        "weights_bytes_per_token": stillshape.inspect(contenders[0].model)["weights_bytes_per_token"],
    }


def against_llama_cpp(setting: Setting, model: str = HEADLINE_MODEL, isa: str = "native") -> list[Contender]:
    """Flash attention both on and off, since the tuning on the headline workload need not hold here."""
    source = checkpoint(model)
    peers = llama_cpp.candidates(source, setting.precision, isa) if "llama.cpp" in setting.peers else []
    builds = setting.llama_cpp_builds if isa == "native" else ()
    return [
        ours.contender(source, setting.precision),
        *peers,
        *llama_cpp.other_builds(builds, source, setting.precision),
    ]


def _against_everyone(setting: Setting) -> list[Contender]:
    builds = llama_cpp.other_builds(setting.llama_cpp_builds, checkpoint(HEADLINE_MODEL), setting.precision)
    return ours_and_best_peers(setting) + builds


def _avx2_only(setting: Setting) -> list[Contender]:
    first, *peers = against_llama_cpp(setting, isa="avx2")
    return [replace(first, environment={"STILLSHAPE_ISA": "avx2"}), *peers]


def _each_instruction_set(setting: Setting) -> list[Contender]:
    """Ours on each vector path that this processor runs, and a baseline on each of those that it has."""
    releases = ours_alone(setting)
    if setting.baseline:
        releases.append(ours.baseline(setting.baseline, checkpoint(HEADLINE_MODEL), setting.precision))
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


HEADLINE = Scenario("256 + 64 tokens against every peer", 9, _against_everyone, partial(measure, STANDARD))
BATCH = Scenario("eight requests at once", 3, against_llama_cpp, partial(measure, Workload(128, 64, requests=8)))
AVX2 = Scenario("AVX2 forced on both sides", 5, _avx2_only, partial(measure, STANDARD))
KERNELS = Scenario("each instruction set, and --baseline", 15, _each_instruction_set, partial(measure, STANDARD))
LENGTH = Scenario("sequence_length 8192 against 512", 15, _two_lengths, partial(measure, STANDARD))
LONG = Scenario("2,560 tokens of context", 1, _against_everyone, partial(measure, Workload(2560, 32)))
MIXTURE = Scenario(
    "Granite's mixture of experts", 7, partial(against_llama_cpp, model=MIXTURE_MODEL), partial(measure, STANDARD)
)
PHI2 = Scenario(
    "random weights of Phi-2's size",
    2,
    partial(against_llama_cpp, model=random_models.PHI2),
    partial(measure, STANDARD),
)
