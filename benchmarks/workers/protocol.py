"""What every worker shares. A worker is a script that runs in its runtime's own environment.

Its one argument is JSON: `model`, `threads`, `sequence_length`, `slots` and the runtime's own settings. It loads the
model, prints a line of JSON, and then answers a line for each request on standard input.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np


class Runner(Protocol):
    version: str

    def generate(self, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
        """Greedy, from an empty cache, exactly `new_tokens` for each prompt. Returns `Clock.result`."""

    def logits(self, token_ids: list[int]) -> np.ndarray:
        """[tokens, vocabulary]"""


class Clock:
    """Prompt time runs until the first new token is chosen, and generation time covers the other n - 1."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.ticks: list[float] = []

    def tick(self) -> None:
        self.ticks.append(time.perf_counter())

    def result(self, token_ids: list[list[int]]) -> dict[str, Any]:
        if len(self.ticks) != len(token_ids[0]):
            raise RuntimeError(f"timed {len(self.ticks)} steps for {len(token_ids[0])} tokens")
        return {
            "prompt_seconds": self.ticks[0] - self.start,
            "generation_seconds": self.ticks[-1] - self.ticks[0],
            "token_ids": token_ids,
        }


def wait_until_idle() -> None:
    """Thread pools spin for a while after their last job, which would slow whichever worker runs next."""
    for _ in range(250):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
    raise RuntimeError("this runtime keeps a core busy while idle, so others cannot be timed beside it")


def serve(load: Callable[..., Runner]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a runtime prints goes to the log

    def reply(message: dict[str, Any]) -> None:
        wait_until_idle()
        print(json.dumps(message), file=replies, flush=True)

    runner = load(**json.loads(sys.argv[1]))
    reply({"version": runner.version})
    for line in sys.stdin:
        request = json.loads(line)
        if "logits_file" in request:
            np.save(request["logits_file"], runner.logits(request["token_ids"]))
            reply({})
        else:
            reply(runner.generate(**request))
