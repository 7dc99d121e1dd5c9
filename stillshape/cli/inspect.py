import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import stillshape
from stillshape.cli import arguments
from stillshape.cli.printing import refuse_damaged
from stillshape.console import format_bytes


def inspect(
    model: arguments.Model,
    precision: arguments.Precision = None,
    sequence_length: arguments.SequenceLength = None,
    slots: arguments.Slots = None,
    graph: Annotated[
        Path | None, Option("--graph", help="Write an ONNX file with a node for each step, to view in Netron.")
    ] = None,
    as_json: arguments.Json = False,
) -> None:
    """Show a model's inputs, outputs, size and memory needed; for an ONNX export, what to run next."""
    report = stillshape.inspect(model, precision=precision, sequence_length=sequence_length, slots=slots)
    if graph:
        from stillshape.pipelines.commands.inspection import write_graph

        write_graph(model, precision, graph.expanduser())
    print(json.dumps(report, indent=2) if as_json else "\n".join(_lines(report)))
    refuse_damaged(report.get("damaged_files"))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for key, value in report.items():
        label = key.replace("_bytes", "").replace("_", " ")
        for line in _tensor_lines(value) if key in ("inputs", "outputs") else [_format(key, value)]:
            yield f"{label:<20}{line}"
            label = ""


def _format(key: str, value: Any) -> str:
    if key == "sparsity" and isinstance(value, float):
        return f"{value:.1%} of the layers' weights are zero"
    if key == "damaged_files" and value is None:
        return "not known: this export has no checksums"
    if isinstance(value, dict):
        inner = "_bytes" if "_bytes" in key else ""
        return ", ".join(f"{name}: {_format(inner, entry)}" for name, entry in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    if "_bytes" in key:
        return format_bytes(value)
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if key == "parameters" else str(value)


def _tensor_lines(tensors: list[dict[str, Any]]) -> list[str]:
    """Tensors that differ only in their layer's number share a line."""
    counts: dict[str, int] = {}
    for tensor in tensors:
        name = re.sub(r"\.\d+", ".N", tensor["name"])
        line = f"{name:<26}{tensor['dtype']} {tensor['shape']}"
        counts[line] = counts.get(line, 0) + 1
    return [f"{line} x {count}" if count > 1 else line for line, count in counts.items()]
