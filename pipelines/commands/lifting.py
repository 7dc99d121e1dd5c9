"""Lifting an ONNX export onto our kernels. It stands above the writers because it runs what they wrote."""

from dataclasses import dataclass

import numpy as np

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.foreign.onnx_export import OnnxExport, open_export
from stillshape.graph_tools.lifting.check import Decoded, check_weights, decode_original
from stillshape.graph_tools.lifting.reader import OnnxReader
from stillshape.graph_tools.source import Source
from stillshape.graph_tools.source_kinds import check_length
from stillshape.pipelines.commands.verification import ALLOWED_ERROR, relative_error
from stillshape.pipelines.engines import DEFAULT_ENGINE
from stillshape.pipelines.engines.protocol import Segment
from stillshape.pipelines.quality.scoring import opened, read_logits

_PROMPT_TOKENS = 8


@dataclass(frozen=True)
class Lifted:
    """An export's weights, which have been shown to compute what its graph does."""

    export: OnnxExport
    checkpoint: Checkpoint
    expected: Decoded


def lift(source: Source, sequence_length: int | None) -> Lifted:
    export = open_export(source.fetch(onnx=True))
    checkpoint = Checkpoint(export.graph.parent, source.name, OnnxReader(export))
    check_length(sequence_length or 1, limit := checkpoint.architecture.max_positions)
    expected = decode_original(export, limit, unrounded=True)
    error = check_weights(checkpoint, expected)
    notice(
        f"self-check: the weights of {export.graph.name}, as {checkpoint.architecture.name}, give its logits over "
        f"{len(expected.token_ids)} decode steps, to {error:.1g} of their range"
    )
    return Lifted(export, checkpoint, expected)


def check_written(lifted: Lifted, folder: ModelFolder) -> None:
    """Run a fused folder on the kernels: a prompt, and then decode steps."""
    expected, precision = lifted.expected, folder.manifest.precision
    ids, prompt = expected.token_ids, min(_PROMPT_TOKENS, len(expected.token_ids))
    with opened(folder, DEFAULT_ENGINE, len(ids)) as engine:
        parts = [read_logits(engine, ids[:prompt])]
        parts += [engine.step([Segment(0, at, ids[at : at + 1], 1)]).copy() for at in range(prompt, len(ids))]
    logits = np.concatenate(parts)
    error = relative_error(logits, expected.logits)
    allowed = max(ALLOWED_ERROR[precision], ALLOWED_ERROR[expected.precision])
    if not error <= allowed:
        raise StillshapeError(
            f"The self-check refused to lift {lifted.checkpoint.name}. In {precision} its logits have a relative error "
            f"of {error:.2g} against the graph's, and rounding explains {allowed:g}. Give a higher precision."
        )
    if expected.was_unrounded:
        as_it_is = decode_original(lifted.export, len(ids), unrounded=False)
        notice(
            f"{lifted.export.graph.name} rounds its activations, and the kernels do so in their own way, so close "
            f"choices may change. Against the same weights in float, the graph's relative error is "
            f"{relative_error(as_it_is.logits, expected.logits):.2g} and this model's is {error:.2g}"
        )
