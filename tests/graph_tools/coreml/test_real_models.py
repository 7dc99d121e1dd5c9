"""Published models against transformers. They download from the Hugging Face hub."""

import pytest
import torch
import transformers

from tests.support import coreml
from tests.support.tiny import assert_logits_close, reference_greedy, reference_logits

pytestmark = pytest.mark.full

PROMPT = (
    "The museum stands at the foot of the old bridge, in a building that was once a mill. It opened in 1962 with a "
    "collection of farm tools, and has since added maps, clocks and the letters of a local poet. Visitors enter "
    "through the wheel house, where the machinery still turns on Sundays, and climb to three floors of rooms. The "
    "most popular of these is"
)


def load(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids


def test_distilgpt2_gives_the_greedy_tokens_and_shrinks_with_precision(tmp_path):
    name = "distilbert/distilgpt2"
    model, prompt = load(name)
    folder = coreml.export(name, tmp_path / "out", length=128)
    assert len(prompt) > 64  # more than one chunk
    assert coreml.greedy(folder, prompt, 32) == reference_greedy(model, prompt, 32, masked=())

    whole = coreml.package_bytes(folder)
    for precision, share in ("float16", 1 / 2), ("int8", 1 / 4), ("int4", 1 / 7):
        size = coreml.package_bytes(coreml.export(name, tmp_path / "out", precision, 128))
        assert size / whole == pytest.approx(share, rel=0.08), precision


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_float16_picks_the_same_tokens(tmp_path, name):
    model, ids = load(name)
    folder = coreml.export(name, tmp_path / "out", "float16", 128)
    assert folder.manifest.details["float32_operators"]
    logits, expected = coreml.last_logits(folder, ids, 60), reference_logits(model, ids)[-60:]
    assert (logits.argmax(-1) == expected.argmax(-1)).mean() >= 0.98
    assert_logits_close(logits, expected, 0.01)
