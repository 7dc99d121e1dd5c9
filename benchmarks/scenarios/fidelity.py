"""KL from the float32 model, for every contender of the `runtimes` step. Ours is scored afresh each time."""

from dataclasses import asdict

from benchmarks import quality
from benchmarks.contender import Contender, Worker
from benchmarks.models import SMALL_MODEL, checkpoint
from benchmarks.peer_quality import peer_quality
from benchmarks.scenarios.setting import Scenario, Setting, ours_and_best_peers
from benchmarks.timing import Result


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    source = checkpoint(SMALL_MODEL)
    # Settings that share a weights file are scored once, under the first of them.
    contenders = [
        next(one for one in contenders if one.weights == file) for file in dict.fromkeys(c.weights for c in contenders)
    ]
    with Worker(contenders[0], setting.threads, quality.WINDOW_TOKENS) as worker:
        scores = [asdict(quality.measure(worker.logits, source, setting.text))]
    scores += [peer_quality(peer, source, setting.text, setting.threads) for peer in contenders[1:]]
    rows = [
        {"label": contender.label, "bytes": contender.weights.stat().st_size, **score}
        for contender, score in zip(contenders, scores, strict=True)
    ]
    return {"text": setting.text.name, "rows": rows}


QUALITY = Scenario("KL of ours and of each peer (not timed)", 1, ours_and_best_peers, _measure)
