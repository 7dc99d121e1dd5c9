"""What zeros buy in speed, into docs/compression.md: python -m benchmarks.sparsity

Two comparisons on random weights: a Llama against our own dense formats, and a stack of matrices against DeepSparse.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

import stillshape
from benchmarks import machine, ours, report, sparse_stack
from benchmarks.cache import CACHE, built
from benchmarks.compression import PAGE
from benchmarks.targets import ratio
from benchmarks.timing import Workload, race
from stillshape.pipelines.engines.native import kernel_name
from stillshape.resources import usable_cores

LAYERS, HIDDEN, INNER, KV_WIDTH, VOCABULARY = 16, 2048, 5632, 256, 49152
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
MATRICES = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (HIDDEN, HIDDEN)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KV_WIDTH, HIDDEN)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (INNER, HIDDEN)),
    "mlp.down_proj": (HIDDEN, INNER),
}
# (precision, share of zeros) -> the least decode speed that we aim for, times dense
TARGETS = {("int8", 0): None, ("int8", 0.5): 1.28, ("int8", 0.7): 1.65, ("int4", 0): None, ("int4", 0.7): 1.25}


def write_llama(folder: Path, zeros: float) -> None:
    """Speed does not depend on the values, so the layers are all alike. The head is dense."""
    random = np.random.default_rng(0)

    def noise(shape: tuple[int, int], share: float) -> np.ndarray:
        values = random.standard_normal(shape, np.float32) * 0.02
        return (values * (random.random(shape, np.float32) >= share)).astype(np.float16)

    ones = np.ones(HIDDEN, np.float16)
    layer = {name: noise(shape, zeros) for name, shape in MATRICES.items()}
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    tensors = {
        f"model.layers.{index}.{name}.weight": values for index in range(LAYERS) for name, values in layer.items()
    }
    tensors |= {"model.embed_tokens.weight": noise((VOCABULARY, HIDDEN), 0), "model.norm.weight": ones}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


def llama(precision: str, zeros: float) -> Path:
    def export(target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=CACHE) as source:
            write_llama(Path(source), zeros)
            stillshape.export(source, target, precision=precision)

    return built(CACHE / "sparsity" / f"llama-{precision}-{zeros}", export)


def llama_table(threads: int, rounds: int) -> str:
    entrants = [
        ours.of_folder(llama(precision, zeros), f"{precision}, {zeros:.0%} zeros") for precision, zeros in TARGETS
    ]
    rows = dict(zip(TARGETS, race(entrants, Workload(128, 32), threads, rounds), strict=True))
    cells = []
    for (precision, zeros), row in rows.items():
        prefill, decode = (ratio(row[speed], rows[precision, 0][speed]) for speed in ("prefill", "decode"))
        target = TARGETS[precision, zeros]
        verdict = "" if target is None else f"{target:.2f} x: {'met' if decode >= target else '**missed**'}"
        speeds = f"{median(row['prefill']):.0f} ({prefill:.2f} x)", f"{median(row['decode']):.1f} ({decode:.2f} x)"
        cells.append([f"{precision}, {zeros:.0%} zeros", f"{row['bytes'] / 1e6:.0f} MB", *speeds, verdict])
    return report.table(["Llama", "Weights", "Prefill, tokens/s", "Decode, tokens/s", "Decode target"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, threads = parser.parse_args().rounds, usable_cores()
    stack = sparse_stack.table(threads, rounds)  # first, since it fails at once without DeepSparse
    heading = f"Measured with {threads} threads and the {kernel_name()} kernels on {machine.cpu()}."
    report.replace_results(
        PAGE, "python -m benchmarks.sparsity", f"{heading}\n\n{llama_table(threads, rounds)}\n\n{stack}"
    )


if __name__ == "__main__":
    main()
