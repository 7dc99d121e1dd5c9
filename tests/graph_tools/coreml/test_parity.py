"""Saved packages against transformers."""

import pytest

from stillshape import StillshapeError
from stillshape.patches import MODEL_TYPES
from tests.support import coreml
from tests.support.marks import slow_except
from tests.support.tiny import (
    ARCHITECTURES,
    END_TOKEN_ID,
    FUSED_ONLY,
    MODELS,
    assert_logits_close,
    random_ids,
    reference_greedy,
    reference_logits,
)

QUICK = ("gpt2", "gpt_neox", "llama-biased", "mistral", "opt-350m", "phi", "qwen3")
REFUSED = {
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma3-scaled", "gemma4_text"), "scaled Lookup, which embedding needs"),
    **dict.fromkeys(("granite", "granite4-dense"), "scaled Lookup, which embedding needs"),
    **dict.fromkeys(("olmo2", "olmo3"), "Attend with its own qk_norm"),
    "gemma4_unified_text": "scaled Lookup, which embedding needs",
    **dict.fromkeys(("muse_glimmer_text", "muse-rotated"), "Attend with its own gated"),
    "lfm3-attention": "Attend with its own head_gates",
    "ministral3": "Attend with its own growth",
    **dict.fromkeys(FUSED_ONLY, "(AttendLatent|Experts|ShortConv) step"),
}


def test_every_architecture_has_a_tiny_model():
    assert set(ARCHITECTURES) == set(MODEL_TYPES)


@pytest.mark.parametrize("name", REFUSED)
def test_other_steps_are_refused_by_name(tiny, tmp_path, name):
    with pytest.raises(StillshapeError, match=f"Core ML form has no {REFUSED[name]}"):
        coreml.export(tiny(name).folder, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", slow_except(QUICK, [name for name in MODELS if name not in REFUSED]))
def test_float32_gives_the_greedy_tokens_and_logits(tiny, tmp_path, name):
    checkpoint, model = tiny(name)
    folder = coreml.export(checkpoint, tmp_path / "out")
    prompt = random_ids(75)  # a whole chunk and a padded one
    assert coreml.greedy(folder, prompt, 12, [END_TOKEN_ID]) == reference_greedy(model, prompt, 12)

    full = random_ids(coreml.LENGTH, seed=1)  # the second chunk's padding lies past the end of the cache
    assert_logits_close(coreml.last_logits(folder, full, 6), reference_logits(model, full)[-6:], 2e-5)


@pytest.mark.parametrize(
    "name",
    slow_except(
        QUICK, [*(name for name in ARCHITECTURES if name not in REFUSED), "opt-350m", "opt-bare", "llama-biased"]
    ),
)
def test_float16_stays_close(tiny, tmp_path, name):
    checkpoint, model = tiny(name)
    folder, ids = coreml.export(checkpoint, tmp_path / "out", "float16"), random_ids(90)
    assert_logits_close(coreml.last_logits(folder, ids, 12), reference_logits(model, ids)[-12:], 6e-3)


@pytest.mark.parametrize("length", [1, 2, 5, 64])
def test_lengths_within_one_chunk(tiny, tmp_path, length):
    checkpoint, model = tiny("gpt2")
    folder, ids = coreml.export(checkpoint, tmp_path / "out", length=length), random_ids(length)
    assert_logits_close(coreml.last_logits(folder, ids, 1), reference_logits(model, ids)[-1:], 2e-5)
