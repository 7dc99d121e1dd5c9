"""The int8 cache against the int16 one: python -m benchmarks.cache_precision [MODEL ...]

With no model, its speed in a few layers of Qwen3-4B's size. With models, what it adds to their int4's KL.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import median

import stillshape
from benchmarks import machine, ours, quality, report
from benchmarks.models import checkpoint
from benchmarks.random_models import QWEN3_LAYERS
from benchmarks.targets import ratio
from benchmarks.timing import Workload, race
from stillshape.folder import open_folder
from stillshape.graph_tools.fused.layout import FusedLayout
from stillshape.pipelines.engines.cache_layout import plan_places
from stillshape.resources import usable_cores

PRECISIONS = ("int16", "int8")


def speed_table(contexts: list[int], rounds: int) -> str:
    folder = Path(stillshape.inspect(checkpoint(QWEN3_LAYERS).path, precision="int4", slots=1)["path"])
    model, cells = FusedLayout.of(open_folder(folder)).architecture, []
    contenders = [
        replace(ours.of_folder(folder, each), settings={"engine_options": {"cache_precision": each}})
        for each in PRECISIONS
    ]
    for tokens in contexts:
        rows = race(contenders, Workload(tokens, 128), usable_cores(), rounds)
        for precision, row in zip(PRECISIONS, rows, strict=True):
            cached = tokens * sum(place.position_bytes for place in plan_places(model, tokens, 1, precision))
            speeds = (
                f"{median(row[speed]):.0f} ({ratio(row[speed], rows[0][speed]):.2f} x)"
                for speed in ("prefill", "decode")
            )
            cells.append(
                [f"{tokens:,}, {precision}", f"{row['bytes_per_token'] / 1e6:.0f} + {cached / 1e6:.0f} MB", *speeds]
            )
    return report.table(
        ["Tokens, cache", "Weights + cache read for a token", "Prefill, tokens/s", "Decode, tokens/s"], cells
    )


def kl_row(name: str, text: Path) -> list[str]:
    source, losses = checkpoint(name), []
    for precision in PRECISIONS:
        settings = {
            "sequence_length": quality.WINDOW_TOKENS,
            "slots": 1,
            "engine_options": {"cache_precision": precision},
        }
        with stillshape.TextGenerationPipeline(source.path, precision="int4", **settings) as pipe:
            losses.append(quality.measure(pipe.logits, source, text).kl)
    return [name.rpartition("/")[2], *(f"{kl:.4f}" for kl in losses), f"{losses[1] / losses[0] - 1:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 16000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT)
    arguments = parser.parse_args()
    if arguments.models:
        print(
            report.table(
                ["int4", "KL, int16 cache", "KL, int8 cache", "Added"],
                [kl_row(each, arguments.text) for each in arguments.models],
            )
        )
    else:
        print(f"With {usable_cores()} threads on {machine.cpu()}.\n\n{speed_table(arguments.tokens, arguments.rounds)}")


if __name__ == "__main__":
    main()
