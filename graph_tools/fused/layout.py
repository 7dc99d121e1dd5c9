"""What the manifest records about a fused model, and the names that its graph and its engine agree on."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.folder import FUSED_GRAPH_FILE, MANIFEST_FILE, ModelFolder
from stillshape.graph_tools.ports import Port, Ports
from stillshape.graph_tools.weights.pack import StoredWeights
from stillshape.patches.description import Architecture

# Raise the version, here and in kernels/operators/register.c, whenever an operator or the graph's inputs change.
OPERATOR_DOMAIN = "ai.stillshape.v1"
GRAPH_FILE = FUSED_GRAPH_FILE
WEIGHTS_FILE = "weights.bin"
CACHE_PAGE = 16  # positions


@dataclass(frozen=True)
class FusedLayout:
    architecture: Architecture
    tensors: dict[str, StoredWeights]

    @classmethod
    def of(cls, folder: ModelFolder) -> "FusedLayout":
        details = folder.manifest.details
        if details.get("checksum") != checksum([details.get("architecture"), details.get("tensors")]):
            raise StillshapeError(
                f"{folder.path / MANIFEST_FILE} is damaged: its checksum does not match. Export the model again."
            )
        try:
            tensors = {name: StoredWeights(**entry) for name, entry in details["tensors"].items()}
            layout = cls(Architecture.from_json(details["architecture"]), tensors)
            layout._check_sizes(folder.manifest.vocabulary)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise StillshapeError(f"{folder.path / MANIFEST_FILE} is damaged: {error}.") from None
        return layout

    def _check_sizes(self, vocabulary: int) -> None:
        """Those that Python computes with. The operators check the rest."""
        model = self.architecture
        sizes = [model.layers, model.hidden, model.heads, model.kv_heads, model.head_size, model.vocabulary]
        for tensor in self.tensors.values():
            sizes += [tensor.offset + 1, tensor.length, *tensor.shape]
        if not all(type(size) is int and size > 0 for size in sizes) or model.layers > len(self.tensors):
            raise ValueError("a size is out of range")
        if model.vocabulary != vocabulary:
            raise ValueError("it gives two sizes for the vocabulary")

    def to_json(self) -> dict[str, Any]:
        architecture = self.architecture.to_json()
        tensors = {name: vars(tensor) for name, tensor in self.tensors.items()}
        return {"architecture": architecture, "tensors": tensors, "checksum": checksum([architecture, tensors])}

    @property
    def inputs(self) -> Ports:
        model, rows = self.architecture, Port("int32", ("rows",))
        return {
            **dict.fromkeys(("input_ids", "positions", "slots"), rows),
            "logit_indices": Port("int32", ("logit_rows",)),  # the rows that need logits
            **dict.fromkeys(("live_rows", "live_logit_rows"), Port("int32", (1,))),  # how many of each are in use
            "cache": Port("uint8", (model.layers, "slots", model.kv_heads, "capacity", "position_bytes")),
        }

    @property
    def outputs(self) -> Ports:
        logits = Port("float32", ("logit_rows", self.architecture.vocabulary))
        return {"logits": logits, "updated_cache": self.inputs["cache"]}

    @property
    def weights_bytes(self) -> int:
        return max(tensor.offset + tensor.length for tensor in self.tensors.values())

    @property
    def bytes_per_token(self) -> int:
        """What one step reads: all but the tables that are only looked up."""
        tables = {"positions.weight"} | (set() if self.architecture.tied_head else {"embedding.weight"})
        return sum(tensor.length for name, tensor in self.tensors.items() if name not in tables)


def checksum(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


def position_bytes(head_size: int, cache_precision: str) -> int:
    """One position of one cached head: its key and value, each padded to 16 features. int16 adds a scale to each."""
    padded = -(-head_size // 16) * 16
    return 2 * (padded * 2 + 4) if cache_precision == "int16" else 2 * padded * 4
