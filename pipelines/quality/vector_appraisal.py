"""Saying what the export of an embedder or a reranker lost: how far its pooled hidden states have turned."""

import numpy as np

from stillshape.arrays import Array
from stillshape.console import notice
from stillshape.errors import StillshapeError
from stillshape.folder import ModelFolder
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward
from stillshape.graph_tools.pooling import Pooling, to_unit
from stillshape.parallel import working_threads
from stillshape.pipelines.engines.protocol import EngineSettings
from stillshape.pipelines.engines.whole_texts import WholeText, WholeTextEngine
from stillshape.resources import usable_cores

_TEXT_TOKENS = 32
_MOST_TEXTS = 16
_RUINED_COSINE = 0.8
_WORDS = {0.999: "negligible", 0.99: "slight", 0.95: "noticeable", _RUINED_COSINE: "heavy"}  # each down to this


def appraise_vectors(folder: ModelFolder, checkpoint: Checkpoint, windows: Array, max_kl: float | None) -> None:
    if max_kl is not None:
        raise StillshapeError("max_kl limits the divergence of logits, and this model gives none. Leave it out.")
    length = min(_TEXT_TOKENS, windows.shape[1])
    texts = windows[:, : windows.shape[1] // length * length].reshape(-1, length)[:_MOST_TEXTS].copy()
    texts[:, 0] = windows[0, 0]  # the token that opens a text, if the model has one
    cosine = float(np.mean(_cosines(folder, checkpoint, texts)))
    if not cosine >= _RUINED_COSINE:
        raise StillshapeError(
            f"The converted model's vectors have a cosine of {cosine:.3f} with the source's, so it was not saved. "
            "Use more bits or less sparsity. To accept the loss, run `stillshape export` with --no-measure."
        )
    word = next(word for least, word in _WORDS.items() if cosine >= least)
    folder.manifest.details["quality"] = {"loss": word, "cosine": cosine, "tokens": texts.size}
    notice(f"the loss is {word}: a cosine of {cosine:.4f} with the source's vectors, on {len(texts)} short texts")


def _cosines(folder: ModelFolder, checkpoint: Checkpoint, texts: Array) -> list[float]:
    pooling, reference = Pooling(Pooling.of(folder).modes, 0), Forward(checkpoint)
    with working_threads():
        x = reference.embed(texts)
        for index in range(len(checkpoint.architecture.layers)):
            x = reference.layer(index, x)
        expected = [to_unit(pooling.apply(rows)) for rows in reference.head_input(x)]
    engine = WholeTextEngine(folder, EngineSettings(texts.shape[1], usable_cores()))
    try:
        found = [to_unit(pooling.apply(engine.encode([WholeText(ids, (), range(len(ids)))]))) for ids in texts.tolist()]
    finally:
        engine.close()
    return [float(ours @ theirs) for ours, theirs in zip(found, expected, strict=True)]
