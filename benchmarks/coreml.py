"""Core ML packages' sizes and replayed accuracy: python -m benchmarks.coreml"""

import argparse
import tempfile
from pathlib import Path

import stillshape
from benchmarks import quality, report
from stillshape.folder import folder_bytes

PRECISIONS = {
    "distilbert/distilgpt2": ("float32", "float16", "int8", "int4"),
    "EleutherAI/pythia-70m": ("float16",),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("float16",),
}
LENGTH, CHARACTERS = 128, 2400  # about four windows: each scored token is a step of the replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=quality.DEFAULT_TEXT, help="WikiText-2's test set")
    opening, cells = parser.parse_args().text.read_text(encoding="utf-8")[:CHARACTERS], []
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(opening, encoding="utf-8")
        for model, precisions in PRECISIONS.items():
            for precision in precisions:
                out = stillshape.export(
                    model, Path(scratch, "out"), form="coreml", precision=precision, sequence_length=LENGTH
                )
                score, size = stillshape.verify(out, model, text=text), folder_bytes(out / "model.mlpackage")
                figures = (
                    f"{size / 1e6:.0f} MB",
                    f"{max(score['kl'], 0):.4f}",
                    f"{score['same_top_token']:.1%} of {score['tokens']}",
                )
                cells.append([model.split("/")[-1], precision, *figures])
    print(report.table(["", "Precision", "Package", "KL", "Same top token"], cells, text_columns=2))


if __name__ == "__main__":
    main()
