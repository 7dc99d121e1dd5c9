"""float32 against transformers, for every architecture and every config field that changes the maths."""

import shutil

import numpy as np
import pytest
import transformers

from stillshape import StillshapeError, TextGenerationPipeline, patches
from tests.support.exports import edit_config
from tests.support.tiny import (
    ARCHITECTURES,
    END_TOKEN_ID,
    MAX_POSITIONS,
    MODELS,
    assert_logits_close,
    random_ids,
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
        written = list(pipe(ids, num_tokens_to_generate=12).generations[0].token_ids)
        logits = reference_logits(model, ids + written[:11])[length - 1 :]  # one pass shows each token to be the best
        logits[:, END_TOKEN_ID] = -np.inf
        assert len(written) == 12 and written == logits.argmax(-1).tolist()


def test_a_longer_sequence_takes_the_long_factors_at_every_position(tiny):
    (folder, model), ids = tiny("phi3-longrope"), random_ids(MAX_POSITIONS + 30)
    usual = TextGenerationPipeline(folder, precision="float32")
    long = TextGenerationPipeline(folder, precision="float32", sequence_length=len(ids) + 1)
    assert_logits_close(long.logits(ids), reference_logits(model, ids), tolerance=1e-4)
    assert np.array_equal(long.logits(ids[:40]), long.logits(ids)[:40])
    assert not np.allclose(long.logits(ids[:40]), usual.logits(ids[:40]), atol=0.01)
    assert long._model.identity() != usual._model.identity()
    assert len(long(ids, max_new_tokens=1).generations[0].token_ids) == 1
    with pytest.raises(StillshapeError, match=f"limit of {4 * MAX_POSITIONS} positions"):
        TextGenerationPipeline(folder, precision="float32", sequence_length=4 * MAX_POSITIONS + 1)


def test_lfm3_as_its_released_config_names_its_rotation(tiny):
    config = tiny("lfm3").model.config.to_dict()
    ropes = {kind: rope | {"rope_type": "default"} for kind, rope in config["rope_parameters"].items()}
    assert patches.describe(config | {"rope_parameters": ropes}) == patches.describe(config)


def test_gemma_3_as_transformers_4_wrote_its_config(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3-scaled").folder, tmp_path / "model")
    old = {"rope_theta": 900.0, "rope_local_base_freq": 40.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_config(folder, ["rope_parameters", "layer_types", "_sliding_window_pattern"], sliding_window_pattern=2, **old)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    logits = TextGenerationPipeline(folder, precision="float32").logits(random_ids(60))
    assert_logits_close(logits, reference_logits(model, random_ids(60)), tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("deepseek_v3", "kv_lora_rank", 72),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "v_head_dim", 20),
        ("gemma4_unified_text", "enable_moe_block", True),
        ("glm4_moe", "n_group", 3),
        ("glm4_moe", "topk_group", 1),
        ("glm4_moe_lite", "mlp_layer_types", ["dense"]),
        ("muse_glimmer_text", "layer_rope_theta", [7.0, 0]),
        ("nemotron_h", "layers_block_type", ["moe", "mlp"]),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "time_step_limit", [0.1, 5.0]),
        ("qwen3_vl_moe_text", "moe_intermediate_size", 36),
        ("gemma3_text", "attn_logit_softcapping", True),
        ("gemma3_text", "final_logit_softcapping", True),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 3),
        ("gemma4_text", "vocab_size_per_layer_input", 7),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("granite", "logits_scaling", 0),
        ("granitemoehybrid", "time_step_limit", [0.1, 5.0]),
        ("granitemoehybrid", "mamba_n_groups", 3),
        ("lfm2", "conv_L_cache", 17),
        ("lfm2", "layer_types", ["conv", "chunked_attention", "conv"]),
        ("mixtral", "num_experts_per_tok", 6),
        ("mixtral", "num_local_experts", 10**9),
        ("qwen3_5_text", "linear_num_key_heads", 3),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, name, field, value):
    with pytest.raises(StillshapeError, match=f"config.json has {field} = "):
        patches.describe(tiny(name).model.config.get_text_config().to_dict() | {field: value})
