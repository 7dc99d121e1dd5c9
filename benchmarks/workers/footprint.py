"""Load or export a model in a fresh process, and print what that cost as JSON. Linux only."""

import json
import re
import sys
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


if __name__ == "__main__":
    print(json.dumps({"load": load, "export": export}[sys.argv[1]](**json.loads(sys.argv[2]))))
