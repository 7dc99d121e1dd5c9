"""float32 against transformers, for every architecture and every config field that changes the maths."""

import pytest

from stillshape import TextGenerationPipeline, patches
from tests.support.tiny import (
    ARCHITECTURES,
    MAX_POSITIONS,
    MODELS,
    assert_logits_close,
    random_ids,
    reference_greedy,
    reference_logits,
)

CHUNK = 32


def test_every_patch_has_a_model_here():
    assert set(ARCHITECTURES) == set(patches.MODEL_TYPES)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_greedy_tokens_match(tiny, name):
    folder, model = tiny(name)
    pipe = TextGenerationPipeline(folder, precision="float32", slots=1, engine_options={"chunk_length": CHUNK})
    assert pipe.sequence_length == MAX_POSITIONS
    # The full sequence goes first, so that the others run on a dirty cache.
    for length in MAX_POSITIONS, 1, CHUNK - 1, CHUNK, CHUNK + 1:
        ids = random_ids(length, seed=length)
        assert_logits_close(pipe.logits(ids), reference_logits(model, ids), tolerance=1e-4)
    for length in 1, CHUNK + 1, MAX_POSITIONS - 12:
        ids = random_ids(length)
        assert pipe(ids, num_tokens_to_generate=12).generations[0].token_ids == reference_greedy(model, ids, 12)
