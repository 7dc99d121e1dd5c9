"""Writing the Core ML form of a checkpoint into a model folder."""

import shutil
from pathlib import Path
from typing import Any

from stillshape import __version__
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.coreml.calibration import measure_ranges
from stillshape.graph_tools.coreml.layout import PACKAGE, SOURCE_KEY, SPEC_FILE, WEIGHTS_FILE
from stillshape.graph_tools.coreml.library import coremltools, require_native_parts
from stillshape.graph_tools.coreml.program import build_program
from stillshape.graph_tools.coreml.weights import Weights
from stillshape.patches import record

PRECISIONS = ("float32", "float16", "int8", "int4")
DEFAULT_PRECISION = "float16"
_DEFAULT_LENGTH = 2048
_CHUNK = 64


def write(checkpoint: Checkpoint, folder: Path, precision: str, sequence_length: int | None) -> dict[str, Any]:
    if precision not in PRECISIONS:
        raise StillshapeError(f"The Core ML form has no {precision}. It is {', '.join(PRECISIONS)}.")
    require_native_parts()  # a missing extra is reported before any work
    length = sequence_length or min(checkpoint.architecture.max_positions, _DEFAULT_LENGTH)
    ranges = measure_ranges(checkpoint, folder)
    program, widened = build_program(Weights(checkpoint, precision, ranges), ranges, length, min(_CHUNK, length))
    metadata = {SOURCE_KEY: checkpoint.name, "stillshape.version": __version__, "stillshape.precision": precision}
    save_package(program, folder, metadata | {"stillshape.sequence_length": str(length)})
    checkpoint.reader.write_config(folder)
    if widened:
        notice(
            f"operators kept in float32 for their range: {', '.join(widened[:3])}"
            + (f" and {len(widened) - 3} more, which `stillshape inspect` lists" if len(widened) > 3 else "")
        )
    return {
        "architecture": record.to_json(checkpoint.architecture),
        "sequence_length": length,
        "float32_operators": widened,
    }


def save_package(program: Any, folder: Path, metadata: dict[str, str]) -> None:
    """Serializes the program as it is. `coremltools.convert` would add casts of its own, and copy the weights twice."""
    tools, weights = coremltools(), folder / "weights"
    weights.mkdir()
    try:
        spec = coremltools("converters.mil.backend.mil.load").load(
            program, str(weights), specification_version=tools.target.iOS18
        )
        spec.description.metadata.userDefined.update(metadata)
        # The package is made around an empty folder, so that the weights can be moved in and need no second copy.
        (empty := folder / "empty").mkdir()
        tools.utils.save_spec(spec, str(folder / PACKAGE), weights_dir=str(empty))
    except RuntimeError as error:  # from its native code
        raise StillshapeError(f"Cannot write the Core ML package: {error}.{_disk_note(folder)}") from error
    empty.rmdir()
    weights.replace((folder / WEIGHTS_FILE).parent)
    shutil.copymode(folder / WEIGHTS_FILE, folder / SPEC_FILE)  # it began as a temporary file, private to its owner


def _disk_note(folder: Path) -> str:
    return " The disk is full." if shutil.disk_usage(folder).free < 1 << 20 else ""
