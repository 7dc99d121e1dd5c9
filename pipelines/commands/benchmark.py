"""How fast a model runs on this machine, and how close that is to what its memory allows."""

import multiprocessing
import random
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import stillshape
from stillshape.errors import StillshapeError
from stillshape.folder import Manifest, ModelFolder
from stillshape.graph_tools.source import ModelPath
from stillshape.pipelines.engines import native
from stillshape.pipelines.opening.loading import check_requests, find_folder
from stillshape.pipelines.results import Timings
from stillshape.resources import usable_memory

_PROMPT_TOKENS = 256
_NEW_TOKENS = 64
_ROUNDS = 3
_PATIENCE_SECONDS = 30  # no round starts after this long


@dataclass(frozen=True)
class Speed:
    """Medians over the rounds, for one request at a time."""

    prompt_tokens: int
    new_tokens: int
    rounds: int
    first_token_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


@dataclass(frozen=True)
class _Run:
    threads: int
    load_seconds: float
    private_memory_bytes: int | None
    speed: Speed


def measure(model: ModelPath, engine_type: str, precision: str | None, threads: int | None) -> dict[str, object]:
    """A JSON-ready report. What cannot be known for this model or system is None."""
    check_requests(None, threads, None, None)
    folder = find_folder(model, engine_type, precision)
    # In a fresh process, so that load time includes imports, and memory holds nothing left by a conversion.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            run = pool.submit(_run, folder, engine_type, threads, time.time()).result()
        except BrokenProcessPool:
            raise StillshapeError("The process running the model was killed. It may have run out of memory.") from None
    facts = stillshape.inspect(folder.path, slots=1) if folder.manifest.form == "fused" else {}
    bandwidth = native.read_bandwidth(run.threads, min(1 << 30, usable_memory() // 4))
    bytes_per_token = facts.get("weights_bytes_per_token")
    return {
        "source": folder.manifest.source,
        "engine": engine_type,
        "precision": folder.manifest.precision,
        "kernel": facts.get("kernel"),
        "threads": run.threads,
        "load_seconds": run.load_seconds,
        **vars(run.speed),
        "private_memory_bytes": run.private_memory_bytes,
        "weights_bytes": facts.get("weights_bytes"),
        "weights_bytes_per_token": bytes_per_token,
        "bandwidth_bytes_per_second": bandwidth,
        "bandwidth_share": bytes_per_token and bytes_per_token * run.speed.decode_tokens_per_second / bandwidth,
    }


def plan_tokens(manifest: Manifest) -> tuple[int, int]:
    """Prompt and new tokens: the usual counts, or the same proportions in a model too short for them."""
    length = min(manifest.sequence_length or manifest.max_positions, _PROMPT_TOKENS + _NEW_TOKENS)
    new_tokens = max(2, length * _NEW_TOKENS // (_PROMPT_TOKENS + _NEW_TOKENS))
    if length <= new_tokens:
        raise StillshapeError(f"A sequence of {length} tokens is too short to time: it takes at least 3.")
    return length - new_tokens, new_tokens


def summarize(rounds: Sequence[Timings], new_tokens: int) -> Speed:
    prompt_tokens = rounds[0].prompt_tokens
    first_token_seconds = median(timings.prompt_seconds for timings in rounds)
    # The first new token comes out of the prompt's last step.
    decode = (new_tokens - 1) / median(timings.generation_seconds for timings in rounds)
    prefill = prompt_tokens / first_token_seconds
    return Speed(prompt_tokens, new_tokens, len(rounds), first_token_seconds, prefill, decode)


def _run(folder: ModelFolder, engine_type: str, threads: int | None, launched: float) -> _Run:
    prompt_tokens, new_tokens = plan_tokens(folder.manifest)
    prompt = random.Random(0).choices(range(folder.manifest.vocabulary), k=prompt_tokens)
    with stillshape.TextGenerationPipeline(
        folder.path, engine_type, num_threads=threads, slots=1, speculate=False, reuse_prefix=False
    ) as pipe:
        load_seconds = time.time() - launched
        pipe([prompt[:8]], num_tokens_to_generate=2)  # pages the weights in
        rounds: list[Timings] = []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(rounds) < _ROUNDS and time.monotonic() < deadline:
            rounds.append(pipe([prompt], num_tokens_to_generate=new_tokens).generations[0].timings)
        return _Run(pipe.num_threads, load_seconds, _private_memory(), summarize(rounds, new_tokens))


def _private_memory() -> int | None:
    """Resident memory that no file backs, so not the mapped weights. Only Linux tells."""
    try:
        status = Path("/proc/self/status").read_text(errors="replace")
    except OSError:
        return None
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+) kB", status, re.MULTILINE))) or None
