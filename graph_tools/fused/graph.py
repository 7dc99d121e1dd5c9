"""The fused graph of a layout. Each row is one token with a slot and a position, so one graph runs every kind of step.

Its named dimensions (rows, logit_rows, slots, capacity, position_bytes) are fixed when a session is made.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues

from stillshape.graph_tools.fused.chain import Member, chain
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN, VECTOR, WEIGHTS_FILE, FusedLayout


class _Rows(NamedTuple):
    """A float tensor of [rows, width], and the count of its rows that are in use."""

    values: gs.Variable
    live: gs.Variable


def build_graph(layout: FusedLayout) -> bytes:
    graph = _Builder(layout).build()
    graph.ir_version = 10
    model = gs.export_onnx(graph)
    del model.opset_import[:]
    model.opset_import.extend([onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(OPERATOR_DOMAIN, 1)])
    return bytes(model.SerializeToString())


class _Builder:
    def __init__(self, layout: FusedLayout) -> None:
        self.model = layout.architecture
        self.tensors = layout.tensors
        self.constants: dict[str, gs.Constant] = {}
        self.members: list[Member] = []
        self.graph = gs.Graph(name=self.model.name, producer_name="stillshape")
        self.ids, self.positions, self.slots = (
            self.input(name, "rows") for name in ("input_ids", "positions", "slots")
        )
        self.chosen = self.input("logit_indices", "logit_rows")
        self.live, self.live_chosen = self.input("live_rows", 1), self.input("live_logit_rows", 1)
        shape = (self.model.layers, "slots", self.model.kv_heads, "capacity", "position_bytes")
        self.cache = self.input("cache", *shape, dtype=np.uint8)
        self.updated_cache = gs.Variable("updated_cache", np.uint8, shape)
        self.rotation = self.rotate()

    def build(self) -> gs.Graph:
        model = self.model
        x = self.embed("embedding", self.ids)
        if model.projected_embedding:
            x = self.linear("project_in", x)
        if model.learned_positions:
            x = self.embed("positions", self.positions, residual=x)
        for index in range(model.layers):
            x = self.layer(index, x)
        norm = "final_norm" if model.final_norm else None
        if model.projected_embedding:
            x, norm = self.linear("project_out", x, norm=norm), None
        logits = self.linear("head", x, norm=norm, matrix="embedding" if model.tied_head else None).values
        logits.name = "logits"
        self.graph.outputs = [logits, self.updated_cache]
        self.graph.nodes = [chain(self.members, self.updated_cache)]
        return self.graph

    def layer(self, index: int, x: _Rows) -> _Rows:
        layer, block = f"layers.{index}", self.model.block
        first_norm, second_norm = f"{layer}.attention_norm", f"{layer}.mlp_norm"
        attended = self.attend(index, self.linear(f"{layer}.qkv", x, norm=None if block == "post_norm" else first_norm))
        if index == self.model.layers - 1:  # the caches are written, so only rows that need logits go further
            x, attended = self.pick(f"{layer}.pick_input", x), self.pick(f"{layer}.pick_attended", attended)
        summed = self.linear(f"{layer}.out", attended, residual=x)
        if block == "post_norm":
            summed = self.norm(first_norm, summed)
            return self.norm(second_norm, self.mlp(layer, summed, None, summed))
        source = summed if block == "sequential" else x
        return self.mlp(layer, source, first_norm if block == "shared_norm" else second_norm, summed)

    def mlp(self, layer: str, x: _Rows, norm: str | None, residual: _Rows) -> _Rows:
        gate = f"{layer}.gate" if self.model.gated else None
        inner = self.linear(f"{layer}.up", x, norm=norm, gate=gate, activation=self.model.activation)
        return self.linear(f"{layer}.down", inner, residual=residual)

    def linear(
        self,
        module: str,
        x: _Rows,
        *,
        norm: str | None = None,
        gate: str | None = None,
        activation: str = "none",
        residual: _Rows | None = None,
        matrix: str | None = None,
    ) -> _Rows:
        matrix = matrix or module
        stored = self.tensors[f"{matrix}.weight"]
        outputs, width = stored.shape
        inputs = [
            x.values,
            self.weights(matrix, "weight"),
            x.live,
            self.weights(module, "bias"),
            residual.values if residual else None,
            *self.pair(norm),
            *self.columns(matrix),
            *self.pair(gate),
        ]
        sizes = {"inputs": width, "outputs": outputs, "encoding": stored.encoding}
        attributes = {**sizes, "activation": activation, **(self.norm_attributes() if norm else {})}
        if gate:
            attributes["gate_encoding"] = self.tensors[f"{gate}.weight"].encoding
        return self.node("Linear", module, inputs, x.live, outputs, attributes)

    def embed(self, module: str, ids: gs.Variable, residual: _Rows | None = None) -> _Rows:
        stored = self.tensors[f"{module}.weight"]
        entries, width = stored.shape
        added = residual.values if residual else None
        inputs = [ids, self.weights(module, "weight"), self.live, added, *self.columns(module)]
        attributes = {"entries": entries, "width": width, "encoding": stored.encoding}
        return self.node("Embedding", f"{module}.look_up", inputs, self.live, width, attributes)

    def norm(self, module: str, x: _Rows) -> _Rows:
        inputs = [x.values, *self.pair(module), x.live]
        return self.node("Norm", module, inputs, x.live, self.model.hidden, self.norm_attributes())

    def pick(self, name: str, x: _Rows) -> _Rows:
        inputs = [x.values, self.chosen, self.live_chosen]
        return self.node("Pick", name, inputs, self.live_chosen, x.values.shape[1], {})

    def rotate(self) -> gs.Variable | None:
        if (rotary := self.model.rotary) is None:
            return None
        frequencies = gs.Constant("rotary.frequencies", np.array(rotary.frequencies, np.float32))
        inputs, width = [self.positions, frequencies, self.live], 2 * len(rotary.frequencies)
        return self.node("Rotation", "rotary", inputs, self.live, width, {"scale": float(rotary.scale)}).values

    def attend(self, index: int, qkv: _Rows) -> _Rows:
        model, layer = self.model, f"layers.{index}"
        norms = [*self.pair(f"{layer}.q_norm"), *self.pair(f"{layer}.k_norm")]
        attributes = {
            "layer": index,
            "heads": model.heads,
            "kv_heads": model.kv_heads,
            "head_size": model.head_size,
            "scale": float(model.attention_scale(index)),
            "window": min(model.window(index), 1 << 24),  # the operator's limit, far beyond any cache
            "rotary_pairs": len(model.rotary.frequencies) if model.rotary else 0,
            **(self.norm_attributes() if model.qk_norm else {}),
        }
        inputs = [qkv.values, self.positions, self.slots, self.cache, self.live, self.rotation, *norms]
        return self.node("Attention", f"{layer}.attention", inputs, self.live, model.qkv_widths[0], attributes)

    def node(
        self, operator: str, name: str, inputs: list[Any], live: gs.Variable, width: int, attributes: dict[str, Any]
    ) -> _Rows:
        output = gs.Variable(f"{name}.output", np.float32, ("rows" if live is self.live else "logit_rows", width))
        self.members.append(Member(operator, attributes, inputs, output))
        return _Rows(output, live)

    def input(self, name: str, *shape: int | str, dtype: Any = np.int32) -> gs.Variable:
        variable = gs.Variable(name, dtype, shape)
        self.graph.inputs.append(variable)
        return variable

    def norm_attributes(self) -> dict[str, Any]:
        return {"norm": self.model.norm, "epsilon": float(self.model.norm_epsilon)}

    def pair(self, module: str | None) -> list[gs.Constant | None]:
        return [self.weights(module, "weight"), self.weights(module, "bias")]

    def columns(self, module: str) -> list[gs.Constant | None]:
        return [self.weights(module, "column_scale"), self.weights(module, "column_offset")]

    def weights(self, module: str | None, part: str) -> gs.Constant | None:
        """A reference into the weights file, or None where the model has no such tensor."""
        name = f"{module}.{part}"
        if name in self.tensors and name not in self.constants:
            stored = self.tensors[name]
            is_vector = stored.encoding == VECTOR
            proto = onnx.TensorProto(
                name=name,
                dims=stored.shape if is_vector else [stored.length],
                data_type=onnx.TensorProto.FLOAT if is_vector else onnx.TensorProto.UINT8,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            for key, value in ("location", WEIGHTS_FILE), ("offset", stored.offset), ("length", stored.length):
                proto.external_data.add(key=key, value=str(value))
            self.constants[name] = gs.Constant(name, LazyValues(proto), data_location=onnx.TensorProto.EXTERNAL)
        return self.constants.get(name)
