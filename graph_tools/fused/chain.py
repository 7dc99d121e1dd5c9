"""Joining operators into one Chain node, which kernels/operators/chain.c describes."""

from typing import Any, NamedTuple

import onnx_graphsurgeon as gs

from stillshape.graph_tools.fused.layout import OPERATOR_DOMAIN

_CACHE_PORTS = "x positions slots cache places"
INPUT_PORTS = {
    "Attention": f"{_CACHE_PORTS} page_table live rotation q_norm_weight q_norm_bias k_norm_weight "
    "k_norm_bias v_norm_weight sinks distance_biases gates turning latents",
    "Embedding": "ids weights live residual column_scale column_offset",
    "Experts": "x scores up down live gate residual norm_weight norm_bias gate_bias up_bias down_bias "
    "up_column_scale down_column_scale choice_bias expert_scale",
    "Join": "x more live",
    "Linear": "x weights live bias residual norm_weight norm_bias column_scale column_offset gate gate_bias times "
    "column_order panels live_panels",
    "Norm": "x weight bias live residual scale",
    "Pick": "x rows live",
    "Rotation": "positions frequencies live",
    "Scan": f"{_CACHE_PORTS} gate rates committed step_bias log_rate norm_weight skip live",
    "ShortConv": f"{_CACHE_PORTS} weight bias live",
}


class Member(NamedTuple):
    operator: str
    name: str
    attributes: dict[str, Any]
    inputs: dict[str, gs.Tensor]  # by port
    output: gs.Variable


def chain(members: list[Member], updated_cache: gs.Variable) -> gs.Node:
    """A result that no member reads keeps its name."""
    outputs, wires = _share_buffers(members, updated_cache)
    used = {tensor.name: tensor for member in members for tensor in member.inputs.values()}
    inputs = [tensor for name, tensor in used.items() if name not in wires]
    wires |= {tensor.name: wire for wire, tensor in enumerate(inputs, len(outputs))}
    attributes: dict[str, Any] = {"members": len(members), "outputs": len(outputs)}
    for index, member in enumerate(members):
        own = {"operator": member.operator, **member.attributes, "out.y": wires[member.output.name]}
        own |= {f"in.{port}": wires[tensor.name] for port, tensor in member.inputs.items()}
        if "cache" in member.inputs:
            own["out.cache"] = 0
        attributes |= {f"{index}.{name}": value for name, value in own.items()}
    return gs.Node("Chain", "decoder", attributes, inputs, outputs, domain=OPERATOR_DOMAIN)


def _share_buffers(members: list[Member], updated_cache: gs.Variable) -> tuple[list[gs.Variable], dict[str, int]]:
    """The node's outputs, and which of them holds each member's result. One is used again once nothing will read it."""
    last_use = {tensor.name: index for index, member in enumerate(members) for tensor in member.inputs.values()}
    outputs, busy_until, wires = [updated_cache], [len(members)], {}
    for index, (*_, result) in enumerate(members):
        free = (wire for wire, held in enumerate(outputs) if held.shape == result.shape and busy_until[wire] < index)
        wire = next(free, len(outputs)) if result.name in last_use else len(outputs)
        if wire == len(outputs):
            outputs.append(result)
            busy_until.append(0)
        wires[result.name], busy_until[wire] = wire, last_use.get(result.name, len(members))
    return outputs, wires
