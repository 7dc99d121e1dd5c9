"""An architecture's keys in a GGUF file. Each one that is read is noted, so that any other can be refused."""

from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.gguf_files.blocks import open_rows
from stillshape.graph_tools.checkpoint.gguf_files.header import Header
from stillshape.patches.config import MOST_LAYERS

ASSISTANT = "gemma4-assistant"
_REQUIRED: Any = object()
# Google's and Ollama's files describe or hold the encoders of images and sound too.
_OTHER_KEYS, _OTHER_TENSORS = ("mm.", "vision.", "audio."), ("mm.", "v.", "a.")


class Metadata:
    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        self.entries = {name: entry for name, entry in header.entries.items() if not name.startswith(_OTHER_TENSORS)}
        self.architecture = str(header.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._values = {
            key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)
        }
        self.unread = {key for key in self._values if not key.startswith(_OTHER_KEYS)}
        self.tensors_read: set[str] = set()
        self.has_predictor = False  # from another file

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if key not in self._values and default is _REQUIRED:
            raise StillshapeError(f"{self.path} is damaged or incomplete: it has no {self.architecture}.{key}.")
        return self._values.get(key, default)

    def fields(self, **keys: str) -> dict[str, Any]:
        """Those of the keys that the file has, each under its name in a config."""
        return {name: self.get(key) for name, key in keys.items() if key in self._values}

    def ignore(self, *keys: str) -> None:
        self.unread -= set(keys)

    def require(self, key: str, *allowed: object) -> None:
        if self.get(key, allowed[0]) not in allowed:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        shown = repr(self._values.get(key))[:200]
        raise StillshapeError(f"{self.path} has {self.architecture}.{key} = {shown}, which is not supported.")

    @property
    def layers(self) -> int:
        """Without those that predict further tokens, unless they are all that the file has."""
        count = self.get("block_count") - self.get("nextn_predict_layers", 0) * (self.architecture != ASSISTANT)
        if type(count) is not int or not 1 <= count <= min(MOST_LAYERS, len(self.entries)):
            self.refuse("block_count")
        return count

    def by_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        value = self.get(key, default)
        if isinstance(value, list) and len(value) < self.layers:
            self.refuse(key)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, module: str) -> bool:
        """Whether any layer has this tensor."""
        return any(f"blk.{layer}.{module}" in self.entries for layer in range(self.layers))

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.entries:
            raise StillshapeError(f"{self.path} is damaged or incomplete: it has no tensor {name}.")
        return self.entries[name].shape

    def vector(self, name: str) -> list[float] | None:
        if name not in self.entries:
            return None
        self.tensors_read.add(name)
        return list(open_rows(self.entries[name], self.shape(name)[-1]).read(np.arange(1))[0].tolist())
