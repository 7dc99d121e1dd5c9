"""Adapters that PEFT saved, against PEFT's own reading of them."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline, cache
from tests.graph_tools.checkpoint.gguf_samples import make as gguf_samples
from tests.support.exports import run_stillshape
from tests.support.tiny import assert_logits_close, build_model, build_tokenizer, random_ids, reference_logits
from tests.support.weights import manifest_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKEN_IDS = random_ids(12)
ATTENTION = ["q_proj", "v_proj"]


def load(base, vocabulary=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_adapter(base, folder, vocabulary=None, saving=None, **settings):
    """Returns PEFT's logits, from a fresh base and what was saved."""
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ATTENTION, "task_type": "CAUSAL_LM"} | settings
    tuned = peft.get_peft_model(load(base, vocabulary), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in (each for each in tuned.parameters() if each.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder, **saving or {})
    return reference_logits(peft.PeftModel.from_pretrained(load(base, vocabulary), folder).eval(), TOKEN_IDS)


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits_of(model, **options):
    return TextGenerationPipeline(model, precision="float32", num_threads=1, **options).logits(TOKEN_IDS)


CASES = {
    "plain": ("llama", {}),
    "every matrix": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("llama", {"use_dora": True, "target_modules": "all-linear"}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"1\.self_attn\.q_proj": 40, "proj": 1}}),
    "some layers": ("llama", {"layers_to_transform": [1]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "dora, fan_in_fan_out": ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "joined matrices": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "head by another name": ("gpt_neox", {"target_modules": r".*(query_key_value|embed_out|lm_head)"}),
    "biases": ("llama-biased", {"bias": "all"}),
    "a bias of its own": ("llama-biased", {"lora_bias": True}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm", "model.norm"]}),
    "saved norms, stored less one": ("gemma3_text", {"modules_to_save": ["input_layernorm"]}),
    "embedding and head": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "a scaled embedding": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "a tied head alone": ("qwen2", {"target_modules": ["lm_head"]}),
    "a tied head, saved": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "a tied embedding, saved": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied, adapted": ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "trained tokens": ("llama", {"trainable_token_indices": TOKEN_IDS[:3]}),
    "trained tokens, tied": ("qwen2", {"trainable_token_indices": {"embed_tokens": TOKEN_IDS[:3]}}),
    "added tokens": ("llama", {"vocabulary": 310, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "added tokens, tied, saved": ("qwen2", {"vocabulary": 310, "modules_to_save": ["embed_tokens"]}),
    "added tokens, tied": ("qwen2", {"vocabulary": 310}),
    "added and trained tokens": ("qwen2", {"vocabulary": 310, "trainable_token_indices": [305, 306]}),
    "a torch file": ("llama", {"saving": {"safe_serialization": False}}),
    "a recurrent model": ("qwen3_5_text", {"target_modules": ["in_proj_qkv", "q_proj", "out_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_gives_pefts_logits(tiny, tmp_path, case):
    name, settings = CASES[case]
    expected = save_adapter(tiny(name).folder, tmp_path, **settings)
    assert abs(expected[:, :301] - reference_logits(tiny(name).model, TOKEN_IDS)).max() > 0.05
    assert_logits_close(logits_of(tmp_path), expected, 2e-4)


def test_an_adapter_may_be_given_beside_or_inside_its_base(tiny, tmp_path):
    base, adapter = tiny("llama").folder, tmp_path / "adapter"
    expected = save_adapter(base, adapter)
    edit(adapter, base_model_name_or_path="/moved/away")
    with pytest.raises(StillshapeError, match=r"adapter for /moved/away.*Give the base as the model"):
        logits_of(adapter)
    assert_logits_close(logits_of(base, adapter=adapter), expected)
    assert_logits_close(
        logits_of(stillshape.export(base, tmp_path / "out", precision="float32", adapter=adapter)), expected
    )
    both = shutil.copytree(adapter, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    assert_logits_close(logits_of(both), expected)
    assert_logits_close(logits_of(both, adapter=both), expected)
    assert_logits_close(logits_of(base), reference_logits(tiny("llama").model, TOKEN_IDS))

    command = "generate", "Hi", "--max-new-tokens", "8"
    texts = [
        run_stillshape(command[0], *model, *command[1:]).stdout for model in ([base, "--adapter", adapter], [both])
    ]
    assert (
        texts[0] == texts[1]
        and TextGenerationPipeline(both)("Hi", max_new_tokens=8).generations[0].text[:3] in texts[0]
    )


def test_a_changed_adapter_is_merged_again(tiny, tmp_path):
    for alpha in 2, 30:
        expected = save_adapter(tiny("llama").folder, tmp_path, lora_alpha=alpha)
        assert_logits_close(logits_of(tmp_path), expected)


def test_the_adapters_tokenizer_and_end_token_are_used(tiny, tmp_path):
    save_adapter(tiny("llama").folder, tmp_path / "adapter", vocabulary=310)
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(tmp_path / "adapter")
    folder = stillshape.export(tmp_path / "adapter", tmp_path / "out")
    assert TextGenerationPipeline(folder).tokenizer.encode("<|done|>") == [301]
    assert manifest_of(folder)["end_token_ids"] == [256, 301]


def test_a_quantized_base_keeps_the_codes_that_the_adapter_leaves_alone(tmp_path):
    model = gguf_samples.exact_in_q8_0(build_model("llama", **gguf_samples.SIZES))
    model.save_pretrained(tmp_path / "floats")
    options = {"adapter": tmp_path / "adapter"}
    expected = save_adapter(tmp_path / "floats", options["adapter"])
    assert_logits_close(logits_of(gguf_samples.HERE / "llama.gguf", **options), expected)
    folder = stillshape.export(gguf_samples.HERE / "llama.gguf", tmp_path / "out", **options)
    outcomes = {entry["source"]: entry["kept"] for entry in manifest_of(folder)["details"]["codes"]}
    assert outcomes == {"Q8_0": True, "Q8_0 with an adapter": False}


def without(ending):
    def change(folder):
        tensors = load_file(folder / "adapter_model.safetensors")
        save_file(
            {name: each for name, each in tensors.items() if ending not in name}, folder / "adapter_model.safetensors"
        )

    return change


def truncated(folder):
    (folder / "adapter_model.safetensors").write_bytes((folder / "adapter_model.safetensors").read_bytes()[:-9])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "not trained to generate"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
        ({"a_field_of_next_year": True}, "a_field_of_next_year"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "."}, "adapter too"),
        (without("v_proj.lora_B"), "no lora_B.weight"),
        (without("v_proj.lora_A"), "lora_B.weight cannot be merged"),
        (without("lora"), "no tensors"),
        (truncated, "truncated"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "no adapter_model.safetensors"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tiny, tmp_path, change, message):
    save_adapter(tiny("llama").folder, tmp_path)
    edit(tmp_path, **change) if isinstance(change, dict) else change(tmp_path)
    before = cache.entries()
    with pytest.raises(StillshapeError, match=message):
        logits_of(tmp_path)
    assert cache.entries() == before


def test_an_adapter_for_another_model_is_refused(tiny, tmp_path):
    save_adapter(tiny("llama").folder, tmp_path / "adapter", lora_bias=True)
    converted = stillshape.export(tiny("llama").folder, tmp_path / "converted")
    for base, message in (
        (tiny("gpt2").folder, "which the base does not have"),
        (tiny("qwen3").folder, "the base needs"),
        (tiny("llama").folder, "q_proj.bias"),
        (converted, "merged into a checkpoint"),
    ):
        with pytest.raises(StillshapeError, match=message):
            logits_of(base, adapter=tmp_path / "adapter")
    with pytest.raises(StillshapeError, match="not a PEFT adapter"):
        logits_of(tiny("llama").folder, adapter=converted)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_an_adapter_that_diverged_is_blamed_itself(tiny, tmp_path, value):
    save_adapter(tiny("llama").folder, tmp_path, use_dora=True, modules_to_save=["norm"])
    sound = load_file(file := tmp_path / "adapter_model.safetensors")
    for name in list(sound)[:: len(sound) // 4]:
        (damaged := sound[name].clone()).view(-1)[-1] = value
        save_file({key: each.clone() for key, each in sound.items()} | {name: damaged}, file)
        with pytest.raises(StillshapeError, match=f"The adapter in .* its {name} holds NaN or infinity"):
            logits_of(tmp_path)


def test_an_adapter_that_names_a_bitsandbytes_base_gets_the_way_round(tiny, tmp_path):
    expected = save_adapter(tiny("llama").folder, adapter := tmp_path / "tuned")
    base = shutil.copytree(tiny("llama").folder, tmp_path / "base-unsloth-bnb-4bit")
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": {"quant_method": "bitsandbytes"}}
    (base / "config.json").write_text(json.dumps(config))
    edit(adapter, base_model_name_or_path=str(base))
    with pytest.raises(StillshapeError, match=r"with bitsandbytes.* Give base as the model.* --adapter"):
        logits_of(adapter)
    assert_logits_close(logits_of(tiny("llama").folder, adapter=adapter), expected)
