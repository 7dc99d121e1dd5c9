"""Any build of llama.cpp or of a fork, through its `llama-batched-bench`: forks share that, but not the C API.

The program loads the model anew for each turn, outside its timings. It makes up its own tokens, and chooses none.
"""

import re
import subprocess
import tempfile
from typing import Any

import numpy as np
from protocol import serve

# prompt tokens, new tokens, requests, cache size, prompt seconds, prompt speed, generation seconds
RESULT = re.compile(r"^\|(?: *\d+ \|){4} *([\d.]+) \| *[\w.]+ \| *([\d.]+) \|", re.MULTILINE)


class BatchedBench:
    version = ""  # not known

    def __init__(self, model: str, threads: int, sequence_length: int, slots: int, command: list[str]) -> None:
        self.command = [
            *command,
            "-m",
            model,
            "-t",
            str(threads),
            "-tb",
            str(threads),
            "-c",
            str(sequence_length * slots),
        ]

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        # A short prompt goes first, since the first run also maps the weights.
        sizes = ["-npp", f"8,{len(prompts[0])}", "-ntg", str(new_tokens - 1), "-npl", str(len(prompts))]
        with tempfile.TemporaryDirectory() as folder:  # some forks leave a log where they run
            done = subprocess.run(
                [*self.command, *sizes], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
            )
        if done.returncode or not (results := RESULT.findall(done.stdout)):
            raise RuntimeError(f"{self.command[0]} gave no timings:\n{done.stdout[-2000:]}")
        prompt_seconds, generation_seconds = map(float, results[-1])
        token_ids = [[0] * new_tokens for _ in prompts]
        return {"prompt_seconds": prompt_seconds, "generation_seconds": generation_seconds, "token_ids": token_ids}

    def logits(self, token_ids: list[int]) -> np.ndarray:
        raise RuntimeError("llama-batched-bench gives no logits")


if __name__ == "__main__":
    serve(BatchedBench)
