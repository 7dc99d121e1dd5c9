import functools

import pytest

from stillshape import kernel_library, system
from stillshape.pipelines.engines import native
from tests.kernels import building
from tests.support.operators import OTHER_BUILD, run_operator

USABLE = native.usable_kernels()
# What tests/kernels/emulated_processor.c is told, by the name of each emulated processor.
EMULATED = {
    "avx512 emulated": {},
    "avx512 emulated without VBMI2": {"STILLSHAPE_TEST_WITHOUT_VBMI2": "1"},
    "avx512bw emulated": {},
    "avx_vnni emulated": {},
    "avx512 emulated as Zen 4": {"STILLSHAPE_TEST_PROCESSOR": "Zen 4"},
    "avx512 emulated as Zen 5": {"STILLSHAPE_TEST_PROCESSOR": "Zen 5"},
}
if "avx2" not in USABLE or OTHER_BUILD or system.IS_WINDOWS:  # which has no compiler to build them
    EMULATED = {}
HOSTED = [
    pytest.param(name, marks=pytest.mark.full)
    for name in ("neon under qemu", "neon_i8mm under qemu", "portable under ThreadSanitizer")
]


def pytest_generate_tests(metafunc):
    """Zen 4 and 5 differ from other processors only in how they read a matrix, so only products run as those."""
    if "kernel_set" in metafunc.fixturenames:
        multiplies = metafunc.module.__name__.endswith(("test_linear", "test_encodings", "test_experts"))
        emulated = [name for name in EMULATED if multiplies or "Zen" not in name]
        repeated = [f"{name} emulated" for name in USABLE]  # this processor runs those itself
        cases = [pytest.param(name, marks=pytest.mark.full if name in repeated else ()) for name in emulated]
        metafunc.parametrize("kernel_set", [*USABLE, *cases, *HOSTED], scope="module")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return functools.cache(lambda recipe, *arguments: recipe(tmp_path_factory.mktemp("build"), *arguments))


@pytest.fixture(scope="module")
def run(kernel_set, build):
    """run(operator, inputs, attributes), once for each instruction set."""
    name, *how = kernel_set.split()
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in {"STILLSHAPE_ISA": name, **EMULATED.get(kernel_set, {})}.items():
            patch.setenv(variable, value)
        if "under" in how:
            patch.setenv("QEMU_CPU", building.ARM_CORES.get(name, ""))
            yield functools.partial(
                building.run_in_host, build(building.host_command, "arm" if "qemu" in how else name)
            )
        else:
            library = building.emulated_library() if how else OTHER_BUILD or kernel_library.library_path()
            yield functools.partial(run_operator, library)
