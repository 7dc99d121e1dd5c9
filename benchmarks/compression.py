"""Quality against speed for every format: python -m benchmarks.compression [MODEL]"""

import argparse
import json
import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import stillshape
from benchmarks import machine, ours, quality, report, texts
from benchmarks.cache import CACHE, built
from benchmarks.chart import INK, OURS
from benchmarks.models import DRAFT_MODEL, checkpoint
from benchmarks.scenarios.races import STANDARD
from benchmarks.timing import Row, race, ratio
from stillshape.resources import usable_cores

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


def tabulate(rows: list[Row]) -> str:
    cells = [
        [
            row["name"],
            f"{row['bytes'] / 1e6:.0f} MB",
            *(f"{kl:.3g}" if kl > 1e-6 else "0" for kl in row["kls"]),
            f"{row['perplexity'] / row['reference_perplexity']:.2f} x",
            f"{row['same_top_token']:.0%}",
            f"{ratio(row['decode'], rows[0]['decode']):.2f} x",
            f"{row['export_seconds']:.0f} s",
        ]
        for row in rows
    ]
    header = ["Format", "Weights", *(f"KL, {kind}" for kind in texts.WINDOWS)]
    return report.table([*header, "Perplexity", "Same top token", "Decode", "Export"], cells)


def draw(model: str, rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    panel = figure.subplots()
    for row in rows:
        point = ratio(row["decode"], rows[0]["decode"]), max(row["kl"], 1e-3)
        panel.scatter(*point, color="#c8553d" if "sparsity" in FORMATS[row["name"]] else OURS)
        panel.annotate(row["name"], point, (5, -3), textcoords="offset points", fontsize=8, color=INK)
    panel.set(yscale="log", xlabel="Decode speed, over int8's", ylabel="KL on Wikipedia (under 0.001 is drawn there)")
    panel.set_title(model.split("/")[-1], loc="left", weight="bold", color=INK)
    panel.margins(x=0.2, y=0.08)
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120, facecolor="white", metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DRAFT_MODEL)
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT, help="WikiText-2's test set")
    parser.add_argument("--calibration", type=Path, default=quality.DEFAULT_CALIBRATION)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--chart", type=Path, metavar="FILE")
    given, threads = parser.parse_args(), usable_cores()
    folders, scores = zip(*(prepare(given.model, name, given.text, given.calibration) for name in FORMATS), strict=True)
    speeds = race(list(map(ours.of_folder, folders, FORMATS)), STANDARD, threads, given.rounds)
    rows = [row | score | {"name": name} for row, score, name in zip(speeds, scores, FORMATS, strict=True)]
    if given.chart:
        draw(given.model, rows, given.chart)
    print(f"{given.model}. {machine.conditions(threads, given.rounds)}\n\n{tabulate(rows)}")


if __name__ == "__main__":
    main()
