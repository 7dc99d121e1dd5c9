"""Exporting Core ML folders and driving them through the replay."""

import stillshape
from stillshape.folder import open_folder
from stillshape.graph_tools.coreml.library import coremltools
from stillshape.pipelines.engines.coreml_replay import open_engine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment

LENGTH = 100  # one whole chunk, and less than another


def export(checkpoint, out, precision="float32", length=LENGTH):
    return open_folder(stillshape.export(checkpoint, out, form="coreml", precision=precision, sequence_length=length))


def replay(folder, slots=None):
    return open_engine(folder, EngineSettings(folder.manifest.details["sequence_length"], threads=1, slots=slots))


def last_logits(folder, token_ids, rows):
    """The earlier tokens go in chunks, and the last `rows` - 1 by decode steps."""
    return replay(folder).step([Segment(0, 0, token_ids, rows)])


def greedy(folder, prompt, count, masked=()):
    engine, tokens, start = replay(folder), list(prompt), 0
    for _ in range(count):
        (logits,) = engine.step([Segment(0, start, tokens[start:], 1)])
        logits[list(masked)] = float("-inf")
        start = len(tokens)
        tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def package_bytes(folder):
    return sum(path.stat().st_size for path in (folder.path / "model.mlpackage").rglob("*") if path.is_file())


def load_program(folder):
    """The saved program, as coremltools itself reads it."""
    model = coremltools().models.MLModel(str(folder.path / "model.mlpackage"), skip_model_load=True)
    spec = model.get_spec()
    return coremltools("converters.mil.frontend.milproto.load").load(spec, spec.specificationVersion, model.weights_dir)
