"""A runtime with one model format and one choice of settings, and the process that keeps it loaded."""

import contextlib
import json
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.cache import CACHE, BenchmarkError, child_environment

WORKERS = Path(__file__).resolve().parent / "workers"


@dataclass(frozen=True)
class Contender:
    runtime: str
    variant: str  # the format and any setting that is not the default, as the tables show them
    python: Path
    worker: str  # a script in workers/
    model: Path
    weights: Path  # the file whose size is reported
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.runtime} {self.variant}"


class Worker:
    """A loaded contender. It uses no CPU between requests, so several can take turns."""

    def __init__(self, contender: Contender, threads: int, sequence_length: int, slots: int = 1) -> None:
        self.contender = contender
        arguments = {"model": str(contender.model), "threads": threads, "sequence_length": sequence_length}
        arguments |= {"slots": slots, **contender.settings}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            [contender.python, WORKERS / contender.worker, json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=child_environment(contender.environment),
        )
        try:
            self.version: str = self._reply()["version"]
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> dict[str, Any]:
        reply = self.ask({"prompts": prompts, "new_tokens": new_tokens, **options})
        counts = [len(token_ids) for token_ids in reply["token_ids"]]
        if len(counts) != len(prompts) or (options.get("exact", True) and set(counts) != {new_tokens}):
            raise BenchmarkError(f"{self.contender.label} wrote {counts} tokens where {new_tokens} each were asked for")
        return reply

    def logits(self, token_ids: list[int]) -> np.ndarray:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            self.ask({"token_ids": token_ids, "logits_file": f"{folder}/logits.npy"})
            return np.load(f"{folder}/logits.npy")

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):  # `_reply` says why it died
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> dict[str, Any]:
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        raise BenchmarkError(f"{self.contender.label} exited with status {status}:\n{log}")

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
