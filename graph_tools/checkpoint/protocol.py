"""What conversion needs from a file format. Patches and writers never know which one it is."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from stillshape.arrays import Array, Floats


class Tensor(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def is_float(self) -> bool: ...

    def select(self, key: tuple[int | slice, ...]) -> "Tensor":
        """tensor[key], with nothing read yet."""

    def read(self, rows: Array, *, transposed: bool = False) -> Floats: ...


class Reader(Protocol):
    def config(self) -> dict[str, Any]:
        """As transformers' config.json has it."""

    def tensors(self) -> Mapping[str, Tensor]:
        """By their names in transformers. Values are read only when asked for."""

    def end_token_ids(self, vocabulary: int) -> list[int]: ...

    def write_tokenizer(self, folder: Path) -> None:
        """A model folder's tokenizer files, if the source has a tokenizer."""

    def generation_config(self) -> dict[str, Any]:
        """As transformers' generation_config.json has it. Empty if the source has no such settings."""

    def write_config(self, folder: Path) -> None:
        """config.json, for applications that read it."""
