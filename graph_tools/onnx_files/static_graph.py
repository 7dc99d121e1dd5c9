"""The files of a portable folder and the interface of its graphs. See docs/rewrite.md.

The two graphs differ only in the dimensions of their inputs and outputs. Inside, they compute every shape from those,
so other lengths are bound by editing those dimensions alone.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from stillshape.errors import StillshapeError
from stillshape.files import read_bytes, refuse_lfs_pointer
from stillshape.graph_tools.onnx_files import wire
from stillshape.graph_tools.onnx_files.wire import Message
from stillshape.graph_tools.ports import Port, Ports

DECODE_FILE = "decode.onnx"
PREFILL_FILE = "prefill.onnx"
WEIGHTS_FILE = "weights.bin"

INPUT_IDS, ATTENTION_MASK, POSITION_IDS, LOGITS = "input_ids", "attention_mask", "position_ids", "logits"
PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
CACHE_AXIS = 2  # of [batch, heads, positions, head size]

DEFAULT_SEQUENCE_LENGTH = 2048
_DEFAULT_CHUNK_LENGTH = 32
_ELEMENT_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "float16": 10}


def present_name(past: str) -> str:
    return past.replace("past_key_values", "present", 1)


def default_chunk_length(sequence_length: int) -> int:
    return max(min(_DEFAULT_CHUNK_LENGTH, sequence_length // 2), 1)


@dataclass(frozen=True)
class Lengths:
    sequence_length: int  # the past plus the new tokens
    tokens: int = 1
    batch: int = 1

    def __post_init__(self) -> None:
        if self.past < 1:
            raise StillshapeError(
                f"A sequence_length of {self.sequence_length} leaves no room for a cache beside a chunk of "
                f"{self.tokens}. It must be the longer of the two."
            )

    @property
    def past(self) -> int:
        return self.sequence_length - self.tokens

    def shape(self, name: str, declared: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of an input or output. Only sizes of the model itself are taken from `declared`."""
        if name == ATTENTION_MASK:
            return self.batch, self.sequence_length
        if name in (INPUT_IDS, POSITION_IDS):
            return self.batch, self.tokens
        if name == LOGITS:
            return self.batch, self.tokens, declared[-1]
        _, heads, _, head_size = declared
        return self.batch, heads, self.past if PAST.fullmatch(name) else self.tokens, head_size


class PortableGraph:
    """A graph file of a portable folder, checked against the weights beside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights = path.with_name(WEIGHTS_FILE)
        refuse_lfs_pointer(self.weights)
        self._model = Message.of(read_bytes(path))
        try:
            graph = self._model.child(wire.MODEL_GRAPH)
            self._inputs = dict(map(_read_port, graph.children(wire.GRAPH_INPUT)))
            self._outputs = dict(map(_read_port, graph.children(wire.GRAPH_OUTPUT)))
            imports = self._model.children(wire.MODEL_OPSET)
            self.opsets = {entry.child(1).text(): entry.child(2).integer() for entry in imports}  # by domain
            self.cache_names = [name for name in self._inputs if PAST.fullmatch(name)]
            batch, tokens = self._inputs[INPUT_IDS].shape
            self.lengths = Lengths(self._inputs[ATTENTION_MASK].shape[1], tokens, batch)
            self._check_interface()
            for tensor in graph.children(wire.GRAPH_INITIALIZER):
                self._check_stored(tensor)
        except (ValueError, LookupError) as error:
            raise StillshapeError(f"{path} is truncated or damaged ({error}). Export the model again.") from None

    def inputs(self, lengths: Lengths) -> Ports:
        return _resize(self._inputs, lengths)

    def outputs(self, lengths: Lengths) -> Ports:
        return _resize(self._outputs, lengths)

    def bind(self, lengths: Lengths) -> bytes:
        """The ONNX model at these lengths."""

        def declare(graph: bytes, number: int, ports: Ports) -> bytes:
            kept = Message.of(graph).edit(number, lambda _: b"")
            return kept + b"".join(wire.field(number, _encode_port(*entry)) for entry in ports.items())

        graph = declare(bytes(self._model.child(wire.MODEL_GRAPH)), wire.GRAPH_INPUT, self.inputs(lengths))
        graph = declare(graph, wire.GRAPH_OUTPUT, self.outputs(lengths))
        return self._model.edit(wire.MODEL_GRAPH, lambda _: wire.field(wire.MODEL_GRAPH, graph))

    def _check_interface(self) -> None:
        inputs = {INPUT_IDS, ATTENTION_MASK, POSITION_IDS, *self.cache_names}
        outputs = {LOGITS, *map(present_name, self.cache_names)}
        if not self.cache_names or inputs != set(self._inputs) or outputs != set(self._outputs):
            raise ValueError("its inputs and outputs are not those of a portable graph")
        if self._inputs != self.inputs(self.lengths) or self._outputs != self.outputs(self.lengths):
            raise ValueError("its dimensions disagree")

    def _check_stored(self, tensor: Message) -> None:
        entries = tensor.children(wire.TENSOR_EXTERNAL_DATA)
        if where := {entry.child(1).text(): entry.child(2).text() for entry in entries}:
            if where["location"] != WEIGHTS_FILE:
                raise ValueError(f"it names the file {where['location']!r}")
            if int(where["offset"]) + int(where["length"]) > self.weights.stat().st_size:
                raise StillshapeError(f"{self.weights} is truncated. Export the model again.")


def _resize(ports: Ports, lengths: Lengths) -> Ports:
    return {name: Port(port.dtype, lengths.shape(name, port.shape)) for name, port in ports.items()}


# A ValueInfoProto is {1: name, 2: {1: {1: element type, 2: {1: each dimension {1: its value}}}}}.
def _read_port(value: Message) -> tuple[str, Port]:
    dtype = {code: name for name, code in _ELEMENT_TYPES.items()}[value.child(2, 1, 1).integer()]
    shape = tuple(dimension.child(1).integer() for dimension in value.child(2, 1, 2).children(1))
    if not all(0 < size < 2**31 for size in shape):
        raise ValueError("a dimension is not fixed")
    return value.child(1).text(), Port(dtype, shape)


def _encode_port(name: str, port: Port) -> bytes:
    shape = b"".join(wire.field(1, wire.field(1, size)) for size in port.shape)
    tensor = wire.field(1, _ELEMENT_TYPES[port.dtype]) + wire.field(2, shape)
    return wire.field(1, name.encode()) + wire.field(2, wire.field(1, tensor))
