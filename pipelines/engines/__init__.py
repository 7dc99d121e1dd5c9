"""The ways to run a step. Each is imported only when it is asked for."""

import importlib
from dataclasses import dataclass

from stillshape.errors import StillshapeError, check_choice
from stillshape.folder import ModelFolder
from stillshape.pipelines.engines.protocol import Engine, EngineSettings

DEFAULT_ENGINE = "onnxruntime"


@dataclass(frozen=True)
class EngineType:
    classes: dict[str, str]  # form -> "module.Class" here. A checkpoint is converted to the first form
    default_precision: str  # for a checkpoint


ENGINE_TYPES = {"onnxruntime": EngineType({"fused": "onnxruntime_fused.FusedEngine"}, "int8")}


def find_engine_type(name: str) -> EngineType:
    return ENGINE_TYPES[check_choice("engine", name, ENGINE_TYPES)]


def open_engine(name: str, folder: ModelFolder, settings: EngineSettings) -> Engine:
    classes, form = find_engine_type(name).classes, folder.manifest.form
    if form not in classes:
        raise StillshapeError(
            f"{folder.path} holds the {form} form, and the {name} engine runs only: {', '.join(classes)}."
        )
    module, _, class_name = classes[form].partition(".")
    engine: Engine = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)(folder, settings)
    return engine
