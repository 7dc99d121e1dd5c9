"""Each peer at its best: its candidate formats and settings are raced once on a machine, and the winners remembered."""

import hashlib
import json
from pathlib import Path
from statistics import median

from benchmarks.cache import CACHE, built
from benchmarks.contender import Contender
from benchmarks.machine import cpu
from benchmarks.timing import Row, Workload, fastest, race

WORKLOAD = Workload(prompt_tokens=256, new_tokens=32)
ROUNDS = 3
TIE = 0.98


def best(candidates: list[Contender], threads: int) -> list[Contender]:
    if len(candidates) < 2:
        return candidates

    def tune(target: Path) -> None:
        target.write_text(json.dumps(race(candidates, WORKLOAD, threads, ROUNDS), indent=1))

    digest = hashlib.sha256(repr((cpu(), threads, candidates)).encode()).hexdigest()[:16]
    labels = winners(json.loads(built(CACHE / "tuning" / f"{digest}.json", tune).read_text()))
    return [candidate for candidate in candidates if candidate.label in labels]


def winners(rows: list[Row]) -> set[str]:
    """One label if a candidate is level with the best at both prefill and decode; otherwise the best at each."""
    leaders = {speed: fastest(rows, speed) for speed in ("prefill", "decode")}
    level = [row for row in rows if all(median(row[s]) >= TIE * median(top[s]) for s, top in leaders.items())]
    return {fastest(level, "decode")["label"]} if level else {row["label"] for row in leaders.values()}
