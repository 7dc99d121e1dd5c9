"""Peak memory and time to calibrate layers of a 7B model's size: python -m benchmarks.calibration_memory"""

import argparse
import math
import shutil
import tempfile
import time
from pathlib import Path

import stillshape
from benchmarks import quality
from benchmarks.cache import CACHE
from benchmarks.models import SMALL_MODEL, checkpoint
from benchmarks.random_models import llama_config, write_weights
from benchmarks.workers.footprint import status_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1, help="Mistral 7B has 32 of this size")
    parser.add_argument("--calibration", type=Path, default=quality.DEFAULT_CALIBRATION)
    parser.add_argument("--sparsity", help="prune as well")
    arguments = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as home:
        source = Path(home, "source")
        source.mkdir()
        write_weights(llama_config(layers=arguments.layers, hidden=4096, inner=14336, kv_heads=8), source)
        shutil.copy(checkpoint(SMALL_MODEL).path / "tokenizer.json", source)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        began = time.process_time()
        stillshape.export(
            source, Path(home, "out"), sparsity=arguments.sparsity, calibration=arguments.calibration, max_kl=math.inf
        )
    print(f"peak {status_bytes('VmHWM') / 1e9:.1f} GB, {(time.process_time() - began) / 60:.1f} minutes of one core")


if __name__ == "__main__":
    main()
