"""The server against the library and against llama-server: python -m benchmarks.serving"""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numpy as np

from benchmarks import machine, ours, report
from benchmarks.cache import BenchmarkError, say
from benchmarks.contender import Worker
from benchmarks.models import SMALL_MODEL, checkpoint
from benchmarks.peers import llama_cpp
from benchmarks.scenarios.races import STANDARD
from benchmarks.timing import Workload, ratio
from stillshape.resources import usable_cores

CLIENTS, REQUESTS_EACH, LENGTH = 8, 2, 1280
CROWD = Workload(prompt_tokens=128, new_tokens=64, requests=CLIENTS * REQUESTS_EACH)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), _DIRECT.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            else:
                raise BenchmarkError(f"`{' '.join(words)}` exited with status {process.returncode}")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def stream(url: str, route: str, new_tokens: int, **body: Any) -> tuple[float, float, str]:
    """Seconds until the first text and until the last chunk, and the text."""
    body |= {"max_tokens": new_tokens, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
    began = time.perf_counter()
    with _DIRECT.open(request) as response:
        events = [(time.perf_counter() - began, line[6:]) for line in response if line.startswith(b"data: {")]
    chunks = [json.loads(data) for _, data in events]
    if chunks[-1]["usage"]["completion_tokens"] != new_tokens:
        raise BenchmarkError(f"{url} wrote {chunks[-1]['usage']} where {new_tokens} tokens were asked for")
    deltas = [[choice.get("delta") or choice for choice in chunk["choices"]] for chunk in chunks]
    texts = ["".join(delta.get("content") or delta.get("text") or "" for delta in each) for each in deltas]
    first = next((seconds for (seconds, _), text in zip(events, texts, strict=True) if text), events[-1][0])
    return first, events[-1][0], "".join(texts)


def complete(url: str, prompt: list[int], new_tokens: int, seed: int) -> tuple[float, float, str]:
    """Sampled, because greedy text after random ids repeats itself, and our drafts would win the race."""
    return stream(
        url, "/v1/completions", new_tokens, prompt=prompt, temperature=1.5, top_k=40, top_p=1, min_p=0, seed=seed
    )


def crowd(url: str, seed: int) -> tuple[float, float]:
    """New tokens a second in total, and the 95th percentile of the time to a first token."""
    time.sleep(0.5)
    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        firsts = list(pool.map(lambda prompt: complete(url, prompt, CROWD.new_tokens, seed)[0], CROWD.prompts(seed)))
    return CROWD.requests * CROWD.new_tokens / (time.perf_counter() - began), float(np.percentile(firsts, 95))


def alone(url: str, library: Worker, seed: int) -> float:
    """One streaming client's decode speed over the library's."""
    (prompt,), count = STANDARD.prompts(seed), STANDARD.new_tokens
    first, last, _ = complete(url, prompt, count, seed)
    time.sleep(0.5)
    sampling = {"deterministic": False, "sampling_temperature": 1.5, "top_k": 40, "seed": seed}
    return library.generate([prompt], count, speculate=True, **sampling)["generation_seconds"] / (last - first)


def second_turn(url: str, seed: int) -> float:
    """How many times sooner the second turn of a conversation of about 1,000 tokens starts."""
    words = np.random.default_rng(seed).choice(["tide", "ferry", "clock", "bread", "north", "slow", "and", "the"], 950)
    messages = [{"role": "user", "content": " ".join(words)}]
    first, _, answer = stream(url, "/v1/chat/completions", 16, messages=messages, temperature=0)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Which word came first?"}]
    return first / stream(url, "/v1/chat/completions", 16, messages=messages, temperature=0)[0]


def measure(precision: str, threads: int, rounds: int) -> dict[str, str]:
    contender, (program, gguf) = (
        ours.contender(checkpoint(SMALL_MODEL), precision),
        llama_cpp.server_paths(precision),
    )
    our_flags = "--threads", threads, "--slots", CLIENTS, "--sequence-length", LENGTH
    their_flags = "--model", gguf, "--threads", threads, "--parallel", CLIENTS, "--ctx-size", CLIENTS * 256
    with (
        serving(sys.executable, "-m", "stillshape", "serve", contender.model, *our_flags) as url,
        serving(program, *their_flags, "--flash-attn", "on") as with_flash,
        serving(program, *their_flags, "--flash-attn", "off") as without_flash,
        Worker(contender, threads, LENGTH) as library,
    ):
        urls = url, with_flash, without_flash
        for each in urls:
            complete(each, [1000] * 8, 4, 0)
        results = np.array([[crowd(each, seed) for each in urls] for seed in range(rounds)])  # [round, server, figure]
        say(f"{precision}: tokens a second and 95th-percentile first token, ours first\n{np.median(results, axis=0)}")
        share = median(alone(url, library, seed) for seed in range(100, 100 + 3 * rounds))
        sooner = median(second_turn(url, seed) for seed in range(rounds))
    speeds, waits = results.transpose(2, 1, 0)  # [server, round]
    speed, wait = max(speeds[1:], key=median), min(waits[1:], key=median)
    total = f"total for eight clients, {median(speeds[0]):.0f} tokens/s against llama-server's {median(speed):.0f}"
    first = f"95th-percentile first token of those, {median(waits[0]):.1f} s against {median(wait):.1f} s"
    return {
        "decode of one streaming client, against the library": f"{share:.0%}",
        total: f"{ratio(speeds[0], speed):.2f} x",
        first: f"{ratio(waits[0], wait):.2f} x",
        "start of a first turn, over that of a second": f"{sooner:.0f} x",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, threads = parser.parse_args().rounds, usable_cores()
    rows = [
        [f"{precision} {what}", figure]
        for precision in ("int8", "int4")
        for what, figure in measure(precision, threads, rounds).items()
    ]
    print(f"{machine.conditions(threads, rounds)}\n\n{report.table(['Stillshape', 'Measured'], rows)}")


if __name__ == "__main__":
    main()
