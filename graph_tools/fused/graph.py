"""The fused graph of a layout. Each row is one token with a slot and a position, so one graph runs every kind of step.

Its named dimensions are fixed when a session is made.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.ir.tensor import LazyValues

from stillshape.graph_tools.fused.chain import INPUT_PORTS, Member, chain
from stillshape.graph_tools.fused.layout import ASSISTANT_WEIGHTS, OPERATOR_DOMAIN, WEIGHTS_FILE, FusedLayout
from stillshape.graph_tools.weights.encodings import EVEN, FINE_INT8
from stillshape.graph_tools.weights.weights_file import VECTOR
from stillshape.patches import steps, wiring
from stillshape.patches.architecture import Architecture
from stillshape.patches.gemma4_assistant import seat_assistant
from stillshape.patches.layers import Rotary

_LONGEST_WINDOW = 1 << 24  # the operator's limit, far beyond any cache
_Inputs = dict[str, Any]  # tensors by port, and None where there is none


class _Rows(NamedTuple):
    """A float tensor of [rows, width], and the count of its rows that are in use."""

    values: gs.Variable
    live: gs.Variable


def build_graph(layout: FusedLayout) -> bytes:
    """For running: all the steps in one node. An assistant has none of its own: its steps join its model's."""
    if layout.architecture.assists:
        return b""
    graph = _Graph(layout)
    outputs = [*graph.results, graph.updated_cache]
    return _serialize(layout, [chain(graph.members, graph.updated_cache)], list(graph.inputs.values()), outputs)


def build_graph_of_steps(layout: FusedLayout) -> bytes:
    """For reading: a named node for each step. The weights are inputs, so that the file is small and opens anywhere."""
    graph = _Graph(layout)
    weights = {name: gs.Variable(name, stored.dtype, stored.shape) for name, stored in graph.constants.items()}
    nodes = []
    for operator, name, attributes, inputs, output in graph.members:
        given = [inputs.get(port) for port in INPUT_PORTS[operator].split()]
        operands = [gs.Variable.empty() if each is None else weights.get(each.name, each) for each in given]
        nodes.append(gs.Node(operator, name, attributes, operands, [output], domain=OPERATOR_DOMAIN))
    return _serialize(layout, nodes, [*graph.inputs.values(), *weights.values()], graph.results)


def _serialize(layout: FusedLayout, nodes: list[gs.Node], inputs: list[gs.Tensor], outputs: list[gs.Tensor]) -> bytes:
    graph = gs.Graph(nodes, inputs, outputs, name=layout.architecture.name, producer_name="stillshape")
    graph.ir_version = 10
    model = gs.export_onnx(graph)
    del model.opset_import[:]
    model.opset_import.extend([onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid(OPERATOR_DOMAIN, 1)])
    return bytes(model.SerializeToString())


class _Graph:
    """The model's steps, and then any draft's. Each list has its own counts of live rows, so a run takes just one."""

    def __init__(self, layout: FusedLayout) -> None:
        self.constants: dict[str, gs.Constant] = {}
        self.members: list[Member] = []
        self.results: list[gs.Variable] = []
        self.inputs = {
            name: gs.Variable(name, np.dtype(dtype), shape) for name, (dtype, shape) in layout.inputs.items()
        }
        self.updated_cache = gs.Variable("updated_cache", np.uint8, layout.outputs["updated_cache"].shape)
        cached = wiring.cached_steps(layout.architecture)
        self.places = {step.name: index for index, step in enumerate(cached)}
        self.places_by_layer = {step.cache: self.places[step.name] for step in cached if isinstance(step, steps.Attend)}
        if layout.architecture.output == "hidden":  # nothing is kept between steps, so each layer reuses one place
            self.places_by_layer = dict.fromkeys(self.places_by_layer, 0)
        self._add_model(layout)
        if layout.can_draft:
            self._add_draft(layout)

    def _add_model(self, layout: FusedLayout) -> None:
        first, *layers, last = stages = wiring.stages(model := layout.architecture)
        tail = ("output_indices", "live_output_rows") if layout.gives_hidden else ("logit_indices", "live_logit_rows")
        form = _FusedForm(self, layout, stages, "", "live_rows", tail)
        x = embedded = steps.run(first, form, None)
        for stage in layers:
            x = steps.run(stage, form, x, embedded)
        if layout.gives_hidden:
            x = form.wanted_rows(x)
            states = _Rows(x.values, self.inputs["live_hidden_rows"])
            self._give("hidden", steps.run(wiring.hidden_stage(model, last), form, states))
            x = form.pick(x, "logit_indices", "live_logit_rows")
        self._give(model.output, steps.run(last, form, x))

    def _add_draft(self, layout: FusedLayout) -> None:
        counts, model = ("live_draft_rows", ("logit_indices", "live_draft_logit_rows")), layout.architecture
        embedded = steps.run(wiring.stages(model)[0], _FusedForm(self, layout, [], "draft.", *counts), None)
        own = _seated(layout.assistant, model) if layout.assistant else layout
        *stages, last = wiring.stages(own.architecture) if layout.assistant else wiring.predictor_stages(model)
        form, x = _FusedForm(self, own, stages, "draft.", *counts), _Rows(self.inputs["given_hidden"], embedded.live)
        for stage in stages:
            x = steps.run(stage, form, x, embedded)
        self._give("draft_hidden", steps.run(wiring.hidden_stage(own.architecture, last), form, x))
        self._give("draft_logits", steps.run(last, form, x))

    def _give(self, name: str, rows: _Rows) -> None:
        rows.values.name = name
        self.results.append(rows.values)


def _seated(assistant: FusedLayout, model: Architecture) -> FusedLayout:
    return dataclasses.replace(assistant, architecture=seat_assistant(assistant.architecture, model))


class _FusedForm:
    """One list of steps. `scope` begins its results' names. `tail` names the rows that go past the last mixer."""

    def __init__(
        self,
        graph: _Graph,
        layout: FusedLayout,
        stages: list[steps.Stage],
        scope: str,
        live: str,
        tail: tuple[str, str],
    ) -> None:
        self.model, self.tensors, self.keeps_codes = layout.architecture, layout.tensors, layout.keeps_codes
        self.constants, self.members, self.inputs = graph.constants, graph.members, graph.inputs
        self.places, self.places_by_layer, self.scope, self.tail = graph.places, graph.places_by_layer, scope, tail
        self.live, self.positions = self.inputs[live], self.inputs["positions"]
        listed = list(itertools.chain(*stages))
        attentions = [step for step in listed if isinstance(step, steps.Attend | steps.AttendLatent)]
        self.mixers_left = {step.name for step in listed if step in attentions or step.name in self.places}
        rotaries = dict.fromkeys(step.attention.rotary for step in attentions if step.attention.rotary)
        self.rotations = {rotary: self._rotation(f"rotary.{index}", rotary) for index, rotary in enumerate(rotaries)}
        self.picked: dict[str, _Rows] = {}

    def lookup(self, step: steps.Lookup, residual: _Rows | None = None) -> _Rows:
        stored = self.tensors[f"{step.name}.weight"]
        by = {"token": "input_ids", "position": "position_ids", "type": "token_types"}[step.by]
        (entries, width), ids = stored.shape, self.inputs.get(by, self.positions)
        inputs = {"ids": ids, "weights": self._weights(step.name, "weight"), "residual": residual and residual.values}
        attributes = {"entries": entries, "width": width, "encoding": stored.encoding, "scale": float(step.scale)}
        return self._add("Embedding", step.name, inputs | self._columns(step.name), self.live, width, attributes)

    def norm(self, step: steps.Norm, **operands: _Rows) -> _Rows:
        inputs, live = self._wanted(operands)
        inputs |= self._pair(step.name) | {"scale": self._weights(step.scale, "weight")}
        return self._add("Norm", step.name, inputs, live, inputs["x"].shape[1], self._norm_attributes(step.epsilon))

    def join(self, step: steps.Join, **operands: _Rows) -> _Rows:
        inputs, live = self._wanted(operands)
        return self._add("Join", step.name, inputs, live, sum(each.shape[1] for each in inputs.values()), {})

    def linear(self, step: steps.Linear, **operands: _Rows) -> _Rows:
        (inputs, live), stored = self._wanted(operands), self.tensors[f"{step.matrix}.weight"]
        outputs, width = stored.shape
        inputs |= {"weights": self._weights(step.matrix, "weight"), "bias": self._weights(step.name, "bias")}
        inputs |= {"gate": self._weights(step.gate, "weight"), "gate_bias": self._weights(step.gate, "bias")}
        inputs |= self._pair(step.norm, "norm_") | self._columns(step.matrix)
        inputs["column_order"] = self._weights(step.matrix, "column_order")
        attributes: dict[str, Any] = {
            "inputs": width,
            "outputs": outputs,
            "limit": float(step.limit),
            **self._parts(step),
        }
        attributes |= {
            "activation": step.activation or "none",
            **(self._norm_attributes(step.epsilon) if step.norm else {}),
        }
        if step.name == "head" and not stored.parts:
            inputs |= {port: self.inputs[port] for port in ("panels", "live_panels")}
        if step.heads > 1:
            attributes["heads"] = step.heads
        if step.gate:
            attributes["gate_encoding"] = self._encoding(step, self.tensors[f"{step.gate}.weight"].encoding)
        if step.times:
            attributes["times_width"] = inputs["times"].shape[1]
        return self._add("Linear", step.name, inputs, live, outputs, attributes)

    def _parts(self, step: steps.Linear) -> dict[str, Any]:
        """The attributes that give its matrix's encodings."""
        stored = self.tensors[f"{step.matrix}.weight"]
        attributes: dict[str, Any] = {"encoding": self._encoding(step, stored.encodings[0])}
        start = 0
        for index, ((_, rows), (encoding, _)) in enumerate(itertools.pairwise(stored.parts or ()), 1):
            attributes |= {
                f"encoding.{index}": self._encoding(step, encoding),
                f"start.{index}": (start := start + rows),
            }
            attributes["parts"] = index + 1
        return attributes

    def _encoding(self, step: steps.Linear, stored: str) -> str:
        """Kept codes have no column scales to even their inputs out. At 8 bits the inputs' error would then lead."""
        is_fine = stored == EVEN[8].name and self.keeps_codes and f"{step.matrix}.column_scale" not in self.tensors
        return FINE_INT8 if is_fine else stored

    def experts(self, step: steps.Experts, **operands: _Rows) -> _Rows:
        (inputs, live), mixture = self._wanted(operands), step.mixture
        attributes = {
            "experts": mixture.experts,
            "chosen": mixture.chosen,
            "scoring": mixture.scoring,
            "renormalized": int(mixture.renormalized),
            "scale": float(mixture.scale),
            "share_epsilon": float(mixture.share_epsilon),
            "groups": mixture.groups,
            "chosen_groups": mixture.chosen_groups,
            "inputs": (width := inputs["x"].shape[1]),
            "width": mixture.width,
            "activation": step.activation,
            "limit": float(mixture.swiglu_limit or 0),
            **(self._norm_attributes() if step.norm else {}),
        }
        for role in steps.EXPERT_ROLES if step.gated else ("up", "down"):
            stack = f"{step.name}.{role}"
            attributes[f"{role}_encoding"] = self.tensors[f"{stack}.weight"].encoding
            inputs[role] = self._weights(stack, "weight")
            inputs |= {f"{role}_{part}": self._weights(stack, part) for part in ("bias", "column_scale")}
        inputs |= {part: self._weights(step.name, part) for part in ("choice_bias", "expert_scale")}
        inputs |= self._pair(step.norm, "norm_")
        return self._add("Experts", step.name, inputs, live, width, attributes)

    def attend(self, step: steps.Attend, x: _Rows, gates: _Rows | None = None) -> _Rows:
        attention = step.attention
        attributes = {
            "place": self.places_by_layer[step.cache],
            "heads": attention.heads,
            "kv_heads": attention.kv_heads,
            "head_size": attention.head_size,
            "scale": float(attention.scale),
            "window": min(attention.window, _LONGEST_WINDOW),
            "rotary_pairs": len(attention.rotary.frequencies) if attention.rotary else 0,
            "growth": float(attention.growth),
            "growth_period": attention.growth_period,
            "soft_cap": float(attention.soft_cap),
            "reads_only": int(attention.keys_of is not None),
            "norms_all_heads": int(attention.qk_norm == "all_heads"),
            **(self._norm_attributes() if step.q_norm else {}),
            **({"whole_text": 1, "reach": attention.reach or 1} if attention.both_ways else {}),
        }
        inputs = self._pair(step.q_norm, "q_norm_") | self._pair(step.k_norm, "k_norm_")
        inputs |= {"v_norm_weight": self._weights(step.v_norm, "weight"), "sinks": self._weights(step.name, "sinks")}
        inputs["distance_biases"] = self._weights(step.name, "distance_biases")
        inputs |= {"page_table": self.inputs["page_table"], "gates": gates and gates.values}
        inputs["rotation"] = attention.rotary and self.rotations[attention.rotary]
        return self._mix("Attention", step.name, x, inputs, attention.widths[0], attributes)

    def attend_latent(self, step: steps.AttendLatent, x: _Rows, turning: _Rows, latents: _Rows) -> _Rows:
        attention = step.attention
        attributes = {
            "place": self.places[step.name],
            "heads": attention.heads,
            "kv_heads": 1,
            "head_size": attention.turning + attention.latent,
            "latent": attention.latent,
            "scale": float(attention.scale),
            "rotary_pairs": len(attention.rotary.frequencies),
            **self._norm_attributes(attention.epsilon),
        }
        inputs = self._pair(step.norm, "k_norm_") | {"turning": turning.values, "latents": latents.values}
        inputs |= {"page_table": self.inputs["page_table"], "rotation": self.rotations[attention.rotary]}
        return self._mix("Attention", step.name, x, inputs, attention.heads * attention.latent, attributes)

    def short_conv(self, step: steps.ShortConv, x: _Rows) -> _Rows:
        attributes = {"place": self.places[step.name], "taps": step.taps, "activation": step.activation or "none"}
        return self._mix("ShortConv", step.name, x, self._pair(step.name), step.width, attributes)

    def scan(self, step: steps.Scan, x: _Rows, gates: _Rows, rates: _Rows) -> _Rows:
        settings = ("rule", "heads", "key_heads", "key_size", "value_size", "norm_width")
        attributes = {name: getattr(step.recurrence, name) for name in settings}
        attributes |= {"place": self.places[step.name], "epsilon": float(step.recurrence.epsilon)}
        inputs = {part: self._weights(step.name, part) for part in ("step_bias", "log_rate", "skip")}
        inputs |= {"gate": gates.values, "rates": rates.values, "committed": self.inputs["committed"]}
        inputs["norm_weight"] = self._weights(step.name, "gains")
        return self._mix("Scan", step.name, x, inputs, step.recurrence.widths[-1], attributes)

    def _mix(
        self, operator: str, name: str, x: _Rows, inputs: _Inputs, width: int, attributes: dict[str, Any]
    ) -> _Rows:
        """A step that uses the cache."""
        self.mixers_left.remove(name)
        shared = {port: self.inputs[port] for port in ("positions", "slots", "cache", "places")}
        return self._add(operator, name, {"x": x.values, **shared, **inputs}, self.live, width, attributes)

    def _wanted(self, operands: dict[str, _Rows]) -> tuple[_Inputs, gs.Variable]:
        """Once every cache is written, only the rows that need an output go further. Also returns their count."""
        if not self.mixers_left:
            operands = {role: self.wanted_rows(rows) for role, rows in operands.items()}
        return {role: rows.values for role, rows in operands.items()}, operands["x"].live

    def wanted_rows(self, x: _Rows) -> _Rows:
        return self.pick(x, *self.tail) if x.live is self.live else x

    def pick(self, x: _Rows, indices: str, count: str) -> _Rows:
        if (name := x.values.name.removeprefix(self.scope)) not in self.picked:
            inputs = {"x": x.values, "rows": self.inputs[indices]}
            self.picked[name] = self._add("Pick", f"{name}.picked", inputs, self.inputs[count], x.values.shape[1], {})
        return self.picked[name]

    def _rotation(self, name: str, rotary: Rotary) -> gs.Variable:
        own = gs.Constant(f"{self.scope}{name}.frequencies", np.array(rotary.frequencies, np.float32))
        frequencies = self.inputs.get("frequencies", own)  # LongRoPE's are chosen at load
        inputs, width = {"positions": self.positions, "frequencies": frequencies}, 2 * len(rotary.frequencies)
        # An assistant's row lies at the model's last key, and turns as the token after it.
        attributes = {"scale": float(rotary.scale), "offset": int(bool(self.model.assists))}
        return self._add("Rotation", name, inputs, self.live, width, attributes).values

    def _add(
        self, operator: str, name: str, inputs: _Inputs, live: gs.Variable, width: int, attributes: dict[str, Any]
    ) -> _Rows:
        name, rows = self.scope + name, "logit_rows" if live.name.endswith("logit_rows") else "rows"
        output = gs.Variable(f"{name}.output", np.float32, (rows, width))
        given = {port: tensor for port, tensor in inputs.items() if tensor is not None} | {"live": live}
        self.members.append(Member(operator, name, attributes, given, output))
        return _Rows(output, live)

    def _norm_attributes(self, epsilon: float | None = None) -> dict[str, Any]:
        return {"norm": self.model.norm, "epsilon": float(self.model.norm_epsilon if epsilon is None else epsilon)}

    def _pair(self, module: str | None, prefix: str = "") -> _Inputs:
        return {prefix + part: self._weights(module, part) for part in ("weight", "bias")}

    def _columns(self, module: str) -> _Inputs:
        return {part: self._weights(module, part) for part in ("column_scale", "column_offset")}

    def _weights(self, module: str | None, part: str) -> gs.Constant | None:
        """A reference into the weights file, or None where the model has no such tensor."""
        stored = self.tensors.get(name := f"{module}.{part}")
        name, file = (f"assistant.{name}", ASSISTANT_WEIGHTS) if self.model.assists else (name, WEIGHTS_FILE)
        if stored and name not in self.constants:
            is_vector = stored.encoding == VECTOR
            proto = onnx.TensorProto(
                name=name,
                dims=stored.shape if is_vector else [stored.length],
                data_type=onnx.TensorProto.FLOAT if is_vector else onnx.TensorProto.UINT8,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            for key, value in ("location", file), ("offset", stored.offset), ("length", stored.length):
                proto.external_data.add(key=key, value=str(value))
            self.constants[name] = gs.Constant(name, LazyValues(proto), data_location=onnx.TensorProto.EXTERNAL)
        return self.constants.get(name)
