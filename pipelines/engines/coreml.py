"""A Core ML folder run by Apple's runtime. Untested on Apple hardware: the calls follow coremltools 9's source."""

import contextlib
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stillshape import cache
from stillshape.arrays import Array
from stillshape.console import notice
from stillshape.errors import StillshapeError, check_choice
from stillshape.folder import ModelFolder
from stillshape.graph_tools.coreml.layout import DECODE, PREFILL, SPEC_FILE, WEIGHTS_FILE
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.package import Package
from stillshape.identity import file_digest
from stillshape.pipelines.engines.coreml_steps import CoreMLEngine, plan_capacity
from stillshape.pipelines.engines.protocol import Engine, EngineSettings

# The default leaves out the Neural Engine, which has no float32 for the operators that need it.
_COMPUTE_UNITS = ("cpu_and_gpu", "cpu_only", "cpu_and_ne", "all")
_FIRST_MACOS = 15  # for state, and for several functions in a package
_COMPILED = "model.mlmodelc"


def require_available() -> None:
    release = platform.mac_ver()[0]
    if not release or int(release.partition(".")[0]) < _FIRST_MACOS:
        here = f"macOS {release}" if release else platform.system()
        raise StillshapeError(
            f"The coreml engine needs macOS {_FIRST_MACOS} or later, and this is {here}. "
            "Here you can still export, inspect and verify a Core ML package."
        )
    coremltools()


def open_engine(folder: ModelFolder, settings: EngineSettings) -> Engine:
    require_available()
    for name in settings.options:
        check_choice("coreml engine option", name, ["compute_units"])
    units = check_choice("compute_units", settings.options.get("compute_units", _COMPUTE_UNITS[0]), _COMPUTE_UNITS)
    package = Package(folder)
    capacity = plan_capacity(package, settings)
    return CoreMLEngine(package, _AppleRuntime(_compile(folder, package), units, list(package.states)), capacity)


def _compile(folder: ModelFolder, package: Package) -> Path:
    """Core ML keeps what it prepares for a device by the compiled model's path, so that path must last."""

    def compile_into(entry: Path) -> None:
        notice(f"compiling {package.path}, once, into {cache.cache_root()}")
        with _reporting("compile the package"):
            coremltools().utils.compile_model(str(package.path), str(entry / _COMPILED))

    key = [file_digest(folder.path / SPEC_FILE), file_digest(folder.path / WEIGHTS_FILE), platform.mac_ver()[0]]
    return cache.cached(f"{folder.manifest.source}-compiled", key, compile_into) / _COMPILED


class _AppleRuntime:
    def __init__(self, compiled: Path, units: str, state_names: list[str]) -> None:
        tools, self._state_names = coremltools(), state_names
        with _reporting(f"load the model with compute_units={units!r}"):
            self._functions = {
                name: tools.models.CompiledMLModel(str(compiled), tools.ComputeUnit[units.upper()], function_name=name)
                for name in (PREFILL, DECODE)
            }

    def new_state(self) -> Any:
        with _reporting("allocate the cache"):
            return self._functions[DECODE].make_state()

    def copy_state(self, source: Any, target: Any) -> None:
        with _reporting("copy the cache"):
            for name in self._state_names:  # the bindings take no float16 array
                target.write_state(name, np.array(source.read_state(name), np.float32))

    def predict(self, function: str, inputs: dict[str, Array], state: Any) -> dict[str, Array]:
        with _reporting(f"run {function}"):
            return dict(self._functions[function].predict(inputs, state=state))


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # coremltools raises plain Exception
        raise StillshapeError(f"Core ML could not {action}: {error}") from error
