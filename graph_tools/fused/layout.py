"""What the manifest records about a fused model, and the names that its graph and its engine agree on."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.folder import FUSED_GRAPH_FILE, MANIFEST_FILE, ModelFolder
from stillshape.graph_tools.ports import Port, Ports
from stillshape.graph_tools.weights.encodings import PANEL
from stillshape.graph_tools.weights.weights_file import StoredWeights
from stillshape.patches import record, steps, wiring
from stillshape.patches.architecture import Architecture

OPERATOR_DOMAIN = "ai.stillshape.v1"  # portable folders use its Linear too, so that operator must stay as it is
GRAPH_VERSION = f"{OPERATOR_DOMAIN}/8"  # raise it whenever another operator or the graph's inputs change
GRAPH_FILE = FUSED_GRAPH_FILE
WEIGHTS_FILE = "weights.bin"
ASSISTANT_WEIGHTS = "assistant.bin"  # what a graph calls its assistant's weights file
CACHE_BLOCK_BYTES = 4096
_MIXER_SIZES = ("heads", "kv_heads", "head_size", "key_heads", "key_size", "value_size", "taps", "latent")


@dataclass(frozen=True)
class FusedLayout:
    architecture: Architecture
    tensors: dict[str, StoredWeights]
    keeps_codes: bool = False  # of a quantized source
    assistant: "FusedLayout | None" = None  # from another folder. It takes the place of a prediction head

    @classmethod
    def of(cls, folder: ModelFolder) -> "FusedLayout":
        details = folder.manifest.details
        if details.get("checksum") != checksum([details.get("architecture"), details.get("tensors")]):
            raise StillshapeError(
                f"{folder.path / MANIFEST_FILE} is damaged: its checksum does not match. Export the model again."
            )
        try:
            tensors = {name: StoredWeights(**entry) for name, entry in details["tensors"].items()}
            layout = cls(record.from_json(details["architecture"]), tensors, "codes" in details)
            layout._check_sizes(folder.manifest.vocabulary)
            wiring.cached_steps(layout.architecture)  # a field of the wrong kind fails here, and not in a later reader
        except (TypeError, LookupError, AttributeError, ValueError, ArithmeticError) as error:
            raise StillshapeError(f"{folder.path / MANIFEST_FILE} is damaged: {error}.") from None
        return layout

    def _check_sizes(self, vocabulary: int) -> None:
        """Those that Python computes with. The operators check the rest."""
        model = self.architecture
        sizes = [len(model.layers), model.hidden, model.vocabulary]
        for layer in filter(None, [*model.layers, model.predictor]):
            sizes += [getattr(layer.mixer, name, 1) for name in _MIXER_SIZES]
        for tensor in self.tensors.values():
            sizes += [tensor.offset + 1, tensor.length, *tensor.shape, *(rows for _, rows in tensor.parts or ())]
        if not all(type(size) is int and size > 0 for size in sizes) or len(model.layers) > len(self.tensors):
            raise ValueError("a size is out of range")
        if all(model.hidden not in tensor.shape for tensor in self.tensors.values()):
            raise ValueError("no tensor has the hidden size")
        if model.vocabulary != vocabulary:
            raise ValueError("it gives two sizes for the vocabulary")

    def to_json(self) -> dict[str, Any]:
        architecture = record.to_json(self.architecture)
        tensors = {
            name: {field: value for field, value in vars(tensor).items() if field != "parts" or value}
            for name, tensor in self.tensors.items()
        }
        return {"architecture": architecture, "tensors": tensors, "checksum": checksum([architecture, tensors])}

    @property
    def can_draft(self) -> bool:
        return bool(self.assistant or self.architecture.predictor)

    @property
    def gives_hidden(self) -> bool:
        """Beside its logits."""
        return bool(wiring.hidden_stage(self.architecture, wiring.stages(self.architecture)[-1]))

    @property
    def inputs(self) -> Ports:
        rows, count, model = Port("int32", ("rows",)), Port("int32", (1,)), self.architecture
        further: dict[str, Port] = {}
        if model.output == "logits":  # with a count above 0, only the logits in those panels are computed
            further |= {"panels": Port("int32", (-(-model.vocabulary // PANEL),)), "live_panels": count}
        if self.gives_hidden:  # of the rows that need either output. `logit_indices` then counts among those
            further |= {"output_indices": rows, "live_output_rows": count, "live_hidden_rows": count}
        if self.can_draft:  # a draft's steps read the same ids, positions, slots and logit indices
            further |= dict.fromkeys(("live_draft_rows", "live_draft_logit_rows"), count)
            further["given_hidden"] = Port("float32", ("rows", model.hidden))
        return {
            **dict.fromkeys(("input_ids", "positions", "slots"), rows),
            **({"token_types": rows} if self.architecture.token_types else {}),
            **({} if self.architecture.padding_id is None else {"position_ids": rows}),  # rows of the positions' table
            "logit_indices": Port("int32", ("logit_rows",)),  # the rows that need logits
            **dict.fromkeys(("live_rows", "live_logit_rows"), Port("int32", (1,))),  # how many of each are in use
            "cache": Port("uint8", ("blocks", CACHE_BLOCK_BYTES)),
            "places": Port("int32", ("places", 4)),  # each one's first block, positions, bytes of one, and slots
            "page_table": Port("int32", ("slots", "pages")),  # where in the pools each 16 positions lie
            **(
                {"frequencies": Port("float32", (pairs,))} if (pairs := len(self.architecture.long_frequencies)) else {}
            ),
            "committed": Port("int32", ("slots", 2)),  # positions that scans have summed up, before the step and after
            **further,
        }

    @property
    def outputs(self) -> Ports:
        model = self.architecture
        result = Port("float32", ("logit_rows", model.vocabulary if model.output == "logits" else model.hidden))
        return {
            model.output: result,
            **({"hidden": Port("float32", ("rows", model.hidden))} if self.gives_hidden else {}),
            **(
                {"draft_logits": result, "draft_hidden": Port("float32", ("logit_rows", model.hidden))}
                if self.can_draft
                else {}
            ),
            "updated_cache": self.inputs["cache"],
        }

    @property
    def weights_bytes(self) -> int:
        return max(tensor.offset + tensor.length for tensor in self.tensors.values())

    @property
    def bytes_per_token(self) -> int:
        """What one step reads: all but the tables that are only looked up, unchosen experts and a prediction head."""
        model = self.architecture
        shares = {f"{step.name}.weight": 0.0 for step in wiring.steps_of(model, steps.Lookup)}
        shares |= {name: 0.0 for name in self.tensors if name.startswith(f"{steps.PREDICTOR}.")}
        shares[f"{wiring.head_matrix(model)}.weight"] = 1.0
        for step in wiring.steps_of(model, steps.Experts):
            share = step.mixture.chosen / step.mixture.experts
            shares |= {f"{step.name}.{role}.weight": share for role in steps.EXPERT_ROLES}
        return round(sum(tensor.length * shares.get(name, 1.0) for name, tensor in self.tensors.items()))


def describe_codes(codes: list[dict[str, Any]]) -> str:
    """What became of each of a quantized source's types, from the manifest's `codes`."""
    try:
        total = sum(entry["weights"] for entry in codes)
        return "; ".join(
            f"{entry['source']} {'kept as' if entry['kept'] else 'rounded to'} {entry['encoding']} "
            f"({entry['weights'] / total:.0%})"
            for entry in codes
        )
    except (TypeError, LookupError, ArithmeticError) as error:
        raise StillshapeError(f"{MANIFEST_FILE} is damaged: its `codes` are invalid ({error!r}).") from None


def checksum(content: object) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()
