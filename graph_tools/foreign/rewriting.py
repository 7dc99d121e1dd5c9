"""`stillshape.rewrite`: anyone's with-past ONNX decoder in, a portable folder out, checked against the original."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs

from stillshape.console import notice
from stillshape.errors import StillshapeError, check_integer
from stillshape.folder import Manifest, is_model_folder, write_manifest
from stillshape.graph_tools.checkpoint.generation_config import write_generation_config
from stillshape.graph_tools.checkpoint.tokenizer_files import write_tokenizer
from stillshape.graph_tools.foreign.onnx_export import (
    OnnxExport,
    check_fits,
    head_size,
    max_positions,
    open_export,
    sliding_window,
)
from stillshape.graph_tools.foreign.original import Original
from stillshape.graph_tools.foreign.precision import precision_of
from stillshape.graph_tools.foreign.self_check import Mismatch, SelfCheck
from stillshape.graph_tools.onnx_files.reading import read_graph, reporting_graph_errors, serialize_in_place
from stillshape.graph_tools.onnx_files.saving import ExternalDataFile, save
from stillshape.graph_tools.onnx_files.static_graph import (
    DECODE_FILE,
    DEFAULT_SEQUENCE_LENGTH,
    PREFILL_FILE,
    Lengths,
    PortableGraph,
    default_chunk_length,
)
from stillshape.graph_tools.passes.cache_branch import drop_cache_branch
from stillshape.graph_tools.passes.cache_outputs import trim_cache_outputs
from stillshape.graph_tools.passes.editing import Change, as_constant
from stillshape.graph_tools.passes.float_activations import unround_activations
from stillshape.graph_tools.passes.fused_attention import expand_fused_attention, rotary_table_shape
from stillshape.graph_tools.passes.genai_options import declare_head_size, keep_short_rotation, restore_all_logits
from stillshape.graph_tools.passes.interface import read_interface
from stillshape.graph_tools.passes.outer_products import multiply_outer_products
from stillshape.graph_tools.passes.position_offsets import inject_positions
from stillshape.graph_tools.passes.sparseml_inputs import adopt_sparseml_inputs
from stillshape.graph_tools.passes.static_shapes import fix_shapes
from stillshape.graph_tools.source import ModelPath, find_source
from stillshape.graph_tools.source_kinds import check_length
from stillshape.publishing import publishing
from stillshape.resources import using_threads

Report = Callable[[str], None]

_SHARED_SCALES = (
    "it is dynamically quantized, with one scale for all the tokens of a step, so they and the padding would change "
    "each other's results. The float export with precision int8 has no such limit"
)

# These are reported only where they change something.
_FOR_ONE_EXPORTER = (adopt_sparseml_inputs, keep_short_rotation, restore_all_logits, expand_fused_attention)
PASSES: list[Callable[[gs.Graph], Change]] = [
    drop_cache_branch,
    *_FOR_ONE_EXPORTER,
    inject_positions,
    multiply_outer_products,
    trim_cache_outputs,
]


def rewrite(
    model: ModelPath,
    out: ModelPath,
    sequence_length: int,
    *,
    chunk_length: int | None = None,
    batch_size: int = 1,
    num_threads: int | None = None,
) -> Path:
    """Make the ONNX decoder in the folder or hub repository `model` static and padding-aware, in the folder `out`.

    What each pass changed goes to standard error. Nothing is written unless the result computes what the original does.
    """
    with using_threads(num_threads):
        return rewrite_reporting(model, out, sequence_length, chunk_length, batch_size, notice)


def rewrite_reporting(
    model: ModelPath, out: ModelPath, sequence_length: int, chunk_length: int | None, batch_size: int, report: Report
) -> Path:
    length, batch = check_integer("sequence_length", sequence_length, 2), check_integer("batch_size", batch_size)
    chunk = None if chunk_length is None else Lengths(length, check_integer("chunk_length", chunk_length)).tokens
    source, destination = find_source(model), Path(out).expanduser()
    origin = source.fetch(onnx=True)
    if is_model_folder(origin):
        raise StillshapeError(f"{origin} is already converted. Rewrite the original export.")
    export = open_export(origin)
    with publishing(destination, source.local_paths()) as folder:
        write_rewritten(export, source.name, folder, length, chunk, batch, report)
    return destination


def write_rewritten(
    export: OnnxExport,
    name: str,
    folder: Path,
    sequence_length: int | None,
    chunk_length: int | None = None,
    batch_size: int = 1,
    report: Report = lambda line: None,
) -> None:
    check_fits(export.config, sequence_length or 1)
    report(f"read {export.graph.parent.name}/{export.graph.name}")
    graph = read_graph(export.graph)
    with reporting_graph_errors(export.graph):
        declare_head_size(graph, head_size(export.config))
        changes = [(apply, apply(graph)) for apply in PASSES]
        declared, limit = max_positions(export.config), position_limit(graph, export.config)
    for apply, change in changes:
        if apply not in _FOR_ONE_EXPORTER or change.count:
            report(f"{apply.__name__}: {change}")
    check_length(sequence_length or 1, limit)
    length = sequence_length or min(limit, DEFAULT_SEQUENCE_LENGTH)
    lengths = Lengths(length, chunk_length or default_chunk_length(length), batch_size)
    shares_scales = any(node.op.startswith("DynamicQuantize") for node in graph.nodes)
    original = Original(export, unrounded=not shares_scales)
    read_interface(graph).logits.shape = [None, None, original.vocabulary]
    report(f"fix_shapes: {fix_shapes(graph, length, batch_size=batch_size)}")
    write_tokenizer(export.home, folder)
    write_generation_config(export.generation_config(), folder)
    save(graph, ExternalDataFile(folder), lengths)

    written = PortableGraph(folder / DECODE_FILE)
    check = SelfCheck(original, _unrounded(written) if original.was_unrounded else written)
    lengths = _run_self_check(check, lengths, chunk_length is not None, export.graph.name, shares_scales)
    (folder / PREFILL_FILE).write_bytes(written.bind(lengths))
    report(
        f"self-check: chunks of {lengths.tokens} and decode steps match the original under padding, "
        f"to {check.largest_error:.1g} of the largest value"
    )
    if (longest := min(limit, DEFAULT_SEQUENCE_LENGTH)) > length:  # the pipeline may bind a longer length later
        try:
            check.compare(Lengths(longest))
        except StillshapeError:
            limit = length
    if limit < declared:
        notice(f"{name} is limited to {limit} positions: it could not be shown to be right under padding beyond them")

    manifest = Manifest(
        form="portable",
        precision=precision_of(graph),
        source=name,
        vocabulary=original.vocabulary,
        max_positions=limit,
        sequence_length=sequence_length,
        end_token_ids=export.end_token_ids(original.vocabulary),
        details={},
    )
    write_manifest(folder, manifest)


def position_limit(graph: gs.Graph, config: dict[str, Any]) -> int:
    """Of a graph that has been through the passes."""
    tables = [rotary_table_shape(node.inputs[2])[0] for node in graph.nodes if _looks_up_rotation(node)]
    return min(limit for limit in (max_positions(config), sliding_window(config), *tables) if limit)


def _looks_up_rotation(node: gs.Node) -> bool:
    return bool(node.op == "RotaryEmbedding" and node.domain and len(node.inputs) == 4 and as_constant(node.inputs[2]))


def _unrounded(written: PortableGraph) -> PortableGraph:
    """The same graph with float activations, on the same weights."""
    unround_activations(graph := read_graph(written.path))
    (path := written.path.with_name("unrounded.onnx")).write_bytes(serialize_in_place(graph)[0])
    unrounded = PortableGraph(path)
    path.unlink()
    return unrounded


def _run_self_check(
    check: SelfCheck, lengths: Lengths, chunk_was_chosen: bool, name: str, shares_scales: bool
) -> Lengths:
    """Check one thing more at a time, so that a refusal names what fails. Returns the lengths that hold."""
    remedy = ""
    try:
        check.compare(Lengths(lengths.sequence_length))
        remedy = " It is right a token at a time: use a chunk length of 1."
        try:
            if lengths.tokens > 1:
                check.compare(dataclasses.replace(lengths, batch=1))
        except Mismatch:
            if chunk_was_chosen:
                raise
            cause = _SHARED_SCALES if shares_scales else "it was traced for one token at a time"
            notice(f"{name} will read prompts a token at a time, which is slow: {cause}")
            lengths = dataclasses.replace(lengths, tokens=1)
        remedy = " It is right for one sequence at a time: use a batch size of 1."
        if lengths.batch > 1:
            check.compare(lengths)
    except Mismatch as mismatch:
        cause = f"Made static, {mismatch}" if not (remedy and shares_scales) else f"The cause: {_SHARED_SCALES}."
        raise StillshapeError(f"The self-check refused {name}. {cause}{remedy}") from None
    return lengths
