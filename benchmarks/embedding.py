"""Embedders against the peers, from text to vector, and the `embed` command's growth: python -m benchmarks.embedding"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import machine, report
from benchmarks.cache import CACHE, BenchmarkError, built, say
from benchmarks.contender import Worker
from benchmarks.models import Checkpoint, download
from benchmarks.peers import embedders
from benchmarks.texts import WIKIPEDIA
from benchmarks.timing import ratio
from stillshape import EmbeddingPipeline

MODELS = {"MiniLM": "sentence-transformers/all-MiniLM-L6-v2", "mpnet": "sentence-transformers/all-mpnet-base-v2"}
TEXTS = {"MiniLM": 128, "mpnet": 48}
BATCHES = 4, 8, 32  # of which each peer gets its best
QUERY, QUERIES = "How do I care for a tomato plant?", 40


def mixed_texts(count: int, seed: int) -> list[str]:
    """Openings of Wikipedia's paragraphs, of 5 to 160 words."""
    lines = WIKIPEDIA.read_text(encoding="utf-8").splitlines()
    paragraphs, random = [words for line in lines if len(words := line.split()) > 160], np.random.default_rng(seed)
    return [" ".join(paragraphs[index][: random.integers(5, 160)]) for index in random.choice(len(paragraphs), count)]


def race(name: str, threads: int, rounds: int) -> str:
    path = download(MODELS[name], ["*.json", "*.txt", "model.safetensors"])
    source, texts = Checkpoint(MODELS[name], path), mixed_texts(TEXTS[name], 0)
    contenders = [embedders.ours(source), *embedders.candidates(source, mixed_texts(32, 1))]
    with EmbeddingPipeline(path) as pipe:
        longest = pipe.sequence_length
        tokens = sum(min(len(pipe.tokenizer.encode(text)), longest) for text in texts)
    home = CACHE / "embedders" / "models" / source.key
    expected_file = built(home / "expected.npy", lambda target: _write_expected(path, texts, target))
    if not rounds:
        return f"{name} is prepared"
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(each, threads, longest)) for each in contenders]
        batches = {worker: _best_batch(worker, texts) for worker in workers}
        bulk, single, cosines = {worker: [] for worker in workers}, {worker: [] for worker in workers}, {}
        for number in range(rounds):
            for worker in reversed(workers) if number % 2 else workers:
                single[worker].append(median(worker.ask({"calls": [[QUERY]] * QUERIES, "batch": 1})["seconds"]))
                reply = worker.ask({"calls": [texts], "batch": batches[worker]})
                bulk[worker] += reply["seconds"]
                cosines[worker] = (np.load(expected_file) * reply["vectors"]).sum(1).min()
    rows = []
    for worker in workers:
        lead, query_lead = (ratio(times[worker], times[workers[0]]) for times in (bulk, single))
        batch = f", batches of {batches[worker]}" if "checkpoint" in worker.contender.settings else ""
        speed, milliseconds = tokens / median(bulk[worker]), 1000 * median(single[worker])
        cells = f"{speed:,.0f}", f"{lead:.2f} x", f"{milliseconds:.1f} ms", f"{query_lead:.2f} x"
        rows.append([worker.contender.label + batch, *cells, f"{cosines[worker]:.4f}"])
    header = [MODELS[name].partition("/")[2], "Tokens a second", "Lead", "One short query", "Lead", "Cosine"]
    return f"{len(texts)} texts of {tokens:,} tokens in all, rounds: {rounds}.\n\n{report.table(header, rows)}"


def _write_expected(model: Path, texts: list[str], target: Path) -> None:
    from sentence_transformers import SentenceTransformer

    np.save(target, SentenceTransformer(str(model)).encode(texts, batch_size=4))


def _best_batch(worker: Worker, texts: list[str]) -> int:
    worker.ask({"calls": [texts[:8]], "batch": 8})
    if "checkpoint" not in worker.contender.settings:  # it makes its own batches
        return 0
    seconds = {batch: worker.ask({"calls": [texts], "batch": batch})["seconds"][0] for batch in BATCHES}
    say(f"{worker.contender.label}, seconds by batch: {seconds}")
    return min(seconds, key=seconds.__getitem__)


def growth(counts: list[int]) -> str:
    """Short rows, so that what the table itself costs is not hidden behind the model."""
    words, cells = WIKIPEDIA.read_text(encoding="utf-8").split(), []
    for count in counts:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            with Path(folder, "rows.csv").open("w", encoding="utf-8", newline="") as file:
                rows = (
                    (index, " ".join(words[index * 19 % 200_000 : index * 19 % 200_000 + 8])) for index in range(count)
                )
                csv.writer(file).writerows([("id", "text"), *rows])
            files = "--input", "rows.csv", "--column", "text", "--output", "out.parquet"
            command = sys.executable, "-m", "stillshape", "embed", MODELS["MiniLM"], *files
            began, process = time.perf_counter(), subprocess.Popen(command, cwd=folder)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise BenchmarkError("stillshape embed failed")
        cells.append([f"{count:,}", f"{time.perf_counter() - began:.0f} s", f"{usage.ru_maxrss // 1024} MB"])
    return report.table(["Rows of eight words, through `stillshape embed` with MiniLM", "Time", "Peak memory"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*MODELS, "growth"], help=f"{', '.join(MODELS)} or growth")
    parser.add_argument("--rounds", type=int, default=7, help="0 only prepares the peers")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    print(machine.conditions(given.threads))
    for part in given.parts:
        result = growth([10_000, 100_000]) if part == "growth" else race(part, given.threads, given.rounds)
        print(f"\n{result}", flush=True)


if __name__ == "__main__":
    main()
