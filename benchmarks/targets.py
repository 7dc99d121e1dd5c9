"""What Stillshape aims for, and how a result is held against it."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from benchmarks.ours import BASELINE, DENSE, RUNTIME
from benchmarks.timing import Row, fastest

Result = dict[str, Any]

# scenario -> speed -> the least ratio to the fastest other row, for int8 and int4
RATIOS = {
    "headline": {"decode": (1.5, 1.8), "prefill": (1.2, 1.5)},
    "batch": {"decode": (2.0, 2.0)},
    "avx2": {"decode": (1.0, 1.0)},
    "length": {"decode": (0.97, 0.97), "prefill": (0.97, 0.97)},
    "long": {"decode": (1.0, 1.0), "prefill": (1.0, 1.0)},
    "phi2": {"decode": (1.0, 1.0), "prefill": (1.0, 1.0)},
    "mixture": {"decode": (1.5, 1.5), "prefill": (3.0, 3.0)},
    "lfm2": {"prefill": (1.0, 1.0)},
    "qwen3.5": {"prefill": (1.0, 1.0)},
}
MIXTURE_OVER_DENSE = {"decode": 0.72, "prefill": 0.65}
RECURRENT_BANDWIDTH_SHARE, FIRST_TURN_OVER_SECOND = 0.75, 10
# With AVX-512 VNNI these replace the headline's. Decoding must reach either its ratio or its share of the bandwidth.
VNNI_RATIOS = {"decode": (1.55, 1.5), "prefill": (1.25, 1.2)}
VNNI_BANDWIDTH_SHARE = (0.9, 0.85)
# instruction set -> speed -> the least ratio to a baseline of release 0.1.0
BASELINE_RATIOS = {"avx512": {"prefill": (1.35, 1.4)}, "avx2": {"decode": (1.0, 1.0), "prefill": (1.0, 1.0)}}
FOUR_ROWS_OVER_ONE = (1.1, 1.35)
GREEDY_DRAFT_RATIO, LEAST_DRAFT_RATIO = (1.8, 1.45), 0.95
SPECULATION_RATIOS = {"rewrite": 1.5, "prose": 0.97}
BANDWIDTH_SHARE = 0.8
KL = {"int8": 0.004, "int4": 0.126}
INT4_BYTES = 229e6
LOAD_SECONDS = 1.0
PRIVATE_BYTES_BEYOND_CACHE = 150e6
EXPORT_PEAK_BYTES = {"footprint": 1e9, "large": 2e9}


@dataclass(frozen=True)
class Check:
    what: str
    value: float
    target: float
    style: str  # formats both numbers
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.target if self.at_most else self.value >= self.target


def ratio(ours: list[float], theirs: list[float]) -> float:
    """The median of the ratios within each round, so that drift between rounds cancels."""
    return median(a / b for a, b in zip(ours, theirs, strict=True))


def lead(rows: list[Row], speed: str) -> tuple[float, Row]:
    """The first row over the fastest of the others."""
    rival = fastest(rows[1:], speed)
    return ratio(rows[0][speed], rival[speed]), rival


def bandwidth_share(result: Result) -> float:
    return ratio(result["rows"][0]["decode"], result["bandwidths"]) * result["weights_bytes_per_token"]


def _baseline_checks(precision: str, rows: list[Row]) -> list[Check]:
    by_label, found = {row["label"]: row for row in rows}, []
    for isa, speeds in BASELINE_RATIOS.items():
        ours, baseline = (by_label.get(f"{runtime} {precision}, {isa}") for runtime in (RUNTIME, BASELINE))
        for speed, targets in speeds.items() if ours and baseline else ():
            value = ratio(ours[speed], baseline[speed])
            found.append(
                Check(f"{speed} on {isa} against the baseline", value, targets[precision == "int4"], "{:.2f} x")
            )
    return found


def _draft_checks(precision: str, rows: list[Row]) -> list[Check]:
    greedy = ratio(rows[0]["on"], rows[0]["off"])
    worst = min(ratio(row["whole on"], row["whole off"]) for row in rows)
    return [
        Check("decode of one greedy client", greedy, GREEDY_DRAFT_RATIO[precision == "int4"], "{:.2f} x"),
        Check("worst case, with the prompts", worst, LEAST_DRAFT_RATIO, "{:.2f} x"),
    ]


def checks(scenario: str, precision: str, result: Result) -> list[Check]:
    found = []
    rows, column = result.get("rows", []), precision == "int4"
    dense = None
    if scenario == "mixture":
        *rows, dense = rows
    with_vnni = scenario == "headline" and "avx512_vnni" in result["cpu"]
    if scenario in RATIOS and len(rows) > 1:
        for speed, targets in (VNNI_RATIOS if with_vnni else RATIOS[scenario]).items():
            value, rival = lead(rows, speed)
            found.append(Check(f"{speed} against {rival['label']}", value, targets[column], "{:.2f} x"))
    if scenario == "headline":
        share = VNNI_BANDWIDTH_SHARE[column] if with_vnni else BANDWIDTH_SHARE
        if not (with_vnni and found and found[0].met):
            found.append(Check("decode, share of memory bandwidth", bandwidth_share(result), share, "{:.0%}"))
    for speed, least in MIXTURE_OVER_DENSE.items() if dense else ():
        found.append(Check(f"{speed} against our {DENSE}", ratio(rows[0][speed], dense[speed]), least, "{:.2f} x"))
    if "turns" in result:
        share, (first, second) = bandwidth_share(result), result["turns"]["seconds"]
        found.append(Check("decode, share of memory bandwidth", share, RECURRENT_BANDWIDTH_SHARE, "{:.0%}"))
        found.append(Check("first turn's wait over the second's", first / second, FIRST_TURN_OVER_SECOND, "{:.0f} x"))
    if scenario == "kernels":
        found += _baseline_checks(precision, rows)
    if scenario == "rows":
        seconds = {row["rows"]: row["seconds"] for row in rows}
        cost = ratio(seconds[4], seconds[1])
        found.append(Check("step of 4 rows over one of 1", cost, FOUR_ROWS_OVER_ONE[column], "{:.2f} x", at_most=True))
    if scenario == "drafts":
        found += _draft_checks(precision, rows)
    if scenario == "quality":
        found.append(Check("KL", rows[0]["kl"], KL[precision], "{:.4f}", at_most=True))
        if precision == "int4":
            found.append(Check("weights", rows[0]["bytes"] / 1e6, INT4_BYTES / 1e6, "{:.1f} MB", at_most=True))
    if scenario == "speculation":
        for row in rows:
            if target := SPECULATION_RATIOS.get(row["task"]):
                found.append(Check(f"{row['task']}, on against off", ratio(row["on"], row["off"]), target, "{:.2f} x"))
    if scenario == "footprint":
        found.append(Check("load", result["load_seconds"], LOAD_SECONDS, "{:.2f} s", at_most=True))
        extra = (result["private_bytes"] - result["cache_bytes"]) / 1e6
        limit = PRIVATE_BYTES_BEYOND_CACHE / 1e6
        found.append(Check("private memory beyond the cache in use", extra, limit, "{:.0f} MB", at_most=True))
    if scenario in EXPORT_PEAK_BYTES:
        peak = result["export_peak_bytes"] / 1e6
        found.append(Check("export peak", peak, EXPORT_PEAK_BYTES[scenario] / 1e6, "{:.0f} MB", at_most=True))
    return found
