"""The kernels ask the processor themselves. Linux's own reading is the oracle."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.kernels import building

PROGRAM = """
#include <stdio.h>
#include "processor.h"
#define SHOW(trait) if (has_trait(trait)) puts(#trait);
int main(void) {
  identify_processor();
  SHOW(HAS_AVX2) SHOW(HAS_AVX_VNNI) SHOW(HAS_AVX512) SHOW(HAS_AVX512_VNNI) SHOW(HAS_AVX512_VBMI2)
  SHOW(IS_AMD) SHOW(IS_ZEN_5_OR_LATER)
}
"""
NEEDS = {
    "HAS_AVX2": "avx2 fma f16c bmi1 bmi2",
    "HAS_AVX_VNNI": "avx_vnni",
    "HAS_AVX512": "avx512bw avx512vl",
    "HAS_AVX512_VNNI": "avx512_vnni",
    "HAS_AVX512_VBMI2": "avx512_vnni avx512_vbmi2",
    "IS_AMD": "AuthenticAMD",
}

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)


@pytest.fixture(scope="module")
def traits(tmp_path_factory):
    program = tmp_path_factory.mktemp("processor") / "traits"
    sources = ["-I", building.KERNELS, building.KERNELS / "processor.c", "-xc", "-"]
    subprocess.run([building.require_program("cc"), *sources, "-o", program], input=PROGRAM.encode(), check=True)
    return lambda *emulator: set(subprocess.check_output([*emulator, program], text=True).split())


def test_it_finds_what_linux_finds(traits):
    words = set(Path("/proc/cpuinfo").read_text().split())
    assert traits() & set(NEEDS) == {trait for trait, flags in NEEDS.items() if set(flags.split()) <= words}


@pytest.mark.full
@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        ("Nehalem", ""),
        ("SandyBridge", ""),
        ("Haswell", "HAS_AVX2"),
        ("Haswell,-xsave", ""),
        ("Haswell,-f16c", ""),
        ("EPYC,family=25", "HAS_AVX2 IS_AMD"),
        ("EPYC,family=26", "HAS_AVX2 IS_AMD IS_ZEN_5_OR_LATER"),
    ],
)
def test_other_processors(traits, processor, expected):
    assert traits(building.require_program("qemu-x86_64"), "-cpu", processor) == set(expected.split())
