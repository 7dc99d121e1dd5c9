"""Results as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence
from statistics import median

from benchmarks.timing import Result, Row, fastest, lead, ratio

ByPrecision = dict[str, Result]

SPEEDS = ("prefill", "decode")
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


def _label(row: Row, result: Result) -> str:
    return f"**{row['label']}**" if row is result["rows"][0] else row["label"]


def best_of_each_runtime(rows: list[Row], speed: str) -> list[Row]:
    runtimes = dict.fromkeys(row["runtime"] for row in rows)
    return [fastest([row for row in rows if row["runtime"] == runtime], speed) for runtime in runtimes]


def _speed_and_lead(row: Row, rows: list[Row], speed: str) -> str:
    """Ours has its ratio to the fastest of the others, which may be another for each speed."""
    cell = _speed(row[speed], int(speed == "decode"))
    return f"{cell}, **{lead(rows, speed)[0]:.2f} x**" if row is rows[0] and len(rows) > 1 else cell


def _headline(results: ByPrecision) -> str:
    (result,), cells = results.values(), []
    for name, race in result["races"].items():
        rows = race["rows"]
        for pair in zip(*(best_of_each_runtime(rows, speed) for speed in SPEEDS), strict=True):
            is_ours, read = pair[0] is rows[0], pair[0]["bytes_per_token"] / 1e6
            cells.append(
                [
                    f"{name} (rounds: {race['rounds']})" if is_ours else "",
                    f"**{pair[0]['runtime']}**" if is_ours else pair[0]["runtime"],
                    f"{read:,.0f} + {_megabytes(race['cache_bytes'])}",
                    *(_speed_and_lead(row, rows, speed) for row, speed in zip(pair, SPEEDS, strict=True)),
                ]
            )
    header = ["Prompt", "Runtime", "Weights + cache read for a token", "Prefill, tokens/s", "Decode, tokens/s"]
    return table(header, cells, text_columns=2)


def _race(results: ByPrecision) -> str:
    workload = next(iter(results.values()))["workload"]
    each = f" for each of {workload['requests']} requests; speeds are totals" if workload["requests"] > 1 else ""
    lines = [f"{workload['prompt_tokens']:,} prompt tokens, then {workload['new_tokens']} new tokens{each}."]
    cells: list[list[str]] = []
    for precision, result in results.items():
        rows = result["rows"]
        best = [row for speed in SPEEDS for row in best_of_each_runtime(rows, speed)]
        for row in (row for row in rows if row in best or row["runtime"] == rows[0]["runtime"]):
            sizes = _megabytes(row["bytes"]), _megabytes(row["bytes_per_token"])
            cells.append([_label(row, result), *sizes, *(_speed_and_lead(row, rows, speed) for speed in SPEEDS)])
        if workload["requests"] == 1:
            share = ratio(rows[0]["decode"], result["bandwidths"]) * rows[0]["bytes_per_token"]
            bandwidth = median(result["bandwidths"]) / 1e9
            lines.append(f"Our {precision} decode reads weights at {share:.0%} of the measured {bandwidth:.1f} GB/s.")
        if turns := result.get("turns"):
            first, second = turns["seconds"]
            opening = f"In {precision}, a conversation of {turns['tokens']:,} tokens"
            lines.append(
                f"{opening} waits {first:.1f} s for its first answer to start, and {second:.2f} s for its next."
            )
    header = ["", "Weights", "Read for a token", "Prefill, tokens/s", "Decode, tokens/s"]
    return "\n".join(lines) + "\n\n" + table(header, cells)


def _quality(results: ByPrecision) -> str:
    first = next(iter(results.values()))
    reference = first["rows"][0]["reference_perplexity"]
    rows = [
        [
            _label(row, result),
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


_TABLES: dict[str, Callable[[ByPrecision], str]] = {
    "headline": _headline,
    "quality": _quality,
    "rows": _few_rows,
    "speculation": _speculation,
    "drafts": _drafts,
    "footprint": _footprint,
    "large": _footprint,
}


def section(scenario: str, results: ByPrecision) -> str:
    first = next(iter(results.values()))
    rows = [
        row
        for result in results.values()
        for race in result.get("races", {"": result}).values()
        for row in race.get("rows", ())
    ]
    versions = dict.fromkeys(f"{row['runtime']} {row['version']}" for row in rows if row.get("version"))
    rounds = "" if scenario in ("headline", "quality") else f", rounds: {first['rounds']}"
    caption = f"With {first['threads']} threads on {first['cpu']}{rounds}."
    caption += f"\nVersions: {'; '.join(versions)}." if len(versions) > 1 else ""
    return f"{caption}\n\n{_TABLES.get(scenario, _race)(results)}\n"
