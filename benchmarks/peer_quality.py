"""A peer's KL by the same method as ours. It is remembered, since neither the peer nor its model changes."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks import quality
from benchmarks.cache import CACHE, built
from benchmarks.contender import Contender, Worker
from benchmarks.models import Checkpoint
from benchmarks.peers import onnxruntime_genai


def peer_quality(contender: Contender, source: Checkpoint, text: Path, threads: int) -> dict[str, Any]:
    def measure(target: Path) -> None:
        scored = contender
        if contender.runtime == onnxruntime_genai.RUNTIME:
            scored = onnxruntime_genai.with_all_logits(contender, source)
        with Worker(scored, threads, 2 * quality.WINDOW_TOKENS) as worker:
            target.write_text(json.dumps(asdict(quality.measure(worker.logits, source, text))))

    key = repr((contender, quality.token_windows(source, text, quality.WINDOWS)))
    return json.loads(
        built(CACHE / "quality" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json", measure).read_text()
    )
