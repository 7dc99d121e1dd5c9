"""One GGUF file in Stillshape and in its peers: python -m benchmarks.gguf_files [FORMAT ...]

The table is of size, speed, KL from float32 and the first open.
Files are made with an importance matrix, unless KL is left out.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import stillshape
from benchmarks import machine, ours, quality, report
from benchmarks.cache import CACHE
from benchmarks.contender import Contender, Worker
from benchmarks.models import LARGE_MODEL, Checkpoint, checkpoint
from benchmarks.peer_quality import peer_quality
from benchmarks.peers import llama_cpp
from benchmarks.scenarios.footprint import in_fresh_process
from benchmarks.timing import Row, Workload, fastest, race, ratio
from benchmarks.traffic import bytes_per_token
from stillshape.folder import open_folder
from stillshape.resources import usable_cores

FORMATS = ["Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "MXFP4", "Q3_K_M", "Q2_K"]
WORKLOAD = Workload(prompt_tokens=256, new_tokens=16)
_TEXT_CHARACTERS = 200_000


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument(
        "--fork",
        action="append",
        default=[],
        type=llama_cpp.find_build,
        metavar="'BUILD [FLAG ...]'",
        help="a build of ik_llama.cpp, once for each choice of flags. It needs llama-batched-bench, llama-imatrix, "
        "llama-quantize and llama-perplexity",
    )
    parser.add_argument("--rounds", type=int, default=5, help="0 leaves speed out")
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT)
    parser.add_argument("--calibration", type=Path, default=quality.DEFAULT_CALIBRATION)
    parser.add_argument("--no-kl", action="store_true")


def peers_on(file: Path, kind: str, forks: list[llama_cpp.Build]) -> list[Contender]:
    mainline = [] if kind in llama_cpp.FORK_ONLY_FORMATS else llama_cpp.every_build_on_file(file)
    return [*mainline, *(llama_cpp.build_on_file(fork, file) for fork in forks)]


def speed_cell(own: Row, peers: list[Row], speed: str) -> str:
    """The median of each round's ratio, over the fastest peer and setting."""
    peer, digits = fastest(peers, speed), int(speed == "decode")
    speeds = (f"{median(row[speed]):.{digits}f}" for row in (own, peer))
    return f"{' / '.join(speeds)} = {ratio(own[speed], peer[speed]):.2f} x ({peer['runtime']})"


def same_ids(file: Path, source: Checkpoint, text: Path) -> bool:
    import transformers

    sample = text.read_text(encoding="utf-8")[:_TEXT_CHARACTERS] + Path(argparse.__file__).read_text(encoding="utf-8")
    with stillshape.TextGenerationPipeline(file, sequence_length=16) as pipe:
        return bool(
            pipe.tokenizer.encode(sample) == transformers.AutoTokenizer.from_pretrained(source.path).encode(sample)
        )


def kl_cell(own: Contender, peer: Contender, source: Checkpoint, text: Path, threads: int) -> str:
    with Worker(own, threads, quality.WINDOW_TOKENS) as worker:
        kl = quality.measure(worker.logits, source, text).kl
    return f"{kl:.4f} / {peer_quality(peer, source, text, threads)['kl']:.4f}"


def first_open_cells(file: Path) -> list[str]:
    with tempfile.TemporaryDirectory(dir=CACHE) as cache:
        opened = in_fresh_process("first_open", cache=Path(cache), model=str(file))
    return [f"{opened['seconds']:.0f} s", f"{opened['private_bytes'] / 1e6:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    add_peer_arguments(parser)
    arguments = parser.parse_args()
    source, threads, forks = checkpoint(arguments.model), usable_cores(), arguments.fork
    header = ["File", "MB", "MB a token", "Rounded again", *(["Prefill", "Decode"] if arguments.rounds else [])]
    header += [] if arguments.no_kl else ["KL", "Same ids"]
    header += ["First open", "Private memory"]
    print(f"{arguments.model}. {machine.conditions(threads, arguments.rounds)}\n")
    print(report.table(header, []))
    fork = forks[0] if forks else None
    for kind in arguments.formats:
        if arguments.no_kl:
            file = llama_cpp.gguf(source, kind, fork)
        else:
            file = llama_cpp.fitted_gguf(source, kind, arguments.calibration, fork)
        own, peers = ours.of_file(file, kind), peers_on(file, kind, forks)
        sizes = [each.weights.stat().st_size / 1e6 for each in (own, peers[0])]
        cells = [kind, f"{sizes[0]:.0f} / {sizes[1]:.0f} = {sizes[0] / sizes[1]:.3f}"]
        cells.append(" / ".join(f"{bytes_per_token(each.model, each.weights) / 1e6:.0f}" for each in (own, peers[0])))
        cells.append(
            "nothing" if all(each["kept"] for each in open_folder(own.model).manifest.details["codes"]) else "some"
        )
        if arguments.rounds:
            first, *others = race([own, *peers], WORKLOAD, threads, arguments.rounds)
            cells += [speed_cell(first, others, speed) for speed in ("prefill", "decode")]
        if not arguments.no_kl:
            cells.append(kl_cell(own, peers[0], source, arguments.text, threads))
            cells.append("yes" if same_ids(file, source, arguments.text) else "NO")
        cells += first_open_cells(file)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
