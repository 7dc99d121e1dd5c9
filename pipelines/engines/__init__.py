"""The ways to run a step. Each is imported only when it is asked for."""

import importlib
from dataclasses import dataclass
from typing import Any

from stillshape.errors import StillshapeError, check_choice
from stillshape.folder import ModelFolder
from stillshape.pipelines.engines.protocol import Engine, EngineSettings

DEFAULT_ENGINE = "onnxruntime"


@dataclass(frozen=True)
class EngineType:
    """Code is named "module.attribute", within this package."""

    openers: dict[str, str]  # by form: (folder, settings) -> Engine. A checkpoint is converted to the first form
    default_precision: str  # for a checkpoint
    requirement: str | None = None  # raises, saying what to do, if the engine cannot run here
    installer: str | None = None  # a module with LICENCE and install(python)
    has_kernels: bool = False  # it loads our operators, so a portable graph's weights can move onto them
    binds_length: bool = True  # False: a checkpoint is converted anew for each sequence length

    def require_available(self) -> None:
        if self.requirement:
            _load(self.requirement)()

    def load_installer(self) -> Any:
        return _load(self.installer) if self.installer else None


ENGINE_TYPES = {
    "onnxruntime": EngineType(
        {"fused": "onnxruntime_fused.FusedEngine", "portable": "onnxruntime_portable.open_engine"},
        "int8",
        has_kernels=True,
    ),
    "deepsparse": EngineType(
        {"portable": "deepsparse.open_engine"}, "float32", "deepsparse.require_available", "deepsparse_install"
    ),
    "openvino": EngineType({"portable": "openvino.open_engine"}, "float32", "openvino.require_available"),
    "coreml": EngineType({"coreml": "coreml.open_engine"}, "float32", "coreml.require_available", binds_length=False),
}
# By form: a slow way to run it on any system, which serves to check a model but not to use it.
_REPLAYS = {"coreml": "coreml_replay.open_engine"}


def find_engine_type(name: str) -> EngineType:
    return ENGINE_TYPES[check_choice("engine", name, ENGINE_TYPES)]


def open_engine(name: str, folder: ModelFolder, settings: EngineSettings) -> Engine:
    openers, form = find_engine_type(name).openers, folder.manifest.form
    if form not in openers:
        able = " or ".join(f'engine_type="{other}"' for other in engines_for(form))
        remedy = f"Use {able}, or give the original checkpoint." if able else "Upgrade Stillshape."
        raise StillshapeError(
            f"{folder.path} holds the {form} form, and the {name} engine runs only: {', '.join(openers)}. {remedy}"
        )
    engine: Engine = _load(openers[form])(folder, settings)
    return engine


def engine_to_check(name: str, folder: ModelFolder) -> str:
    """The engine that was asked for, or "replay" for a form that it cannot run and that has one."""
    form = folder.manifest.form
    return "replay" if form in _REPLAYS and form not in find_engine_type(name).openers else name


def open_engine_to_check(name: str, folder: ModelFolder, settings: EngineSettings) -> Engine:
    if engine_to_check(name, folder) == name:
        return open_engine(name, folder, settings)
    engine: Engine = _load(_REPLAYS[folder.manifest.form])(folder, settings)
    return engine


def engines_for(form: str) -> list[str]:
    return [name for name, engine in ENGINE_TYPES.items() if form in engine.openers]


def _load(name: str) -> Any:
    module, _, attribute = name.partition(".")
    loaded = importlib.import_module(f"{__name__}.{module}")
    return getattr(loaded, attribute) if attribute else loaded
