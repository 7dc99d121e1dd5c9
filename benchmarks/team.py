"""What sharing a server costs, and what its cache on disk saves: python -m benchmarks.team"""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from statistics import median

import numpy as np

from benchmarks import machine, report
from benchmarks.agents import MODEL, summary
from benchmarks.cache import BenchmarkError
from benchmarks.serving import serving, stream
from stillshape.resources import usable_cores

OTHERS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
NEW_TOKENS, LONG_PROMPT = 96, 6000


@contextlib.contextmanager
def server(*arguments: str) -> Iterator[str]:
    with serving(sys.executable, "-m", "stillshape", "serve", *arguments) as url:
        yield url


def complete(url: str, model: str, prompt_tokens: int, new_tokens: int, seed: int) -> tuple[float, float, str]:
    """Sampled, so that drafts play no part."""
    prompt = np.random.default_rng(seed).integers(1000, 30000, prompt_tokens).tolist()
    return stream(url, "/v1/completions", new_tokens, model=model, prompt=prompt, temperature=1.5, top_k=40, seed=seed)


def share_of_speed(rounds: int) -> list[str]:
    with server(MODEL) as alone, server(MODEL, *OTHERS) as shared:
        for model in MODEL, *OTHERS:
            complete(shared, model, 8, 4, 0)
        ratios = []
        for seed in range(rounds):
            seconds, texts = {}, set()
            for url in (alone, shared) if seed % 2 else (shared, alone):
                time.sleep(0.3)  # until the other server's threads have stopped spinning
                first, last, text = complete(url, MODEL, 8, NEW_TOKENS, seed)
                seconds[url], texts = last - first, texts | {text}
            if len(texts) > 1:
                raise BenchmarkError("the two servers wrote different texts")
            ratios.append(seconds[alone] / seconds[shared])
    return ["Decode speed beside two idle models, over that alone", summary(ratios)]


def start_after_restart(rounds: int) -> list[str]:
    """The files are probably still in the system's own cache, as after any restart of the server alone."""
    colds, warms = [], []
    for _ in range(rounds):
        seed, answers = time.time_ns(), []
        for _ in range(2):
            with server(MODEL, "--cache-disk", "1GB") as url:
                answers.append(complete(url, MODEL, LONG_PROMPT, 16, seed))
        (cold, _, text), (warm, _, again) = answers
        if text != again:
            raise BenchmarkError("the text changed with the restart")
        colds.append(cold)
        warms.append(warm)
    what = f"First token of a {LONG_PROMPT:,}-token prompt: cold, then after a restart with `--cache-disk`"
    return [what, f"{median(colds):.1f} s, then {median(warms):.2f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--restarts", type=int, default=3)
    given = parser.parse_args()
    counts = {share_of_speed: given.rounds, start_after_restart: given.restarts}
    rows = [measure(count) for measure, count in counts.items() if count]
    print(f"{MODEL}. {machine.conditions(usable_cores())}\n\n{report.table(['', 'Measured'], rows)}")


if __name__ == "__main__":
    main()
