"""Interleaved rounds: every contender runs the same tokens in turn, so that a noisy minute hits them all alike."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from benchmarks.cache import say
from benchmarks.contender import Contender, Worker
from benchmarks.traffic import bytes_per_token

Row = dict[str, Any]
Result = dict[str, Any]  # of a scenario


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    requests: int = 1

    @property
    def sequence_length(self) -> int:
        """Room for the request, rounded up to a multiple of 256 as llama.cpp does."""
        return -(-(self.prompt_tokens + self.new_tokens) // 256) * 256

    def prompts(self, seed: int) -> list[list[int]]:
        """Ordinary ids of any vocabulary here. They differ by seed, so that no runtime's prefix cache can help."""
        return np.random.default_rng(seed).integers(1000, 30000, (self.requests, self.prompt_tokens)).tolist()

    def speeds(self, reply: dict[str, Any]) -> tuple[float, float]:
        """Prefill and decode in tokens a second, over all requests. The first new token belongs to the prefill."""
        prefill = self.requests * self.prompt_tokens / reply["prompt_seconds"]
        return prefill, self.requests * (self.new_tokens - 1) / reply["generation_seconds"]


def race(
    contenders: Sequence[Contender],
    workload: Workload,
    threads: int,
    rounds: int,
    after_first: Callable[[], object] = lambda: None,
) -> list[Row]:
    """A row for each contender, with its speeds in every round. `after_first` follows each turn of the first."""
    warm_up = Workload(prompt_tokens=8, new_tokens=4, requests=workload.requests)
    with ExitStack() as stack:
        entries = []
        for contender in contenders:
            worker = stack.enter_context(Worker(contender, threads, workload.sequence_length, workload.requests))
            entries.append((worker, describe(worker) | {"prefill": [], "decode": []}))
        for number in range(1, rounds + 1):
            for worker, row in entries if number % 2 else reversed(entries):
                # Before every turn, since the system may have dropped an idle worker's mapped weights.
                worker.generate(warm_up.prompts(rounds + number), warm_up.new_tokens)
                prefill, decode = workload.speeds(worker.generate(workload.prompts(number), workload.new_tokens))
                row["prefill"].append(prefill)
                row["decode"].append(decode)
                say(f"round {number}  {row['label']:<52} prefill {prefill:7.1f}  decode {decode:6.1f}")
                if row is entries[0][1]:
                    after_first()
        return [row for _, row in entries]


def describe(worker: Worker) -> Row:
    contender = worker.contender
    return {
        "label": contender.label,
        "runtime": contender.runtime,
        "version": worker.version,
        "bytes": contender.weights.stat().st_size,
        "bytes_per_token": bytes_per_token(contender.model, contender.weights),
    }


def fastest(rows: Sequence[Row], speed: str) -> Row:
    return max(rows, key=lambda row: median(row[speed]))


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median of the ratios within each round, so that drift between rounds cancels."""
    return median(a / b for a, b in zip(ours, theirs, strict=True))


def lead(rows: Sequence[Row], speed: str) -> tuple[float, Row]:
    """The first row over the fastest of the others."""
    rival = fastest(rows[1:], speed)
    return ratio(rows[0][speed], rival[speed]), rival
