"""Published weights, by their hub ids, against transformers."""

import pytest
import torch
import transformers

from benchmarks import quality
from stillshape import TextGenerationPipeline
from tests.support.tiny import assert_logits_close, reference_logits

pytestmark = pytest.mark.slow

TEXT = (
    "The ferry left at six, as it had every morning since the bridge was closed. Most of the passengers worked in the "
    "cannery, and knew each other well enough not to talk. The captain checked the tide table twice, wrote the time in "
    "his log, and steered for the gap between the two red buoys.\n\ndef area(radius):\n    return 3.14 * radius ** 2\n"
)
INT8_KL = {"openai-community/gpt2": 0.005, "EleutherAI/pythia-70m": 0.02, "HuggingFaceTB/SmolLM2-135M-Instruct": 0.01}


@pytest.mark.parametrize("name", INT8_KL)
def test_float32_matches_and_int8_stays_close(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids, options = tokenizer(TEXT)["input_ids"], {"engine_options": {"chunk_length": 32}, "slots": 1}
    expected = reference_logits(model, ids)
    with TextGenerationPipeline(name, sequence_length=len(ids), precision="float32", **options) as pipe:
        assert pipe.tokenizer.encode(TEXT) == ids
        for length in len(ids), 1, 32, 33:  # the full sequence first, so that the others find a dirty cache
            assert_logits_close(pipe.logits(ids[:length]), expected[:length])
        greedy = model.generate(torch.tensor([ids[:33]]), do_sample=False, max_new_tokens=16)[0]
        assert pipe(ids[:33], max_new_tokens=16).sequences[0] == tokenizer.decode(greedy, skip_special_tokens=True)
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": TEXT}]
            theirs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            assert pipe.tokenizer.encode_chat(chat) == theirs
    with TextGenerationPipeline(name, sequence_length=128) as pipe:
        assert pipe.precision == "int8"
        assert quality.score([(quality.log_softmax(expected), pipe.logits(ids), ids)]).kl < INT8_KL[name]
