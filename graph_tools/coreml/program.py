"""Building the MIL program: two functions over one set of weights, with a float type chosen for each operator."""

import hashlib
import threading
from typing import Any

import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.coreml.decoder import Decoder, Value
from stillshape.graph_tools.coreml.layout import DECODE, LOGITS, input_ports
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.graph_tools.coreml.operators import MOVES
from stillshape.graph_tools.coreml.ranges import Ranges
from stillshape.graph_tools.coreml.weights import Weights, matrix_name

_NUMPY_TYPES = {"fp16": np.float16, "fp32": np.float32}
_BUILDER = threading.Lock()  # MIL keeps the function under construction in a global


def build_program(weights: Weights, ranges: Ranges, length: int, chunk: int) -> tuple[Any, list[str]]:
    """The program, and the operators that are float32 only because of their range."""
    mil = coremltools("converters.mil.mil")
    decoder = Decoder(weights.checkpoint, length, ranges, all_float32=weights.precision == "float32")
    program = mil.Program()
    for name, ports in input_ports(chunk).items():
        inputs = {key: mil.Builder.placeholder(port.shape, mil.types.int32) for key, port in ports.items()}
        for state, shape in decoder.states().items():
            inputs[state] = mil.Builder.state_tensor_placeholder(shape, mil.types.fp16)
        with _BUILDER, mil.Function(inputs, opset_version=coremltools().target.iOS18) as function:
            graph = _FunctionGraph(function.inputs, weights, ranges)
            function.set_outputs([graph.finish(decoder.emit(graph, function.inputs))])
        program.add_function(name, function)
    program.default_function_name, program.export_as_multifunction = DECODE, True
    return program, graph.widened


class _FunctionGraph:
    def __init__(self, inputs: dict[str, Value], weights: Weights, ranges: Ranges) -> None:
        self._mil = coremltools("converters.mil.mil")
        self._inputs, self._weights, self._ranges = inputs, weights, ranges
        self._too_wide: set[Value] = set()
        self._made: dict[str, Value] = {}  # constants and casts, which many operators share
        self.widened: list[str] = []

    def apply(self, kind: str, name: str, *, float32: bool = False, feeds: str = "", **arguments: Any) -> Value:
        if kind == "cast":
            return self._cast(arguments["x"], arguments["dtype"])
        operands = [item for value in arguments.values() for item in (value if isinstance(value, list) else [value])]
        floats = [operand for operand in operands if self._float_type(operand)]
        if kind in MOVES:
            dtype = "fp32" if any(self._float_type(operand) == "fp32" for operand in floats) else "fp16"
        else:
            dtype = "fp32" if float32 else self._choose(name, floats, feeds)
        return self._add(kind, name, **{key: self._convert(value, dtype) for key, value in arguments.items()})

    def linear(self, module: str, x: Value, *, feeds: str = "") -> Value:
        # The weights keep their own type, so a float32 operator does not make the package larger.
        weight, bias = self._matrix(module), self._constant(self._weights.matrix(module).bias)
        dtype = self._choose(module, [x], feeds, wide_weights=self._float_type(weight) == "fp32")
        return self._add("linear", module, x=self._cast(x, dtype), weight=weight, bias=bias)

    def look_up(self, module: str, indices: Value, rows: int) -> Value:
        matrix = self._weights.matrix(module)
        table = self._matrix(module) if rows == len(matrix.data) else self._constant(matrix.data[:rows])
        return self._add("gather", module, x=table, indices=indices, axis=0)

    def update_cache(self, state: str, keep: Value, fresh: Value) -> Value:
        old = self._add("read_state", f"{state}.old", input=self._inputs[state])
        merged = self._add("select", f"{state}.merged", cond=keep, a=old, b=fresh)
        return self._add("coreml_update_state", f"{state}.new", state=self._inputs[state], value=merged)

    def finish(self, logits: Value) -> Value:
        return self._add("identity", LOGITS, x=self._cast(logits, "fp32"))

    def _choose(self, name: str, operands: list[Value], feeds: str, *, wide_weights: bool = False) -> str:
        if self._weights.precision == "float32":
            return "fp32"
        wide_input = any(operand in self._too_wide for operand in operands if isinstance(operand, self._mil.Var))
        if wide_weights or wide_input or not self._ranges.fits(name) or self._ranges.too_coarse_for_softmax(feeds):
            self.widened.append(_identifier(name))
            return "fp32"
        return "fp16"

    def _add(self, kind: str, name: str, **arguments: Any) -> Value:
        result = getattr(self._mil.Builder, kind)(name=_identifier(name), **arguments)
        if not self._ranges.fits(name):
            self._too_wide.add(result)
        return result

    def _float_type(self, value: object) -> str | None:
        if isinstance(value, self._mil.Var):
            return {self._mil.types.fp16: "fp16", self._mil.types.fp32: "fp32"}.get(value.dtype)
        is_float = isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
        return "fp32" if is_float else None

    def _convert(self, value: Any, dtype: str) -> Any:
        if isinstance(value, list):
            return [self._convert(item, dtype) for item in value]
        if not self._float_type(value):
            return self._constant(value) if isinstance(value, np.ndarray) else value
        if isinstance(value, float):
            return _NUMPY_TYPES[dtype](value)
        return (
            self._constant(value.astype(_NUMPY_TYPES[dtype]))
            if isinstance(value, np.ndarray)
            else self._cast(value, dtype)
        )

    def _cast(self, x: Value, dtype: str) -> Value:
        if self._float_type(x) == dtype:
            return x
        name = f"{x.name}_as_{dtype}"
        if name not in self._made:
            self._made[name] = self._add("cast", name, x=x, dtype=dtype)
        return self._made[name]

    def _constant(self, value: Array, name: str = "") -> Value:
        """Constants of one name are stored once for the whole package. The default name follows the content."""
        name = (
            name
            or "constant_" + hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()[:24]
        )
        if name not in self._made:
            self._made[name] = self._add("const", name, val=value)
            self._made[name].op.weight_id = name
        return self._made[name]

    def _matrix(self, module: str) -> Value:
        name, matrix = matrix_name(self._weights.checkpoint, module), self._weights.matrix(module)
        if matrix.scale is None:
            return self._constant(matrix.data, name)
        if name not in self._made:
            data = matrix.data.view(self._mil.types.np_int4_dtype) if self._weights.precision == "int4" else matrix.data
            parts = {
                "data": self._constant(data, f"{name}.data"),
                "scale": self._constant(matrix.scale, f"{name}.scale"),
            }
            self._made[name] = self._add("constexpr_blockwise_shift_scale", name, **parts)
        return self._made[name]


def _identifier(name: str) -> str:
    return name.replace(".", "_")
