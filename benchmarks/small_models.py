"""Our own 2 to 4 bits, in no more bytes than a peer's file: python -m benchmarks.small_models --fork BUILD [FORMAT ...]

The peer's file is made with an importance matrix. Ours is made twice: calibrated on the same text, and with no data.
"""

import argparse
import math
from pathlib import Path
from statistics import median

import stillshape
from benchmarks import machine, ours, quality, report, texts
from benchmarks.cache import CACHE, built
from benchmarks.contender import Contender, Worker
from benchmarks.gguf_files import WORKLOAD, add_peer_arguments, peers_on, speed_cell
from benchmarks.models import Checkpoint, checkpoint
from benchmarks.peer_quality import fork_kl
from benchmarks.peers import llama_cpp
from benchmarks.timing import fastest, race
from benchmarks.traffic import bytes_per_token
from stillshape.cache import CONVERTER_REVISION
from stillshape.graph_tools.checkpoint.reader import Checkpoint as Weights
from stillshape.resources import usable_cores


def own_model(source: Checkpoint, size: int, calibration: Path | None) -> Contender:
    weights = Weights(source.path)
    bits = math.floor(800 * size / sum(math.prod(weights.shape(name)) for name in weights.names)) / 100
    variant = f"{bits} bits, {'calibrated' if calibration else 'no data'}"

    def export(target: Path) -> None:
        stillshape.export(source.path, target, bits=bits, calibration=calibration, measure=False)

    name = f"{CONVERTER_REVISION}-{bits}-{calibration.stem if calibration else 'no-data'}"
    return ours.of_folder(built(CACHE / "small" / source.key / name, export), variant)


def own_kl(own: Contender, source: Checkpoint, text: Path, windows: int, threads: int) -> float:
    with Worker(own, threads, quality.WINDOW_TOKENS) as worker:
        return quality.measure(worker.logits, source, text, windows).kl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=["IQ4_KS", "IQ3_K", "Q2_K"])
    add_peer_arguments(parser)
    parser.add_argument("--windows", type=int, default=quality.WINDOWS, help="of Wikipedia. Code and chat get half")
    arguments = parser.parse_args()
    if not arguments.fork:
        parser.error("give a build of ik_llama.cpp with --fork")
    source, threads, fork = checkpoint(arguments.model), usable_cores(), arguments.fork[0]
    kinds = {
        kind: (texts.text_of(kind, arguments.text), math.ceil(usual * arguments.windows / quality.WINDOWS))
        for kind, usual in texts.WINDOWS.items()
        if not arguments.no_kl
    }
    header = ["", "MB a token", *(f"KL, {kind}" for kind in kinds), *(["Decode"] if arguments.rounds else [])]
    print(f"{arguments.model}. {machine.conditions(threads, arguments.rounds)}\n\n{report.table(header, [])}")
    for kind in arguments.formats:
        file = llama_cpp.fitted_gguf(source, kind, arguments.calibration, fork)
        models = [own_model(source, file.stat().st_size, text) for text in (arguments.calibration, None)]
        theirs = [fork_kl(fork, file, source, *text) for text in kinds.values()]
        table = [[kind, f"{bytes_per_token(file, file) / 1e6:.0f}", *(f"{kl:.4f}" for kl in theirs)]]
        for own in models:
            losses = (own_kl(own, source, *text, threads) for text in kinds.values())
            cells = (f"{kl:.4f} ({kl / peer:.2f} x)" for kl, peer in zip(losses, theirs, strict=True))
            table.append([f"**{own.variant}**", f"{bytes_per_token(own.model, own.weights) / 1e6:.0f}", *cells])
        if arguments.rounds:
            rows = race([*models, *peers_on(file, kind, arguments.fork)], WORKLOAD, threads, arguments.rounds)
            table[0].append(f"{median(fastest(rows[2:], 'decode')['decode']):.1f}")
            for line, row in zip(table[1:], rows, strict=False):
                line.append(speed_cell(row, rows[2:], "decode"))
        print("\n".join(f"| {' | '.join(line)} |" for line in table), flush=True)


if __name__ == "__main__":
    main()
