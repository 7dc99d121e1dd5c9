"""The int8 cache against the int16 one: python -m benchmarks.cache_precision [MODEL ...]

With no model, its speed in a few layers of Qwen3-4B's size. With models, what it adds to their int4's KL.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

import stillshape
from benchmarks import machine, quality, report, traffic
from benchmarks.models import checkpoint
from benchmarks.random_models import QWEN3_LAYERS
from benchmarks.timing import ratio
from stillshape.folder import open_folder
from stillshape.graph_tools.fused.layout import FusedLayout
from stillshape.resources import usable_cores

PRECISIONS = ("int16", "int8")
_PIECE_TOKENS, _NEW_TOKENS = 512, 32


def _open(model: Path, precision: str, length: int) -> stillshape.TextGenerationPipeline:
    return stillshape.TextGenerationPipeline(
        model, precision="int4", sequence_length=length, slots=1, engine_options={"cache_precision": precision}
    )


def speed_table(tokens: int, rounds: int) -> str:
    """The two take turns: at each piece of one long prompt, and then at answers to the whole of it."""
    folder = Path(stillshape.inspect(checkpoint(QWEN3_LAYERS).path, precision="int4", slots=1)["path"])
    layout, ids = FusedLayout.of(open_folder(folder)), np.random.default_rng(0).integers(1000, 16000, tokens).tolist()
    seconds, decode = dict.fromkeys(PRECISIONS, 0.0), {each: [] for each in PRECISIONS}
    with ExitStack() as stack:
        pipes = {each: stack.enter_context(_open(folder, each, tokens + _NEW_TOKENS)) for each in PRECISIONS}
        for end in range(_PIECE_TOKENS, tokens + _PIECE_TOKENS, _PIECE_TOKENS):
            for precision, pipe in pipes.items():
                seconds[precision] += pipe([ids[:end]], num_tokens_to_generate=1).generations[0].timings.prompt_seconds
        for _ in range(rounds):
            for precision, pipe in pipes.items():
                (answer,) = pipe([ids], num_tokens_to_generate=_NEW_TOKENS, speculate=False).generations
                decode[precision].append((_NEW_TOKENS - 1) / answer.timings.generation_seconds)
    cells = []
    for each in PRECISIONS:
        cached = traffic.cache_bytes(folder, tokens, each)
        read = f"{layout.bytes_per_token / 1e6:.0f} + {cached / 1e6:.0f} MB"
        prefill = f"{tokens / seconds[each]:.0f} ({seconds['int16'] / seconds[each]:.2f} x)"
        cells.append(
            [each, read, prefill, f"{median(decode[each]):.1f} ({ratio(decode[each], decode['int16']):.2f} x)"]
        )
    return report.table(["Cache", "Weights + cache read for a token", "Prefill, tokens/s", "Decode, tokens/s"], cells)


def kl_row(name: str, text: Path, windows: int) -> list[str]:
    source, losses = checkpoint(name), []
    for precision in PRECISIONS:
        with _open(source.path, precision, quality.WINDOW_TOKENS) as pipe:
            losses.append(quality.measure(pipe.logits, source, text, windows).kl)
    return [name.rpartition("/")[2], *(f"{kl:.4f}" for kl in losses), f"{losses[1] / losses[0] - 1:z.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT)
    parser.add_argument("--windows", type=int, default=quality.WINDOWS)
    arguments = parser.parse_args()
    if arguments.models:
        rows = [kl_row(each, arguments.text, arguments.windows) for each in arguments.models]
        print(report.table(["int4", "KL, int16 cache", "KL, int8 cache", "Added"], rows))
    else:
        print(f"{machine.conditions(usable_cores(), arguments.rounds)}\n")
        print(speed_table(arguments.tokens, arguments.rounds))


if __name__ == "__main__":
    main()
