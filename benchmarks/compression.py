"""Quality against speed for every format: python -m benchmarks.compression"""

import argparse
import json
import math
import time
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

import stillshape
from benchmarks import machine, ours, quality, report, texts
from benchmarks.cache import CACHE, built
from benchmarks.chart import INK, OURS
from benchmarks.models import SMALL_MODEL, checkpoint
from benchmarks.scenarios.races import STANDARD
from benchmarks.timing import Row, race, ratio
from stillshape.resources import usable_cores

GPT2 = "openai-community/gpt2"
# name -> export options. Those with `sparsity` or `bits` are calibrated on the file.
FORMATS: dict[str, dict[str, Any]] = {
    "int8": {"precision": "int8"},
    "float16": {"precision": "float16"},
    "int4": {"precision": "int4"},
    "int4, self": {"calibration": "self"},
    "int4, a file": {"bits": None},
    "int4, a file, 5.9 bits": {"bits": 5.9},
    "int8, 50% zeros": {"sparsity": 0.5},
    "int8, 2:4": {"sparsity": "2:4"},
    "int8, 70% zeros": {"sparsity": 0.7},
    "int4, 50% zeros": {"sparsity": 0.5, "precision": "int4"},
}
CHOSEN = {
    GPT2: [name for name in FORMATS if name not in ("float16", "int4, a file, 5.9 bits")],
    SMALL_MODEL: [name for name in FORMATS if name != "int4, 50% zeros"],
}


def prepare(model: str, name: str, text: Path, calibration: Path) -> tuple[Path, Row]:
    """The folder, and its quality and export time. Both are kept until they are deleted."""
    source, options = checkpoint(model), FORMATS[name]
    if "bits" in options or "sparsity" in options:
        options = options | {"calibration": calibration}

    def export(home: Path) -> None:
        began = time.perf_counter()
        stillshape.export(source.path, home / "model", max_kl=math.inf, **options)  # ruinous rows too
        seconds = time.perf_counter() - began
        with stillshape.TextGenerationPipeline(home / "model", sequence_length=quality.WINDOW_TOKENS, slots=1) as pipe:
            scores = {
                kind: quality.measure(pipe.logits, source, texts.text_of(kind, text), windows)
                for kind, windows in texts.WINDOWS.items()
            }
        record = asdict(scores["Wikipedia"]) | {"kls": [score.kl for score in scores.values()]}
        (home / "quality.json").write_text(json.dumps(record | {"export_seconds": seconds}))

    home = built(CACHE / "compression" / source.key / name, export)
    return home / "model", json.loads((home / "quality.json").read_text())


def tabulate(results: dict[str, list[Row]]) -> str:
    cells = [
        [
            f"**{model.split('/')[-1]}**" if row is rows[0] else "",
            row["name"],
            f"{row['bytes'] / 1e6:.0f} MB",
            *(f"{kl:.3g}" if kl > 1e-6 else "0" for kl in row["kls"]),
            f"{row['perplexity'] / row['reference_perplexity']:.2f} x",
            f"{row['same_top_token']:.0%}",
            f"{ratio(row['decode'], rows[0]['decode']):.2f} x",
            f"{row['export_seconds']:.0f} s",
        ]
        for model, rows in results.items()
        for row in rows
    ]
    header = ["", "Format", "Weights", *(f"KL, {kind}" for kind in texts.WINDOWS)]
    header += ["Perplexity", "Same top token", "Decode", "Export"]
    return report.table(header, cells, text_columns=2)


def draw(results: dict[str, list[Row]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for panel, (model, rows) in zip(figure.subplots(1, len(results), sharey=True), results.items(), strict=True):
        for row in rows:
            point = median(row["decode"]), max(row["kl"], 1e-3)
            panel.scatter(*point, color="#c8553d" if "sparsity" in FORMATS[row["name"]] else OURS)
            panel.annotate(row["name"], point, (5, -3), textcoords="offset points", fontsize=8, color=INK)
        panel.set(yscale="log", xlabel="decode, tokens a second")
        panel.set_title(model.split("/")[-1], loc="left", weight="bold", color=INK)
        panel.margins(x=0.35, y=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supylabel("KL on Wikipedia (under 0.001 is drawn there)", fontsize=10)
    figure.savefig(path, dpi=120, facecolor="white", metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT, help="WikiText-2's test set")
    parser.add_argument("--calibration", type=Path, default=quality.DEFAULT_CALIBRATION)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, metavar="FILE")
    arguments, threads, results = parser.parse_args(), usable_cores(), {}
    for model, names in CHOSEN.items():
        folders, scores = zip(
            *(prepare(model, name, arguments.text, arguments.calibration) for name in names), strict=True
        )
        rows = race(list(map(ours.of_folder, folders, names)), STANDARD, threads, arguments.rounds)
        results[model] = [row | score | {"name": name} for row, score, name in zip(rows, scores, names, strict=True)]
    if arguments.chart:
        draw(results, arguments.chart)
    heading = f"Measured in {arguments.rounds} rounds, with {threads} threads on {machine.cpu()}."
    print(f"{heading}\n\n{tabulate(results)}")


if __name__ == "__main__":
    main()
