"""How far quantized models are from the float32 ones: python -m benchmarks.quality MODEL ... --precision int8

The text's first 16 windows of 512 tokens are each run from an empty cache, and the second half of each is scored, as
llama.cpp's perplexity tool does. The reference is transformers in float32; its log-probabilities are cached.
"""

import argparse
import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report, texts
from benchmarks.cache import CACHE, BenchmarkError, built
from benchmarks.models import Checkpoint, checkpoint
from stillshape import StillshapeError, TextGenerationPipeline

DEFAULT_TEXT = texts.WIKIPEDIA
DEFAULT_CALIBRATION = DEFAULT_TEXT.with_name("wikitext2-valid.txt")
WINDOWS = texts.WINDOWS["Wikipedia"]
WINDOW_TOKENS = 512
SCORED_ROWS = slice(WINDOW_TOKENS // 2, WINDOW_TOKENS - 1)  # the last row predicts a token outside the window

Logits = Callable[[list[int]], np.ndarray]


@dataclass(frozen=True)
class Quality:
    kl: float  # mean KL(reference || model), in nats
    same_top_token: float
    perplexity: float
    reference_perplexity: float
    tokens: int


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def score(windows: Iterable[tuple[np.ndarray, np.ndarray, list[int]]]) -> Quality:
    """Each item is the reference's log-probabilities, the model's logits (both [rows, vocabulary]) and the targets."""
    columns = []
    for reference, logits, targets in windows:
        model, rows = log_softmax(logits), np.arange(len(targets))
        kl = (np.exp(reference) * (reference - model)).sum(-1, dtype=np.float64)
        same = reference.argmax(-1) == model.argmax(-1)
        columns.append(np.stack([kl, same, -model[rows, targets], -reference[rows, targets]]))
    table = np.concatenate(columns, axis=1)  # [4, tokens]
    kl, same, loss, reference_loss = table.mean(1).tolist()
    return Quality(kl, same, float(np.exp(loss)), float(np.exp(reference_loss)), table.shape[1])


def measure(logits: Logits, source: Checkpoint, text: Path, windows: int = WINDOWS) -> Quality:
    return score(
        (reference_logprobs(source, window), logits(window)[SCORED_ROWS], window[SCORED_ROWS.start + 1 :])
        for window in token_windows(source, text, windows)
    )


def token_windows(source: Checkpoint, text: Path, count: int) -> list[list[int]]:
    from tokenizers import Tokenizer

    if not text.is_file():
        raise BenchmarkError(f"{text} is not a file: give WikiText-2's test set, or any long text, with --text")
    needed = count * WINDOW_TOKENS
    tokenizer = Tokenizer.from_file(str(source.path / "tokenizer.json"))
    ids = tokenizer.encode(text.read_text(encoding="utf-8")[: needed * 16], add_special_tokens=False).ids
    if len(ids) < needed:
        raise BenchmarkError(f"{text} has {len(ids)} tokens, and {count} windows need {needed}")
    return [ids[start : start + WINDOW_TOKENS] for start in range(0, needed, WINDOW_TOKENS)]


def reference_logprobs(source: Checkpoint, window: list[int]) -> np.ndarray:
    def compute(target: Path) -> None:
        import torch

        with torch.inference_mode():
            logits = _reference_model(source)(torch.tensor([window])).logits[0, SCORED_ROWS]
        np.save(target, log_softmax(logits.numpy()))

    stamps = [(file.name, file.stat().st_mtime_ns) for file in sorted(source.path.glob("*.safetensors"))]
    digest = hashlib.sha256(json.dumps([stamps, window]).encode()).hexdigest()[:16]
    return np.load(built(CACHE / "reference" / source.key / f"{digest}.npy", compute))


@lru_cache(maxsize=1)
def _reference_model(source: Checkpoint) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source.path, dtype=torch.float32).eval()


def _row(model: str, arguments: argparse.Namespace) -> list[str]:
    source, text = checkpoint(arguments.reference or model), texts.text_of(arguments.kind, arguments.text)
    with TextGenerationPipeline(
        model, precision=arguments.precision, sequence_length=WINDOW_TOKENS, slots=1, num_threads=arguments.threads
    ) as pipe:
        scored = measure(pipe.logits, source, text, arguments.windows or texts.WINDOWS[arguments.kind])
        figures = f"{scored.kl:.4f}", f"{scored.same_top_token:.1%} of {scored.tokens:,}"
        return [model, pipe.precision, *figures, f"{scored.perplexity:.2f} / {scored.reference_perplexity:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="hub ids, checkpoints, or converted folders with --reference")
    parser.add_argument("--precision", help="default: the pipeline's")
    parser.add_argument("--reference", help="the checkpoint to compare with (default: each model's own)")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT)
    parser.add_argument("--kind", choices=texts.WINDOWS, default="Wikipedia", help="code and chat take no --text")
    parser.add_argument("--windows", type=int, choices=range(1, 257), metavar="N", help="default: 16, or 8 of a kind")
    parser.add_argument("--threads", type=int, help="default: the pipeline's")
    arguments = parser.parse_args()
    try:
        rows = [_row(model, arguments) for model in arguments.models]
    except (BenchmarkError, StillshapeError) as error:
        sys.exit(f"error: {error}")
    print(report.table(["Model", "Precision", "KL", "Same top token", "Perplexity / float32's"], rows, text_columns=2))


if __name__ == "__main__":
    main()
