"""The process that holds DeepSparse. It runs under that environment's Python (3.8 to 3.11), without Stillshape.

Requests and replies are lines of JSON on two pipes, and tensors lie in shared memory. It ends when its requests do.
"""

from __future__ import annotations

import importlib
import json
import mmap
import os
import queue
import sys
import threading
from typing import Any

import numpy as np


class Worker:
    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._engines: dict[str, Any] = {}
        self._bindings: list[tuple[Any, dict[str, Any]]] = []

    def compile(self, path: str, threads: int) -> float:
        # With no batch size, DeepSparse takes every dimension from the graph.
        engine = importlib.import_module("deepsparse").Engine(path, batch_size=None, num_cores=threads)
        self._engines[path] = engine
        return float(engine.fraction_of_supported_ops)

    def bind(self, path: str, start: int, size: int, places: dict[str, Any]) -> int:
        mapped = mmap.mmap(self._memory, size, offset=start)
        buffers = {name: np.ndarray(shape, dtype, mapped, offset) for name, (dtype, shape, offset) in places.items()}
        self._bindings.append((self._engines[path], buffers))
        return len(self._bindings) - 1

    def run(self, binding: int) -> None:
        engine, buffers = self._bindings[binding]
        results = engine.run([buffers[name] for name in engine.input_names], val_inp=False)
        for index, name in enumerate(engine.output_names):
            np.copyto(buffers[name], results[index])


def _listen(requests: queue.SimpleQueue[bytes]) -> None:
    """On a thread of its own, so that the parent's death is noticed in the middle of a request."""
    for line in sys.stdin.buffer:
        requests.put(line)
    os._exit(0)


def main() -> None:
    replies, memory = map(int, sys.argv[1:])
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    worker = Worker(memory)
    while True:
        number, method, arguments = json.loads(requests.get())
        try:
            reply = [number, None, getattr(worker, method)(*arguments)]
        except Exception as error:
            reply = [number, f"{type(error).__name__}: {error}"[:600], None]
        os.write(replies, json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
