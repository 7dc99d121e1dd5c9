"""Saved results as Markdown tables, written between two markers in docs/benchmarks.md."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.cache import CHECKOUT, BenchmarkError, say
from benchmarks.timing import Result, lead, ratio

PAGE = CHECKOUT / "docs" / "benchmarks.md"
BEGIN = "<!-- Written by `{}`, down to the closing mark. -->"
END = "<!-- End of the written part. -->"

ByPrecision = dict[str, Result]

TITLES = {
    "headline": "One request",
    "quality": "Size and quality",
    "batch": "Eight requests at once",
    "avx2": "AVX2 forced",
    "kernels": "Each instruction set",
    "rows": "A step of a few rows",
    "length": "The cost of a long `sequence_length`",
    "long": "Long context",
    "phi2": "A model of Phi-2's size",
    "mixture": "A mixture of experts: Granite 3.1 1B-A400M",
    "lfm2": "Short convolutions: a model of LFM2-1.2B's size",
    "qwen3.5": "The gated delta rule: a model of Qwen3.5-0.8B's size",
    "speculation": "Prompt lookup",
    "drafts": "A draft model",
    "footprint": "Load time and memory",
    "large": "Load time and memory of a large mixture",
}
TASKS = {
    "rewrite": "Rewriting a given HumanEval function",
    "prose": "Prose with nothing to copy",
    "completion": "Completing a HumanEval function",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.0f} MB"


def _speed(values: list[float], digits: int) -> str:
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{spread}"


def _race(results: ByPrecision, kl: dict[str, float]) -> str:
    workload = next(iter(results.values()))["workload"]
    each = f" for each of {workload['requests']} requests; speeds are totals" if workload["requests"] > 1 else ""
    lines = [f"{workload['prompt_tokens']:,} prompt tokens, then {workload['new_tokens']} new tokens{each}."]
    rows: list[list[str]] = []
    for precision, result in results.items():
        for row in result["rows"]:
            label = f"**{row['label']}**" if row is result["rows"][0] else row["label"]
            sizes = _megabytes(row["bytes"]), _megabytes(row["bytes_per_token"]) if "bytes_per_token" in row else ""
            rows.append([label, *sizes, _speed(row["prefill"], 0), _speed(row["decode"], 1)])
            if kl:
                rows[-1].append(f"{kl[row['label']]:.4f}" if row["label"] in kl else "")
        if workload["requests"] == 1 and workload["prompt_tokens"] <= 256:  # otherwise the cache is much of the traffic
            share = ratio(result["rows"][0]["decode"], result["bandwidths"]) * result["weights_bytes_per_token"]
            bandwidth = median(result["bandwidths"]) / 1e9
            lines.append(f"Our {precision} decode reads weights at {share:.0%} of the measured {bandwidth:.1f} GB/s.")
        if turns := result.get("turns"):
            first, second = turns["seconds"]
            lines.append(
                f"A turn of {turns['tokens']:,} tokens starts in {first:.1f} s, and the next in {second:.2f} s."
            )
    header = ["", "Weights", "Read for a token", "Prefill, tokens/s", "Decode, tokens/s", *(["KL"] if kl else [])]
    return "\n".join(lines) + "\n\n" + table(header, rows)


def _quality(results: ByPrecision) -> str:
    first = next(iter(results.values()))
    reference = first["rows"][0]["reference_perplexity"]
    rows = [
        [
            f"**{row['label']}**" if row is result["rows"][0] else row["label"],
            _megabytes(row["bytes"]),
            f"{row['kl']:.4f}",
            f"{row['same_top_token']:.1%}",
            f"{row['perplexity']:.2f}",
        ]
        for result in results.values()
        for row in result["rows"]
    ]
    header = ["", "Weights", "KL", "Same top token", "Perplexity"]
    return f"On `{first['text']}`, where float32 has a perplexity of {reference:.2f}.\n\n{table(header, rows)}"


def _speculation(results: ByPrecision) -> str:
    rows = [
        [
            f"{TASKS[row['task']]}, {precision}",
            str(row["tokens"]),
            _speed(row["off"], 1),
            _speed(row["on"], 1),
            f"{ratio(row['on'], row['off']):.2f} x",
        ]
        for precision, result in results.items()
        for row in result["rows"]
    ]
    return table(["", "Tokens", "Off, tokens/s", "On, tokens/s", "Ratio"], rows)


def _few_rows(results: ByPrecision) -> str:
    first = next(iter(results.values()))
    cells = []
    for precision, result in results.items():
        one, *more = (row["seconds"] for row in result["rows"])
        cells.append([precision, f"{median(one) * 1000:.1f} ms", *(f"{ratio(each, one):.2f} x" for each in more)])
    header = ["", "1 row", *(f"{row['rows']} rows" for row in first["rows"][1:])]
    return f"SmolLM2-1.7B after {first['context']} tokens, with logits for every row.\n\n{table(header, cells)}"


def _drafts(results: ByPrecision) -> str:
    rows = [
        [
            f"{precision}, {'one client' if row['clients'] == 1 else str(row['clients']) + ' clients'}, "
            + (f"temperature {row['temperature']}" if row["temperature"] else "greedy"),
            _speed(row["off"], 1),
            _speed(row["on"], 1),
            f"{ratio(row['on'], row['off']):.2f} x",
            f"{ratio(row['whole on'], row['whole off']):.2f} x",
        ]
        for precision, result in results.items()
        for row in result["rows"]
    ]
    header = ["", "Off, tokens/s", "On, tokens/s", "Ratio", "With the prompts' time"]
    return f"SmolLM2-1.7B-Instruct, with SmolLM2-135M-Instruct in int4 as its draft.\n\n{table(header, rows)}"


def _footprint(results: ByPrecision) -> str:
    rows = [
        [
            precision,
            _megabytes(result["weights_bytes"]),
            f"{result['load_seconds']:.2f} s",
            _megabytes(result["private_bytes"]),
            f"{result['decode']:.0f}",
            f"{result['export_seconds']:.0f} s",
            _megabytes(result["export_peak_bytes"]),
        ]
        for precision, result in results.items()
    ]
    running = ["Load, with imports", "Private memory after 256 + 64 tokens", "Decode, tokens/s"]
    return table(["", "Weights", *running, "Export", "Export peak"], rows)


def _leads(results: ByPrecision) -> str:
    """Over the fastest of the others, which may be another for each speed."""
    rows = []
    for precision, result in results.items():
        for speed in ("decode", "prefill") if len(result["rows"]) > 1 else ():
            value, rival = lead(result["rows"], speed)
            rows.append([f"{precision} {speed} against {rival['label']}", f"{value:.2f} x"])
    return table(["Stillshape", "Measured"], rows) if rows else ""


def section(scenario: str, results: ByPrecision, kl: dict[str, float] | None = None) -> str:
    special = {
        "quality": _quality,
        "rows": _few_rows,
        "speculation": _speculation,
        "drafts": _drafts,
        "footprint": _footprint,
        "large": _footprint,
    }
    body = special[scenario](results) if scenario in special else _race(results, kl or {})
    rounds = " and ".join(dict.fromkeys(str(result["rounds"]) for result in results.values()))
    command = f"`make bench ARGS={scenario}`" + ("." if scenario == "quality" else f", rounds: {rounds}.")
    parts = [f"### {TITLES[scenario]}", command, body, "" if scenario in special else _leads(results)]
    return "\n\n".join(filter(None, parts)) + "\n"


def load(folder: Path) -> dict[str, ByPrecision]:
    saved: dict[str, ByPrecision] = {}
    for scenario in TITLES:
        for precision in ("int8", "int4"):
            if (file := folder / f"{scenario}-{precision}.json").exists():
                saved.setdefault(scenario, {})[precision] = json.loads(file.read_text())
    return saved


def write(folder: Path, page: Path = PAGE) -> None:
    from benchmarks.chart import draw

    saved = load(folder)
    if "headline" not in saved:
        raise BenchmarkError(f"{folder} has no headline result to report: run the headline step first")
    machines = {(result["cpu"], result["threads"]) for results in saved.values() for result in results.values()}
    if len(machines) > 1:
        raise BenchmarkError(f"the results in {folder} mix CPUs or thread counts, {sorted(machines)}: run them again")
    ((cpu, threads),) = machines
    if "avx512" not in cpu and "avx_vnni" not in cpu:  # AVX2 is what the headline ran
        saved.pop("avx2", None)
    chart = page.with_suffix(".png")
    draw(saved["headline"], chart)
    versions = {row["runtime"]: row["version"] for result in saved["headline"].values() for row in result["rows"]}
    kl = {row["label"]: row["kl"] for result in saved.get("quality", {}).values() for row in result["rows"]}
    parts = [
        f"Measured with {threads} threads on {cpu}.\n"
        f"Versions: {'; '.join(f'{runtime} {version}' for runtime, version in versions.items())}.\n",
        f"![Decode and prefill speed of each runtime, from the first table below]({chart.name})\n",
        *(section(scenario, results, kl if scenario == "headline" else None) for scenario, results in saved.items()),
    ]
    if absent := [f"`{scenario}`" for scenario in TITLES if scenario not in (*saved, "avx2")]:
        parts.append(f"Not in this run: {', '.join(absent)}.\n")
    replace_results(page, "make bench ARGS=report", "\n".join(parts))


def replace_results(page: Path, command: str, results: str) -> None:
    """Rewrite the part of a page that belongs to this command."""
    begin = BEGIN.format(command)
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchmarkError(f"{page} has lost the marks that the results go between:\n{begin}\n{END}")
    page.write_text(f"{before}{begin}\n\n{results.strip()}\n\n{END}{after}", encoding="utf-8")
    say(f"wrote {page}")
