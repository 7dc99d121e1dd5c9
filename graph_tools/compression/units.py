"""The parts of a model that may each have bits of their own."""

import itertools
from typing import NamedTuple

from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.weights.encodings import Encoding
from stillshape.patches import steps, wiring

Parts = list[tuple[Encoding, range]]  # of a matrix: each encoding, and the rows that have it
Plan = dict[str, Parts]  # by module


class Unit(NamedTuple):
    """A matrix, or its queries, keys or values, or the same matrix of all a layer's experts."""

    modules: tuple[str, ...]
    rows: range
    width: int
    role: str  # the same in every layer

    @property
    def weights(self) -> int:
        return len(self.modules) * len(self.rows) * self.width

    def bytes_in(self, encoding: Encoding) -> int:
        return len(self.modules) * encoding.matrix_bytes(len(self.rows), self.width)


def whole_unit(checkpoint: Checkpoint, *modules: str) -> Unit:
    rows, width = checkpoint.shape(f"{modules[0]}.weight")
    role = steps.stack_name(modules[0]).split(".", 2)[-1] if modules[0].startswith("layers.") else modules[0]
    return Unit(modules, range(rows), width, role)


def layer_units(checkpoint: Checkpoint) -> list[list[Unit]]:
    """Each layer's matrices that may be compressed, in order of use."""
    return [_units_of(checkpoint, stage) for stage in wiring.stages(checkpoint.architecture)[1:-1]]


def _units_of(checkpoint: Checkpoint, stage: steps.Stage) -> list[Unit]:
    stacks: dict[str, list[str]] = {}
    for module in (module for step in steps.products(stage) if not step.exact for module in step.group):
        stacks.setdefault(steps.stack_name(module), []).append(module)
    attentions, units = {step.x: step.attention for step in stage if isinstance(step, steps.Attend)}, []
    for name, modules in stacks.items():
        whole = whole_unit(checkpoint, *modules)
        if name not in attentions:
            units.append(whole)
            continue
        edges = itertools.pairwise(itertools.accumulate(attentions[name].widths, initial=0))
        units += [whole._replace(rows=range(*rows), role=role) for rows, role in zip(edges, "qkv", strict=False)]
    return units


def plan_of(encodings: dict[Unit, Encoding]) -> Plan:
    """A matrix's units are in the order of their rows."""
    counts: dict[str, list[tuple[Encoding, int]]] = {}
    for unit, encoding in encodings.items():
        for module in unit.modules:
            counts.setdefault(module, []).append((encoding, len(unit.rows)))
    return {module: join_parts(parts) for module, parts in counts.items()}


def join_parts(counts: list[tuple[Encoding, int]]) -> Parts:
    """From counts of rows. Neighbours that have one encoding become one part."""
    joined, start = [], 0
    for encoding, run in itertools.groupby(counts, lambda part: part[0]):
        joined.append((encoding, range(start, start := start + sum(rows for _, rows in run))))
    return joined
