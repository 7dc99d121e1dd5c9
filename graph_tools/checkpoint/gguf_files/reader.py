"""A GGUF file, whole or split, as a source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stillshape import patches
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.files import write_json
from stillshape.graph_tools.checkpoint.gguf_files.config import read_config
from stillshape.graph_tools.checkpoint.gguf_files.header import read_header
from stillshape.graph_tools.checkpoint.gguf_files.metadata import Metadata
from stillshape.graph_tools.checkpoint.gguf_files.sampling import read_sampling
from stillshape.graph_tools.checkpoint.gguf_files.tensors import TensorFinder
from stillshape.graph_tools.checkpoint.gguf_files.tokenizer import GgufTokenizer
from stillshape.graph_tools.checkpoint.protocol import Tensor
from stillshape.graph_tools.gguf_names import head_file


class GgufReader:
    def __init__(self, path: Path) -> None:
        header = read_header(path)
        if (kind := header.metadata.get("general.type", "model")) != "model":
            remedy = " Give the PEFT folder that it was made from." if kind == "adapter" else ""
            raise StillshapeError(f"{path} is a GGUF file of the type {kind!r}, and not a model.{remedy}")
        if rotated := next((key for key in header.metadata if "hadamard" in key), None):
            raise StillshapeError(f"{path} has rotated weights ({rotated}), which are not supported.")
        self._file, self._tokenizer = Metadata(path, header), GgufTokenizer(path, header.metadata)
        self._metadata, self._config = header.metadata, read_config(self._file)
        try:
            patches.describe(self._config)
        except StillshapeError as error:
            raise StillshapeError(str(error).replace("config.json", f"The metadata of {path}")) from None
        if (beside := head_file(path)) and not self._config["model_type"].startswith("gemma4"):  # that is an assistant
            try:
                self._add_head(Metadata(beside, read_header(beside)))
            except StillshapeError as error:
                notice(f"the prediction head is left out. {error}")

    def _add_head(self, other: Metadata) -> None:
        """Its layer follows the model's, unless the model has such a layer itself."""
        file, prefix = self._file, f"blk.{self._file.layers}."
        if (other.architecture, other.layers) != (file.architecture, file.layers):
            raise StillshapeError(f"{other.path} is for another model.")
        if not any(name.startswith(prefix) for name in file.entries):
            file.entries |= {name: entry for name, entry in other.entries.items() if name.startswith(prefix)}
            file.has_predictor = True

    def config(self) -> dict[str, Any]:
        return self._config

    def tensors(self) -> Mapping[str, Tensor]:
        return TensorFinder(self._file, self._config).find_all()

    def end_token_ids(self, vocabulary: int) -> list[int]:
        return self._tokenizer.end_token_ids(vocabulary)

    def write_tokenizer(self, folder: Path) -> None:
        self._tokenizer.write(folder)

    def generation_config(self) -> dict[str, Any]:
        vocabulary = self._config["vocab_size"]
        settings = read_sampling(self._file.path, self._metadata, vocabulary)
        return settings | {"eos_token_id": self.end_token_ids(vocabulary)} if settings else {}

    def write_config(self, folder: Path) -> None:
        ends = self.end_token_ids(self._config["vocab_size"])
        write_json(folder / "config.json", self._config | {"eos_token_id": ends})
