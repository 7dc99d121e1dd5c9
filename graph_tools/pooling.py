"""From a text's hidden states to its vector or its score, and the file of a model folder that says how."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from stillshape.arrays import Floats
from stillshape.errors import StillshapeError
from stillshape.files import read_bytes, sha256_of
from stillshape.folder import ModelFolder
from stillshape.graph_tools.compression.activations import activate
from stillshape.patches.pooled import PoolingMode, VectorStep

POOLING_FILE = "pooling.safetensors"
_SETTINGS = "settings"  # the tensor that holds all other fields, as JSON
_SHORTEST = 1e-12  # a vector is divided by at least this


def _weighted_mean(rows: Floats, first: int) -> Floats:
    weights = np.arange(first + 1, first + len(rows) + 1, dtype=np.float32)
    return np.asarray((rows * weights[:, None]).sum(0) / weights.sum())


# Each takes [tokens, hidden], and the first of those tokens' position.
MODES: dict[PoolingMode, Callable[[Floats, int], Floats]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.max(0),
    "mean": lambda rows, _: rows.sum(0) / np.float32(len(rows)),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / np.float32(len(rows) ** 0.5),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


@dataclass(frozen=True)
class Pooling:
    modes: list[PoolingMode]  # their results are joined
    width: int  # of the last step's result
    steps: list[VectorStep] = field(default_factory=list)
    tensors: dict[str, Floats] = field(default_factory=dict)  # "N.weight" and "N.bias", for step N
    includes_prompt: bool = True
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # the name of one
    dimensions: int | None = None  # that it is cut to unless the caller says otherwise
    cuts_start: bool = False  # a text that is truncated loses its start
    token_types: bool = True  # the tokenizer's are given to the model

    def rows_wanted(self, length: int, prompt_tokens: int) -> range:
        """Those of a text that are pooled."""
        rows = range(0 if self.includes_prompt else min(prompt_tokens, length - 1), length)
        return rows[:1] if self.modes == ["cls"] else rows[-1:] if self.modes == ["lasttoken"] else rows

    def apply(self, hidden: Floats, first: int = 0, dimensions: int | None = None) -> Floats:
        """One text at a time, and with no BLAS, so that neither a batch nor a count of threads can change a bit."""
        x = np.concatenate([MODES[mode](hidden, first) for mode in self.modes])
        for index, step in enumerate(self.steps):
            x = _run(step, x, self.tensors.get(f"{index}.weight"), self.tensors.get(f"{index}.bias"))
        x = x[: dimensions or self.dimensions]
        return to_unit(x) if len(x) < self.width and self.steps[-1:] == [VectorStep("unit")] else x

    def write(self, folder: Path) -> None:
        settings = dataclasses.asdict(dataclasses.replace(self, tensors={}))
        encoded = np.frombuffer(json.dumps(settings).encode(), np.uint8)
        (folder / POOLING_FILE).write_bytes(safetensors.numpy.save({_SETTINGS: encoded, **self.tensors}))

    @classmethod
    def of(cls, folder: ModelFolder) -> "Pooling":
        path, recorded = folder.require(POOLING_FILE), folder.manifest.checksums.get(POOLING_FILE)
        if recorded and sha256_of(path) != recorded:
            raise StillshapeError(f"{path} is truncated or damaged. Export the model again.")
        tensors = safetensors.numpy.load(read_bytes(path))
        settings = json.loads(tensors.pop(_SETTINGS).tobytes())
        return cls(**settings | {"steps": [VectorStep(**each) for each in settings["steps"]], "tensors": tensors})


def to_unit(x: Floats) -> Floats:
    return np.asarray(x / max(np.sqrt(np.square(x).sum()), np.float32(_SHORTEST)))


def _run(step: VectorStep, x: Floats, weight: Any, bias: Floats | None) -> Floats:
    match step.kind:
        case "dense":
            x = np.einsum("ok,k->o", weight, x)
        case "norm":
            x = (x - x.mean()) / np.sqrt(x.var() + np.float32(step.epsilon)) * weight
        case "unit":
            x = to_unit(x)
    x = x if bias is None else x + bias
    return np.tanh(x) if step.activation == "tanh" else activate(step.activation, x)
