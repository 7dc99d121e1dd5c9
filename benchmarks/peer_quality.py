"""A peer's KL by the same method as ours. It is remembered, since neither the peer nor its model changes."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import quality
from benchmarks.cache import CACHE, BenchmarkError, built, run
from benchmarks.contender import Contender, Worker
from benchmarks.models import Checkpoint
from benchmarks.peers import onnxruntime_genai
from benchmarks.peers.llama_cpp import Build

_REFERENCE_RANGE = 24  # nats below the likeliest token


def peer_quality(contender: Contender, source: Checkpoint, text: Path, threads: int) -> dict[str, Any]:
    def measure(target: Path) -> None:
        scored = contender
        if contender.runtime == onnxruntime_genai.RUNTIME:
            scored = onnxruntime_genai.with_all_logits(contender, source)
        with Worker(scored, threads, 2 * quality.WINDOW_TOKENS) as worker:
            target.write_text(json.dumps(asdict(quality.measure(worker.logits, source, text))))

    return _remembered((contender, quality.token_windows(source, text, quality.WINDOWS)), measure)


def fork_kl(fork: Build, file: Path, source: Checkpoint, text: Path, count: int) -> float:
    """By a build's own llama-perplexity, since forks differ in their C API. It gets our windows and reference."""
    windows = quality.token_windows(source, text, count)

    def measure(target: Path) -> None:
        _write_reference(reference := target.with_name("reference"), source, windows)
        flags = ["-c", str(quality.WINDOW_TOKENS), "--kl-divergence", "--kl-divergence-base", reference]
        printed = run(fork.program.with_name("llama-perplexity"), "-m", file, *flags)
        if not (found := re.search(r"^Mean +KLD: +([\d.]+)", printed, re.MULTILINE)):
            raise BenchmarkError(f"llama-perplexity gave no KL:\n{printed[-2000:]}")
        target.write_text(json.dumps({"kl": float(found[1])}))

    return _remembered((file, windows), measure)["kl"]


def _write_reference(target: Path, source: Checkpoint, windows: list[list[int]]) -> None:
    """As llama-perplexity saves one. A row is a step and a least log-probability, and then 16 bits for each token."""
    with target.open("wb") as file:
        for index, window in enumerate(windows):
            rows = quality.reference_logprobs(source, window)
            if not index:
                file.write(b"_logits_" + np.array([len(window), rows.shape[1], len(windows)], "<i4").tobytes())
                file.write(np.array(windows, "<i4").tobytes())
            least = rows.max(1, keepdims=True) - np.float32(_REFERENCE_RANGE)
            step = np.full_like(least, _REFERENCE_RANGE / 65535)
            codes = np.pad(np.rint(np.maximum(rows - least, 0) / step).astype("<u2"), ((0, 0), (0, rows.shape[1] % 2)))
            file.write(np.hstack([step.view("<u2"), least.view("<u2"), codes]).tobytes())


def _remembered(key: object, measure: Callable[[Path], None]) -> dict[str, Any]:
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return json.loads(built(CACHE / "quality" / f"{name}.json", measure).read_text())
