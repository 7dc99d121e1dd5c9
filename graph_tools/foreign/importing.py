"""Portable folders from models that Stillshape does not write itself: ONNX exports, and whatever optimum exports."""

import tempfile
from pathlib import Path

from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.files import read_json, write_json
from stillshape.folder import open_folder
from stillshape.graph_tools.foreign.liftable import lift_command
from stillshape.graph_tools.foreign.onnx_export import OnnxExport, check_fits, open_export
from stillshape.graph_tools.foreign.optimum_export import export_with_optimum
from stillshape.graph_tools.foreign.rewriting import write_rewritten
from stillshape.graph_tools.foreign.transformers_4 import old_rope_fields
from stillshape.graph_tools.portable.quantizing import write_quantized
from stillshape.graph_tools.portable.writer import check_precision
from stillshape.graph_tools.source_files import has_checkpoint


def write_imported(origin: Path, name: str, folder: Path, precision: str | None, sequence_length: int | None) -> None:
    """With no `precision`, the graph keeps its own."""
    check_precision(precision or "float32")
    # Inside `folder`, so that a killed conversion leaves nothing that the next one does not clear.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if has_checkpoint(origin):
            config = read_json(origin / "config.json")
            check_fits(config, sequence_length or 1)
            export_with_optimum(_for_transformers_4(origin, Path(scratch, "checkpoint")), Path(scratch, "onnx"))
            export = OnnxExport(open_export(Path(scratch, "onnx")).graph, origin, config)
        else:
            export = open_export(origin)
        (rewritten := Path(scratch, "rewritten")).mkdir()
        write_rewritten(export, name, rewritten, sequence_length)
        own = open_folder(rewritten).manifest.precision
        if precision not in (None, own):
            if own != "float32":
                raise StillshapeError(f"{name} is {own} already. For {precision}, give the original checkpoint.")
            (quantized := Path(scratch, "quantized")).mkdir()
            write_quantized(open_folder(rewritten), quantized, precision, on_kernels=False)
            rewritten = quantized
        if not has_checkpoint(origin) and (command := lift_command(origin, export.config)):
            notice(f"{name} runs faster with its weights lifted onto Stillshape's kernels: {command}")
        for path in list(rewritten.iterdir()):
            path.rename(folder / path.name)


def _for_transformers_4(checkpoint: Path, copy: Path) -> Path:
    copy.mkdir()
    config = read_json(checkpoint / "config.json")
    write_json(copy / "config.json", config | old_rope_fields(config))
    for file in checkpoint.iterdir():
        if file.name != "config.json":
            (copy / file.name).symlink_to(file)
    return copy
