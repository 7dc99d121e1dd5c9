"""The cross-built wheel in an Arm Python, under qemu. `make test-arm` builds it and runs these."""

import functools
import json
import os
import subprocess

import numpy as np
import pytest

import stillshape
from tests.kernels.building import ARM_CORES, require_program
from tests.support import foreign_python
from tests.support.exports import CHECKOUT
from tests.support.stored_encodings import TOKEN_IDS
from tests.support.tiny import assert_logits_close

pytestmark = pytest.mark.cross

HOME = CHECKOUT / "build" / "arm-python"
PLATFORMS = [f"manylinux{version}_aarch64" for version in ("2014", "_2_17", "_2_24", "_2_26", "_2_27", "_2_28")]
PROCESSOR = """processor : {}
Features : fp asimd
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x3
CPU part : 0xd0c
CPU revision : 1

"""
PROGRAM = """
import json, sys, stillshape
from stillshape.pipelines.engines import native

ids, results = json.loads(sys.argv[1]), []
for model in sys.argv[2:]:
    pipe = stillshape.TextGenerationPipeline(model, sequence_length=64, reuse_prefix=False)
    logits = pipe.logits(ids)
    assert all((pipe.logits(ids[:rows]) == logits[:rows]).all() for rows in (1, 2, 3, 4, 7, 9)), model
    results.append([logits.tolist(), pipe([ids], num_tokens_to_generate=12).generations[0].token_ids])
print(json.dumps([native.kernel_name(), results]))
"""


@functools.cache
def arm_python():
    (wheel,) = (CHECKOUT / "wheelhouse").glob("*_aarch64.whl")
    packages = HOME / "lib" / "python3.12" / "site-packages"
    if not (HOME / "ready").exists():
        require_program("micromamba")
        foreign_python.create(HOME, "linux-aarch64")
        foreign_python.install(packages, PLATFORMS, wheel)
        (HOME / "ready").touch()
    foreign_python.install(packages, PLATFORMS, "--no-deps", wheel)
    # qemu looks for files under this root first. ONNX Runtime crashes on reading an x86 machine's list of processors.
    (HOME / "root" / "proc").mkdir(parents=True, exist_ok=True)
    (HOME / "root" / "proc" / "cpuinfo").write_text("".join(map(PROCESSOR.format, range(os.cpu_count()))))
    if not (libraries := HOME / "root" / "lib").exists():
        libraries.symlink_to("/usr/aarch64-linux-gnu/lib")
    return require_program("qemu-aarch64"), "-L", HOME / "root", HOME / "bin" / "python3.12"


@pytest.mark.parametrize("kernels", ARM_CORES)
def test_each_core_gets_its_kernels_and_writes_what_x86_writes(kernels, tiny, tmp_path):
    models = [CHECKOUT / "tests/data/fused-format-6/model"]  # most encodings
    for name, precision in (
        ("llama", "int8"),
        ("gemma3_text", "int4"),
        ("granitemoehybrid", "int8"),
        ("gpt2", "float16"),
    ):
        models.append(stillshape.export(tiny(name).folder, tmp_path / name, precision=precision, measure=False))
    models.append(tiny("qwen3").folder)  # converted there
    variables = os.environ | {"QEMU_CPU": ARM_CORES[kernels], "STILLSHAPE_CACHE": str(tmp_path / "cache")}
    command = *arm_python(), "-c", PROGRAM, json.dumps(TOKEN_IDS), *models
    name, results = json.loads(subprocess.check_output(command, cwd=tmp_path, env=variables))
    assert name == kernels
    for model, (logits, tokens) in zip(models, results, strict=True):
        pipe = stillshape.TextGenerationPipeline(model, sequence_length=64)
        assert_logits_close(np.array(logits, np.float32), pipe.logits(TOKEN_IDS), 0.02)
        assert tokens == pipe([TOKEN_IDS], num_tokens_to_generate=12).generations[0].token_ids, model
