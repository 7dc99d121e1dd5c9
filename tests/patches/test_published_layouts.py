"""Checkpoints as they are published: inside a multimodal wrapper, and with experts stacked or one by one."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.tiny import (
    END_TOKEN_ID,
    QWEN_VISION,
    assert_logits_close,
    random_ids,
    randomize,
    reference_logits,
    save_checkpoint,
)

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = [
    ("gemma3", "gemma3_text", _VISION | {"image_size": 32, "patch_size": 2}),
    ("gemma4", "gemma4_text", _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    ("gemma4_unified", "gemma4_unified_text", None),
    ("mistral3", "ministral3", _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}),
    ("mistral3", "mistral", _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}),
    ("qwen3_5", "qwen3_5_text", QWEN_VISION),
    ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_VISION),
]


def logits_of(folder, ids):
    with TextGenerationPipeline(folder, precision="float32", slots=1) as pipe:
        return pipe.logits(ids)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(("wrapper", "text", "vision"), WRAPPERS)
def test_the_text_model_of_a_wrapper_runs_and_images_are_refused(tiny, tmp_path, wrapper, text, vision, original_names):
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=tiny(text).model.config.to_dict() | {"pad_token_id": 0}, vision_config=vision
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    folder, ids = save_checkpoint(model, tmp_path, save_original_format=original_names), random_ids(50)
    (folder / "generation_config.json").unlink()
    with TextGenerationPipeline(folder, precision="float32", slots=1) as pipe:
        assert_logits_close(pipe.logits(ids), reference_logits(model, ids), 1e-4)
        assert pipe(ids, max_new_tokens=3, logit_bias={END_TOKEN_ID: 100}).generations[0].finish_reason == "stop"
        with pytest.raises(StillshapeError, match=r"type 'image'\. Stillshape reads text only"):
            pipe.chat([{"role": "user", "content": [{"type": "text", "text": "Who?"}, {"type": "image"}]}])


@pytest.mark.parametrize(
    "name",
    [
        "granitemoe",
        "granitemoehybrid",
        "lfm2_moe",
        "mixtral",
        "qwen2_moe",
        "qwen3_moe",
        "glm4_moe",
        "nemotron_h",
        "lfm3",
    ],
)
def test_experts_are_read_as_each_version_of_transformers_saves_them(tiny, tmp_path, name):
    folder, model = tiny(name)
    other = save_checkpoint(model, tmp_path, save_original_format=False)
    assert load_file(other / "model.safetensors").keys() != load_file(folder / "model.safetensors").keys()
    assert np.array_equal(logits_of(other, random_ids(20)), logits_of(folder, random_ids(20)))


def test_qwen3_vl_experts_are_read_either_way_round(tiny, tmp_path):
    folder, model = tiny("qwen3_vl_moe_text")
    file = save_checkpoint(model, tmp_path) / "model.safetensors"
    save_file(
        {key: each.mT.contiguous() if ".experts." in key else each for key, each in load_file(file).items()}, file
    )
    assert np.array_equal(logits_of(tmp_path, random_ids(20)), logits_of(folder, random_ids(20)))


def test_a_stack_in_a_torch_file_may_have_any_strides(tiny, tmp_path):
    folder, model = tiny("gpt_oss")
    (other := save_checkpoint(model, tmp_path)).joinpath("model.safetensors").unlink()
    tensors = {key: each.mT.contiguous().mT if each.ndim == 3 else each for key, each in model.state_dict().items()}
    torch.save(tensors, other / "pytorch_model.bin")
    assert np.array_equal(logits_of(other, random_ids(20)), logits_of(folder, random_ids(20)))


@pytest.mark.parametrize(
    ("stacked", "message"), [(True, r"has shape \[4, 72, 44\]"), (False, r"no tensor .*experts\.4")]
)
def test_a_missing_expert_is_named(tiny, tmp_path, stacked, message):
    file = save_checkpoint(tiny("mixtral").model, tmp_path, save_original_format=not stacked) / "model.safetensors"
    tensors = {key: each for key, each in load_file(file).items() if ".experts.4." not in key}
    save_file({key: each[:4] if key.endswith("down_proj") else each for key, each in tensors.items()}, file)
    with pytest.raises(StillshapeError, match=message):
        logits_of(tmp_path, [1])
