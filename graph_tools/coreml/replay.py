"""Running a saved package without Apple's runtime, operator by operator.

Each operator computes in float32, and its result is rounded to the type that the package states. So float16 overflows
and rounds as it must anywhere. What Apple's hardware does inside an operator is not modelled.
"""

from typing import Any, NamedTuple

import numpy as np

from stillshape.arrays import Array
from stillshape.graph_tools.coreml.layout import DECODE, PREFILL
from stillshape.graph_tools.coreml.operators import MOVES, OPERATORS
from stillshape.graph_tools.coreml.package import Package
from stillshape.graph_tools.ports import Port

State = dict[str, Array]  # float16 values, held as float32 because numpy computes slowly in float16


class _Step(NamedTuple):
    kind: str
    arguments: dict[str, list[str]]  # parameter -> names of values
    result: str
    result_type: Port
    last_uses: list[str]


class Replay:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._constants: dict[object, Any] = {}  # by where they are stored, so that the functions share them
        with package.reporting_damage(), np.errstate(all="ignore"):
            self._functions = {name: self._prepare(name) for name in (PREFILL, DECODE)}
            self._signatures = {name: (package.inputs(name), package.outputs(name)) for name in self._functions}

    def new_state(self) -> State:
        with self._package.reporting_damage():
            return {name: np.zeros(state.shape, np.float32) for name, state in self._package.states.items()}

    def copy_state(self, source: State, target: State) -> None:
        target.update(source)  # a write replaces a state's array and never changes it

    def predict(self, function: str, inputs: dict[str, Array], state: State) -> dict[str, Array]:
        (constants, steps), (expected, outputs) = self._functions[function], self._signatures[function]
        values = constants | inputs
        with self._package.reporting_damage(), np.errstate(all="ignore"):
            if {name: (value.dtype.name, value.shape) for name, value in inputs.items()} != expected:
                raise ValueError(f"{function} takes {expected}")
            for step in steps:
                if step.kind == "write_state":
                    state[step.arguments["input"][0]] = values[step.arguments["data"][0]]
                elif step.kind == "read_state":
                    values[step.result] = state[step.arguments["input"][0]]
                else:
                    values[step.result] = _evaluate(step, values)
                for name in step.last_uses:
                    del values[name]
            return {name: values[name] for name in outputs}

    def _prepare(self, function: str) -> tuple[dict[str, Any], list[_Step]]:
        constants: dict[str, Any] = {}
        steps = []
        for operation in self._package.operations(function):
            step = self._read_step(operation)
            if step.kind == "const" or step.kind.startswith("constexpr_"):
                constants[step.result] = self._read_constant(operation, step)
            else:
                steps.append(step)
        last_reader = {name: step for step in steps for names in step.arguments.values() for name in names}
        for name in {step.result for step in steps} & set(last_reader) - set(self._package.outputs(function)):
            last_reader[name].last_uses.append(name)
        return constants, steps

    def _read_step(self, operation: Any) -> _Step:
        arguments = {key: [binding.name for binding in bound.arguments] for key, bound in operation.inputs.items()}
        if operation.type == "write_state":
            return _Step(operation.type, arguments, "", Port("", ()), [])
        (result,) = operation.outputs
        return _Step(operation.type, arguments, result.name, self._package.tensor_type(result.type), [])

    def _read_constant(self, operation: Any, step: _Step) -> Any:
        if step.kind == "const":
            stored = {"val": operation.attributes["val"]}
        else:
            stored = {key: operation.inputs[key].arguments[0].value for key in sorted(operation.inputs)}
        identity = step.result_type, *(value.SerializeToString() for value in stored.values())
        if identity not in self._constants:
            parts = {key: self._package.read(value) for key, value in stored.items()}
            value = parts["val"] if step.kind == "const" else _conform(step, OPERATORS[step.kind](**parts))
            self._constants[identity] = value
        return self._constants[identity]


def _evaluate(step: _Step, values: dict[str, Any]) -> Array:
    arguments = {
        key: [values[name] for name in names] if key == "values" else values[names[0]]
        for key, names in step.arguments.items()
    }
    return _conform(step, OPERATORS[step.kind](**arguments))


def _conform(step: _Step, result: Array) -> Array:
    dtype, shape = step.result_type
    if result.shape != shape:
        raise ValueError(f"{step.result} has shape {result.shape}, and the package states {shape}")
    if dtype != "float16":
        return result.astype(dtype, copy=False)
    return result if step.kind in MOVES else result.astype(np.float16).astype(np.float32)
