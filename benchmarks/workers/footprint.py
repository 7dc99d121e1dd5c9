"""Load or export a model in a fresh process, and print what that cost as JSON. Linux only."""

import json
import re
import sys
import threading
import time
from pathlib import Path


def status_bytes(*fields: str) -> int:
    status = Path("/proc/self/status").read_text()
    return sum(int(re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[1]) * 1024 for field in fields)


def load(model: str, threads: int, prompt: list[int], new_tokens: int, started: float) -> dict[str, float]:
    from stillshape import TextGenerationPipeline

    pipe = TextGenerationPipeline(model_path=model, num_threads=threads)
    load_seconds = time.time() - started  # `started` is from before this interpreter was launched
    (generation,) = pipe(sequences=[prompt], num_tokens_to_generate=new_tokens, speculate=False).generations
    return {
        "load_seconds": load_seconds,
        "decode": (new_tokens - 1) / generation.timings.generation_seconds,
        "private_bytes": status_bytes("RssAnon", "RssShmem"),
    }


def export(model: str, out: str, precision: str, started: float) -> dict[str, float]:
    import stillshape

    stillshape.export(model, out, precision=precision)
    return {"export_seconds": time.time() - started, "export_peak_bytes": status_bytes("VmHWM")}


def first_open(model: str, started: float) -> dict[str, float]:
    """Until the first token, with an empty cache. Linux keeps no peak of private memory, so a thread watches it."""
    peak, done = 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.02):
            peak = max(peak, status_bytes("RssAnon", "RssShmem"))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    from stillshape import TextGenerationPipeline

    TextGenerationPipeline(model_path=model, sequence_length=512)(sequences=[[1]], num_tokens_to_generate=1)
    seconds = time.time() - started
    done.set()
    watcher.join()
    return {"seconds": seconds, "private_bytes": peak}


def decode_from_memory(model: str, new_tokens: int, started: float) -> dict[str, float]:
    """The first open, and then three answers, with what each reads from the disk. The last needs no new expert."""

    def bytes_read() -> int:
        return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])

    result = first_open(model, started)
    from stillshape import TextGenerationPipeline

    pipe = TextGenerationPipeline(model_path=model, sequence_length=512, reuse_prefix=False)
    for name, first_id in ("first", 1000), ("second", 2000), ("repeated", 2000):
        before, prompt = bytes_read(), list(range(first_id, first_id + 256))
        timings = pipe(sequences=[prompt], num_tokens_to_generate=new_tokens, speculate=False).generations[0].timings
        result |= {f"{name}_disk_bytes": bytes_read() - before, f"{name}_prefill": 256 / timings.prompt_seconds}
        result[f"{name}_decode"] = (new_tokens - 1) / timings.generation_seconds
    return result


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (load, export, first_open, decode_from_memory)}
    print(json.dumps(jobs[sys.argv[1]](**json.loads(sys.argv[2]))))
