"""Folders with the compact encodings must open in every later release."""

from pathlib import Path

import numpy as np
import pytest

import stillshape
from tests.support.tiny import assert_logits_close

KEPT = Path(__file__).parent / "data" / "fused-format-5"


@pytest.mark.parametrize("name", ["plain", "mixture"])
def test_it_opens_as_it_is(name):
    report = stillshape.inspect(KEPT / name)
    assert {"compact_int4", "compact_int5", "compact_int6"} <= set(report["matrices"])
    assert report["damaged_files"] == [] and report["quality"]["loss"] == "heavy"
    logits = stillshape.TextGenerationPipeline(KEPT / name).logits("the old sea🦉 and the sand")
    assert_logits_close(logits, np.load(KEPT / "released.npz")[name], 0.02)  # an input may round the other way
