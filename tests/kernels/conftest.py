import functools

import pytest

from stillshape import kernel_library
from stillshape.pipelines.engines import native
from tests.kernels import building
from tests.support.operators import OTHER_BUILD, run_operator

USABLE = native.usable_kernels()
EMULATED = ["avx512 emulated", "avx512 emulated without VBMI2", "avx512bw emulated", "avx_vnni emulated"]
if "avx2" not in USABLE or OTHER_BUILD:
    EMULATED = []
HOSTED = [pytest.param(name, marks=pytest.mark.full) for name in ("neon under qemu", "portable under ThreadSanitizer")]


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return functools.cache(lambda recipe, *arguments: recipe(tmp_path_factory.mktemp("build"), *arguments))


@pytest.fixture(scope="module", params=USABLE + EMULATED + HOSTED)
def run(request, build):
    """run(operator, inputs, attributes), once for each instruction set."""
    name, *how = request.param.split()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STILLSHAPE_ISA", name)
        if "without" in how:
            patch.setenv("STILLSHAPE_TEST_WITHOUT_VBMI2", "1")
        if "under" in how:
            yield functools.partial(building.run_in_host, build(building.host_command, name))
        else:
            library = build(building.emulated_library) if how else OTHER_BUILD or kernel_library.library_path()
            yield functools.partial(run_operator, library)
