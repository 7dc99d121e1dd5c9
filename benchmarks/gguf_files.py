"""One GGUF file in Stillshape and in llama.cpp: token ids, KL from float32, speed and size.

python -m benchmarks.gguf_files [FORMAT ...]
"""

import argparse
from pathlib import Path
from statistics import median

import transformers

import stillshape
from benchmarks import ours, quality
from benchmarks.contender import Contender, Worker
from benchmarks.models import HEADLINE_MODEL, Checkpoint, checkpoint
from benchmarks.peer_quality import peer_quality
from benchmarks.peers import llama_cpp
from benchmarks.scenarios.races import STANDARD
from benchmarks.timing import Row, fastest, race
from stillshape.resources import usable_cores

_TEXT_CHARACTERS = 200_000


def same_ids(file: Path, source: Checkpoint, text: Path) -> bool:
    sample = text.read_text(encoding="utf-8")[:_TEXT_CHARACTERS] + Path(argparse.__file__).read_text(encoding="utf-8")
    with stillshape.TextGenerationPipeline(file, sequence_length=16) as pipe:
        return bool(
            pipe.tokenizer.encode(sample) == transformers.AutoTokenizer.from_pretrained(source.path).encode(sample)
        )


def kl_cell(own: Contender, peer: Contender, source: Checkpoint, text: Path, threads: int) -> str:
    with Worker(own, threads, quality.WINDOW_TOKENS) as worker:
        kl = quality.measure(worker.logits, source, text).kl
    theirs = peer_quality(peer, source, text, threads)["kl"]
    return f"{kl:.4f} / {theirs:.4f} = {kl / theirs:.2f}"


def speed_cell(rows: list[Row], speed: str) -> str:
    """The median of each round's ratio, over llama.cpp's faster setting."""
    own, peer = rows[0][speed], fastest(rows[1:], speed)[speed]
    ratio = median(a / b for a, b in zip(own, peer, strict=True))
    return f"{median(own):.0f} / {median(peer):.0f} = {ratio:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["Q8_0", "Q4_0", "Q4_K_M"])
    parser.add_argument("--model", default=HEADLINE_MODEL)
    parser.add_argument("--rounds", type=int, default=7, help="0 leaves speed out")
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT)
    parser.add_argument("--no-kl", action="store_true")
    arguments = parser.parse_args()
    source, threads = checkpoint(arguments.model), usable_cores()
    print("| File | Same ids | MB | KL | Prefill | Decode |\n| --- | --- | --: | --: | --: | --: |")
    for name in arguments.formats:
        peers = llama_cpp.candidates(source, name)
        file = peers[0].model
        own = ours.of_folder(Path(stillshape.inspect(file, slots=1)["path"]), name)
        cells = [name, "yes" if same_ids(file, source, arguments.text) else "NO"]
        cells.append(f"{own.weights.stat().st_size / 1e6:.0f} / {file.stat().st_size / 1e6:.0f}")
        cells.append("" if arguments.no_kl else kl_cell(own, peers[0], source, arguments.text, threads))
        rows = race([own, *peers], STANDARD, threads, arguments.rounds) if arguments.rounds else None
        cells += [speed_cell(rows, speed) if rows else "" for speed in ("prefill", "decode")]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
