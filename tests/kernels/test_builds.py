"""The C code under other compilers, under sanitizers, and against ONNX Runtime's real header."""

import os
import subprocess
import sys

import pytest

from tests.kernels.building import KERNELS, ROOT, require_program
from tests.support.exports import ENVIRONMENTS

pytestmark = pytest.mark.full

POSITIONS = """
#include <onnxruntime_c_api.h>
#include "operators/ort_api.h"
#define SAME_POSITION(name, position, result, parameters) \\
  _Static_assert(offsetof(OrtApi, name) == position * sizeof(void *), #name);
API_FUNCTIONS(SAME_POSITION)
#define SAME_FIELD(name) _Static_assert(offsetof(OrtCustomOp, name) == offsetof(CustomOp, name), #name);
SAME_FIELD(GetName) SAME_FIELD(GetExecutionProviderType) SAME_FIELD(GetInputType) SAME_FIELD(GetInputTypeCount)
SAME_FIELD(GetOutputType) SAME_FIELD(GetOutputTypeCount) SAME_FIELD(KernelDestroy) SAME_FIELD(GetInputCharacteristic)
SAME_FIELD(GetOutputCharacteristic) SAME_FIELD(GetInputMemoryType) SAME_FIELD(GetVariadicInputMinArity)
SAME_FIELD(GetVariadicInputHomogeneity) SAME_FIELD(GetVariadicOutputMinArity) SAME_FIELD(GetVariadicOutputHomogeneity)
SAME_FIELD(CreateKernelV2) SAME_FIELD(KernelComputeV2)
#define SAME(ours, theirs) _Static_assert((int)ours == (int)theirs, #ours);
SAME(INVALID_ARGUMENT, ORT_INVALID_ARGUMENT) SAME(OPTIONAL_PORT, INPUT_OUTPUT_OPTIONAL)
SAME(VARIADIC_PORT, INPUT_OUTPUT_VARIADIC) SAME(FLOAT_TENSOR, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
SAME(UINT8_TENSOR, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8) SAME(INT32_TENSOR, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32)
"""


def build(folder, *settings):
    subprocess.run([require_program("cmake"), "-S", ROOT, "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return str(folder / "libstillshape_kernels.so")


def run_kernel_tests(library, **variables):
    tests = [ROOT / "tests" / "kernels", ROOT / "tests" / "test_damaged_folders.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", *tests]
    subprocess.run(command, env=os.environ | variables | {"STILLSHAPE_TEST_LIBRARY": library}, check=True)


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    sanitizers = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    flags = f"-DCMAKE_C_FLAGS=-O1 -g -DUNROLL= '-DINLINE=static inline' {sanitizers}"
    library = build(tmp_path, f"-DCMAKE_C_COMPILER={require_program('gcc')}", "-DCMAKE_BUILD_TYPE=None", flags)
    # The sanitizer must load first, and must find C++'s exceptions there for ONNX Runtime to throw any.
    runtimes = [subprocess.getoutput(f"gcc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    variables = {"ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1", "STILLSHAPE_TEST_MUTATIONS": "1500"}
    run_kernel_tests(library, LD_PRELOAD=" ".join(runtimes), **variables)


def test_with_clang(tmp_path):
    run_kernel_tests(build(tmp_path, f"-DCMAKE_C_COMPILER={require_program('clang')}", "-DSTILLSHAPE_WERROR=ON"))


def test_our_declarations_match_the_real_header():
    home = ENVIRONMENTS / "onnxruntime-cpp"
    if not home.exists():
        install = [require_program("micromamba"), "create", "-y", "-p", home, "-c", "conda-forge", "--no-deps"]
        subprocess.run([*install, "onnxruntime-cpp>=1.23"], check=True)
    headers = next(home.rglob("onnxruntime_c_api.h")).parent
    command = ["cc", "-fsyntax-only", "-I", headers, "-I", KERNELS, "-xc", "-"]
    subprocess.run(command, input=POSITIONS, text=True, check=True)


def test_a_missing_compiler_is_named(tmp_path):
    command = [require_program("cmake"), "-S", ROOT, "-B", tmp_path]
    done = subprocess.run(command, env=os.environ | {"CC": "absent-cc"}, capture_output=True, text=True)
    assert done.returncode and "found no C compiler" in " ".join(done.stderr.split())
