"""The fused graph of a layout. Each row is one token with a slot and a position, so one graph runs every kind of step.

Its named dimensions are fixed when a session is made.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues

from stillshape.graph_tools.fused.chain import Member, chain
from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN, WEIGHTS_FILE, FusedLayout
from stillshape.graph_tools.weights.pack import VECTOR
from stillshape.patches import steps
from stillshape.patches.description import Rotary

_LONGEST_WINDOW = 1 << 24  # the operator's limit, far beyond any cache


class _Rows(NamedTuple):
    """A float tensor of [rows, width], and the count of its rows that are in use."""

    values: gs.Variable
    live: gs.Variable


def build_graph(layout: FusedLayout) -> bytes:
    """For running: all the steps in one node."""
    form = _FusedForm(layout)
    outputs = [form.logits, form.updated_cache]
    return _serialize(layout, [chain(form.members, form.updated_cache)], list(form.inputs.values()), outputs)


def build_graph_of_steps(layout: FusedLayout) -> bytes:
    """For reading: a named node for each step. The weights are inputs, so that the file is small and opens anywhere."""
    form = _FusedForm(layout)
    weights = {name: gs.Variable(name, stored.dtype, stored.shape) for name, stored in form.constants.items()}
    nodes = []
    for operator, name, attributes, inputs, output in form.members:
        operands = [gs.Variable.empty() if each is None else weights.get(each.name, each) for each in inputs]
        nodes.append(gs.Node(operator, name, attributes, operands, [output], domain=OPERATOR_DOMAIN))
    return _serialize(layout, nodes, [*form.inputs.values(), *weights.values()], [form.logits])


def _serialize(layout: FusedLayout, nodes: list[gs.Node], inputs: list[gs.Tensor], outputs: list[gs.Tensor]) -> bytes:
    graph = gs.Graph(nodes, inputs, outputs, name=layout.architecture.name, producer_name="stillshape")
    graph.ir_version = 10
    model = gs.export_onnx(graph)
    del model.opset_import[:]
    model.opset_import.extend([onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(OPERATOR_DOMAIN, 1)])
    return bytes(model.SerializeToString())


class _FusedForm:
    def __init__(self, layout: FusedLayout) -> None:
        self.model, self.tensors = layout.architecture, layout.tensors
        self.constants: dict[str, gs.Constant] = {}
        self.members: list[Member] = []
        self.inputs = {
            name: gs.Variable(name, np.dtype(dtype), shape) for name, (dtype, shape) in layout.inputs.items()
        }
        self.updated_cache = gs.Variable("updated_cache", np.uint8, layout.outputs["updated_cache"].shape)
        self.live, self.positions = self.inputs["live_rows"], self.inputs["positions"]
        self.attentions_left = list(steps.steps_of(self.model, steps.Attend))
        rotaries = dict.fromkeys(step.rotary for step in self.attentions_left if step.rotary)
        self.rotations = {rotary: self._rotation(f"rotary.{index}", rotary) for index, rotary in enumerate(rotaries)}
        self.picked: dict[str, _Rows] = {}
        x: Any = None
        for stage in steps.stages(self.model):
            x = steps.run(stage, self, x)
        self.logits = x.values
        self.logits.name = "logits"

    def lookup(self, step: steps.Lookup, residual: _Rows | None = None) -> _Rows:
        stored = self.tensors[f"{step.name}.weight"]
        (entries, width), ids = stored.shape, self.inputs["input_ids"] if step.by == "token" else self.positions
        table = self._weights(step.name, "weight")
        inputs = [ids, table, self.live, residual and residual.values, *self._columns(step.name)]
        attributes = {"entries": entries, "width": width, "encoding": stored.encoding, "scale": float(step.scale)}
        return self._add("Embedding", step.name, inputs, self.live, width, attributes)

    def norm(self, step: steps.Norm, x: _Rows, residual: _Rows | None = None) -> _Rows:
        inputs = [x.values, *self._pair(step.name), x.live, residual and self._wanted(residual).values]
        return self._add("Norm", step.name, inputs, x.live, self.model.hidden, self._norm_attributes())

    def linear(self, step: steps.Linear, x: _Rows, residual: _Rows | None = None) -> _Rows:
        x, stored = self._wanted(x), self.tensors[f"{step.matrix}.weight"]
        outputs, width = stored.shape
        inputs = [x.values, self._weights(step.matrix, "weight"), x.live, self._weights(step.name, "bias")]
        inputs += [residual and self._wanted(residual).values, *self._pair(step.norm)]
        inputs += [*self._columns(step.matrix), *self._pair(step.gate)]
        attributes = {"inputs": width, "outputs": outputs, "encoding": stored.encoding}
        attributes |= {"activation": step.activation or "none", **(self._norm_attributes() if step.norm else {})}
        if step.gate:
            attributes["gate_encoding"] = self.tensors[f"{step.gate}.weight"].encoding
        return self._add("Linear", step.name, inputs, x.live, outputs, attributes)

    def attend(self, step: steps.Attend, x: _Rows) -> _Rows:
        model = self.model
        self.attentions_left.remove(step)
        attributes = {
            "layer": step.cache,
            "heads": model.heads,
            "kv_heads": model.kv_heads,
            "head_size": model.head_size,
            "scale": step.scale,
            "window": min(step.window, _LONGEST_WINDOW),
            "rotary_pairs": len(step.rotary.frequencies) if step.rotary else 0,
            **(self._norm_attributes() if step.q_norm else {}),
        }
        inputs = [x.values, self.positions, self.inputs["slots"], self.inputs["cache"], self.live]
        inputs += [step.rotary and self.rotations[step.rotary], *self._pair(step.q_norm), *self._pair(step.k_norm)]
        return self._add("Attention", step.name, inputs, self.live, model.qkv_widths[0], attributes)

    def _wanted(self, x: _Rows) -> _Rows:
        """Once every cache is written, only the rows that need logits go further."""
        if self.attentions_left or x.live is not self.live:
            return x
        if (name := x.values.name) not in self.picked:
            inputs = [x.values, self.inputs["logit_indices"], live := self.inputs["live_logit_rows"]]
            self.picked[name] = self._add("Pick", f"{name}.picked", inputs, live, x.values.shape[1], {})
        return self.picked[name]

    def _rotation(self, name: str, rotary: Rotary) -> gs.Variable:
        frequencies = gs.Constant(f"{name}.frequencies", np.array(rotary.frequencies, np.float32))
        inputs, width = [self.positions, frequencies, self.live], 2 * len(rotary.frequencies)
        return self._add("Rotation", name, inputs, self.live, width, {"scale": float(rotary.scale)}).values

    def _add(
        self, operator: str, name: str, inputs: list[Any], live: gs.Variable, width: int, attributes: dict[str, Any]
    ) -> _Rows:
        output = gs.Variable(f"{name}.output", np.float32, ("rows" if live is self.live else "logit_rows", width))
        self.members.append(Member(operator, name, attributes, inputs, output))
        return _Rows(output, live)

    def _norm_attributes(self) -> dict[str, Any]:
        return {"norm": self.model.norm, "epsilon": float(self.model.norm_epsilon)}

    def _pair(self, module: str | None) -> list[gs.Constant | None]:
        return [self._weights(module, "weight"), self._weights(module, "bias")]

    def _columns(self, module: str) -> list[gs.Constant | None]:
        return [self._weights(module, "column_scale"), self._weights(module, "column_offset")]

    def _weights(self, module: str | None, part: str) -> gs.Constant | None:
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
