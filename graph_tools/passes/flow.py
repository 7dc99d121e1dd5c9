"""Which tensors depend on which. A shape carries no values, so flow stops at Shape and Size."""

from collections.abc import Iterable, Iterator

import onnx_graphsurgeon as gs

SHAPE_READERS = ("Shape", "Size")


class Flow:
    """A snapshot of a graph's edges. Results are sets of tensor names."""

    def __init__(self, graph: gs.Graph) -> None:
        self._edges = [
            (node.op, set(_reads(node)), {tensor.name for tensor in node.outputs} - {""})
            for node in graph.toposort().nodes
        ]

    def after(self, sources: Iterable[gs.Tensor], barriers: Iterable[str] = ()) -> set[str]:
        """The sources, and all that is computed from their values without passing an operator in `barriers`."""
        reached, stops = {tensor.name for tensor in sources}, {*SHAPE_READERS, *barriers}
        for op, reads, writes in self._edges:
            if op not in stops and not reads.isdisjoint(reached):
                reached |= writes
        return reached

    def before(self, sinks: Iterable[gs.Tensor], barriers: Iterable[str] = ()) -> set[str]:
        """The sinks, and all whose values reach them without passing an operator in `barriers`."""
        reached, stops = {tensor.name for tensor in sinks}, {*SHAPE_READERS, *barriers}
        for op, reads, writes in reversed(self._edges):
            if op not in stops and not writes.isdisjoint(reached):
                reached |= reads
        return reached


def _reads(node: gs.Node) -> Iterator[str]:
    yield from (tensor.name for tensor in node.inputs if tensor.name)
    for value in node.attrs.values():
        if isinstance(value, gs.Graph):  # a branch reads tensors of the graph around it
            for inner in value.nodes:
                yield from _reads(inner)
