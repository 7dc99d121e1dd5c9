"""The numpy decoder against transformers."""

import numpy as np
import pytest

from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward
from tests.support.tiny import MODELS, assert_logits_close, random_ids, reference_logits


@pytest.mark.parametrize("name", MODELS)
def test_logits_match(tiny, name):
    folder, model = tiny(name)
    forward = Forward(Checkpoint(folder))
    windows = np.array([random_ids(140, seed) for seed in range(2)])  # longer than one block of queries
    x = forward.embed(windows)
    for index in range(len(forward.model.layers)):
        x = forward.layer(index, x)
    assert x.dtype == np.float32
    for logits, window in zip(forward.logits(forward.head_input(x)), windows, strict=True):
        assert_logits_close(logits, reference_logits(model, window.tolist()), tolerance=1e-4)
