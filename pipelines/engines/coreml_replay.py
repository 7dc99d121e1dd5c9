"""A Core ML folder run by the numpy replay, on any system. It is for checking a package, and is slow."""

from stillshape.folder import ModelFolder
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.coreml.replay import Replay
from stillshape.pipelines.engines.coreml_steps import CoreMLEngine, plan_capacity
from stillshape.pipelines.engines.protocol import Engine, EngineSettings


def open_engine(folder: ModelFolder, settings: EngineSettings) -> Engine:
    package = Package(folder)
    capacity = plan_capacity(package, settings)
    return CoreMLEngine(package, Replay(package), capacity)
