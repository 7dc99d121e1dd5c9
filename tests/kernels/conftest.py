import functools
import os
import subprocess
from pathlib import Path

import pytest

from stillshape.pipelines.engines import native
from tests.support.operators import run_operator

KERNELS = Path(__file__).parents[2] / "kernels"
USABLE = native.usable_kernels()
# Set by the sanitizer test, which runs these tests again on its own build.
OTHER_BUILD = os.environ.get("STILLSHAPE_TEST_LIBRARY")
EMULATED = ["avx512", "avx512 without VBMI2"] if "avx2" in USABLE and "avx512" not in USABLE and not OTHER_BUILD else []


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """The library with its AVX-512 path compiled for AVX2. The other paths are left out, to build quickly."""
    library = tmp_path_factory.mktemp("emulated") / "kernels.so"
    sources = [path for path in KERNELS.rglob("*.c") if path.stem not in ("avx2", "portable")]
    flags = ["-O1", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off", "-Wno-psabi", "-fvisibility=hidden"]
    flags += ["-Davx2_kernels=avx512_kernels", "-Dportable_kernels=avx512_kernels", "-DUNROLL="]
    header = Path(__file__).with_name("emulated_avx512.h")
    command = ["cc", "-shared", "-fPIC", *flags, "-I", KERNELS, "-include", header, *sources, "-o", library, "-lm"]
    subprocess.run(command, check=True)
    return library


@pytest.fixture(scope="module", params=USABLE + EMULATED)
def run(request):
    """run(operator, inputs, attributes), once for each instruction set."""
    emulated = request.param in EMULATED
    library = request.getfixturevalue("emulated_library") if emulated else OTHER_BUILD or native.library_path()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STILLSHAPE_ISA", request.param.split()[0])
        if "without" in request.param:
            patch.setenv("STILLSHAPE_TEST_WITHOUT_VBMI2", "1")
        yield functools.partial(run_operator, library)
