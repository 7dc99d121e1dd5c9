"""Writes the samples beside it with llama.cpp's own converter and quantizer, and what transformers says of each.

python -m tests.graph_tools.checkpoint.gguf_samples.make LLAMA_CPP_TREE FOLDER_OF_ITS_PROGRAMS [NAME ...]
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import heads, tiny
from tests.support.tokenizers import sentencepiece_style

HERE = Path(__file__).parent
TOKEN_IDS, SCORED = tiny.random_ids(80), [3, 40, 79]

# Sizes that Q8_0's blocks divide, and only settings that a GGUF file can hold.
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts": 3}
_MIXED = {"intermediate_size": 32, "num_local_experts": 3}
_DELTA = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 32}
_MAMBA = {"shared_intermediate_size": 64, "mamba_d_head": 16, "mamba_n_groups": 2}
_ROUTED = {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 8}
_THREE_AXES = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
CHANGES = {
    "deepseek_v3": _ROUTED | _LATENT,
    "gemma4_unified_text": {"global_head_dim": 16},
    "glm4_moe": _ROUTED | {"head_dim": 16},
    "glm4_moe_lite": _ROUTED | _LATENT | {"n_group": 1},
    "lfm3": {"head_dim": 16},
    "muse_glimmer_text": {"head_dim": 16},
    "nemotron_h": _ROUTED
    | {"head_dim": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2}
    | {"moe_shared_expert_intermediate_size": 64},
    "qwen3_next": _EXPERTS | _DELTA | {"shared_expert_intermediate_size": 32},
    "qwen3_vl_moe_text": _EXPERTS | _THREE_AXES | {"moe_intermediate_size": 64},
    "qwen3_vl_text": _THREE_AXES,
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 16},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6, "sliding_window_pattern": 6}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "intermediate_size": 32},
    "gemma4_text": {"global_head_dim": 16, "hidden_size_per_layer_input": 32},
    "gemma4-experts": _EXPERTS | {"global_head_dim": 16},
    "gpt2": {"n_embd": 32, "n_inner": 128},
    "gpt_neox": {},
    "gpt_oss": _MIXED
    | {"head_dim": 16, "rope_parameters": tiny.MODELS["gpt_oss"][1]["rope_parameters"] | {"truncate": False}},
    "granite": {},
    "granite4-dense": _MAMBA | {"num_experts_per_tok": 0},
    "granitemoe": _MIXED,
    "granitemoehybrid": _MIXED | _MAMBA,
    "lfm2": {"block_multiple_of": 32},
    "lfm2_moe": _EXPERTS | {"routed_scaling_factor": 1.0},
    "llama": {},
    "llama-biased": {"hidden_act": "silu"},
    "llama-linear": {},
    "llama3": {},
    "ministral3": {"head_dim": 16},
    "mixtral": _MIXED,
    "olmo2": {},
    "olmo3": {},
    "phi": {},
    "phi3": {},
    "phi3-longrope": {
        "rope_parameters": tiny._rope(
            "longrope", partial_rotary_factor=0.5, short_factor=[1.0, 1.5], long_factor=[2.0, 4.0]
        )["rope_parameters"]
    },
    "qwen2": {},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 16},
    "qwen3-yarn": {"head_dim": 16},
    "qwen3_5_moe_text": _EXPERTS | _DELTA | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _DELTA,
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": []},
    "smollm3": {},
}
HEADS = {"qwen-head": "qwen3_5_text", "glm-head": "glm4_moe_lite", "nemotron-head": "nemotron_h"}
JOINED = {"qwen3_5_moe_text": "--fuse-gate-up-exps", "qwen2": "--fuse-qkv"}
# One Llama of one layer holds them all, a type in each matrix.
TYPES = {
    "legacy": ("q4_0", "q4_0", "q4_0", "q4_0", "q5_0", "q4_1", "q5_1", "q8_0"),
    "k-quants": ("q6_K", "q4_K", "q4_K", "q6_K", "q5_K", "q4_K", "q4_K", "q3_K"),
    "others": ("q2_K", "iq4_nl", "iq4_xs", "iq3_s", "mxfp4", "tq2_0", "q4_0", "bf16"),
}
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def exact_in_q8_0(model):
    with torch.no_grad():
        for weights in (each for each in model.parameters() if each.ndim > 1):
            weights.copy_(as_in_q8_0(weights))
    return model


def as_in_q8_0(weights):
    """Every run of 32 weights, along either axis, gets a largest of 127 steps."""
    rows, columns = np.indices(weights.shape[-2:])
    steps = (weights * 16).round().clamp(-7, 7) * 16
    return torch.where(torch.tensor((rows - columns) % 32 == 0), 127 * (steps + 1).sign(), steps) / 256


def as_published(folder):
    """The converter reads some fields as transformers 4 wrote them."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gpt2":
        config["n_ctx"] = config["n_positions"]
    if config["model_type"] == "gpt_neox":  # transformers 5 would drop a field named rotary_pct
        config |= {"rotary_pct": config["rope_parameters"]["partial_rotary_factor"], "model_type": "as_it_is"}
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in config["layer_types"]]
    if config["model_type"] in ("deepseek_v3", "glm4_moe_lite"):
        config |= {"scoring_func": "sigmoid", "first_k_dense_replace": 1}
    if config["model_type"] == "gemma4_unified_text":
        config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
    if config["model_type"] == "nemotron_h":
        config["layers_block_type"] = [
            kind.replace("linear_attention", "mamba") for kind in config["layers_block_type"]
        ]
    if config["model_type"] == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        stacks = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
        save_file(tensors | stacks, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def convert(tree, folder, target, *flags, sentencepiece=False):
    """The converter knows pre-tokenizers by a hash of real vocabularies, so it is told what the tiny one has."""
    sys.path[:0] = [str(tree), str(tree / "gguf-py")]
    import conversion
    from conversion.base import TextModel

    as_published(folder)
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(name)
    converter.no_mtp = converter.mtp_only = False  # the converter keeps its flags in the class
    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    if name != "Ministral3ForCausalLM":
        converter.set_vocab = TextModel._set_vocab_llama_hf if sentencepiece else TextModel._set_vocab_gpt2
    sys.argv = ["convert", str(folder), "--outfile", str(target), "--model-name", "tiny", *flags]
    runpy.run_path(str(tree / "convert_hf_to_gguf.py"), run_name="__main__")


def write_architecture(tree, name, folder):
    sizes = {} if name == "gpt2" else SIZES
    model = exact_in_q8_0(tiny.build_model(name, **sizes | CHANGES[name]))
    flags = [
        *filter(None, [JOINED.get(name)]),
        *(["--no-mtp"] if name.startswith(("qwen3_5", "qwen3_next", "glm")) else []),
    ]
    convert(tree, tiny.save_checkpoint(model, folder), HERE / f"{name}.gguf", "--outtype", "q8_0", *flags)
    np.save(HERE / f"{name}.npy", tiny.reference_logits(model, TOKEN_IDS)[SCORED])


def write_head(tree, programs, name, folder):
    """The model with its head, the head alone, and what llama.cpp's own head says of the first."""
    runnable = {"linear_key_head_dim": 32, **tiny._rope("default", mrope_section=[1, 1, 0])}  # by llama.cpp
    model = exact_in_q8_0(tiny.build_model(name, **SIZES | CHANGES[name] | (runnable if "qwen" in name else {})))
    model.config.mtp_num_hidden_layers = model.config.num_nextn_predict_layers = 1
    heads.add_head(tiny.save_checkpoint(model, folder), name)
    whole, floats, program, out = HERE / f"{name}-with-head.gguf", folder / "f32.gguf", folder / "run", folder / "out"
    tensors = load_file(folder / "model.safetensors")
    in_q8_0 = {key: as_in_q8_0(each) for key, each in tensors.items() if key.endswith(("fc.weight", "eh_proj.weight"))}
    save_file(tensors | in_q8_0, folder / "model.safetensors")
    convert(tree, folder, whole, "--outtype", "q8_0")
    convert(tree, folder, floats, "--outtype", "f32")
    convert(tree, folder, HERE / f"{name}-head-alone.gguf", "--outtype", "q8_0", "--mtp")
    if name == "nemotron_h":  # llama.cpp ends this head with a layer norm, where NVIDIA's code in vLLM has an RMS norm
        return np.save(whole.with_suffix(".npy"), heads.nemotron_head_logits(model, folder, [*TOKEN_IDS, 1])[SCORED])
    linking = [f"-I{tree}/include", f"-I{tree}/ggml/include", f"-L{programs}", "-lllama", f"-Wl,-rpath,{programs}"]
    subprocess.run(["c++", HERE / "head_logits.cpp", "-o", program, *linking], check=True)
    subprocess.run([program, floats, out, *map(str, [*TOKEN_IDS, 1])], check=True)
    np.save(whole.with_suffix(".npy"), np.fromfile(out, np.float32).reshape(len(TOKEN_IDS), -1)[SCORED])


@torch.no_grad()
def write_assistant(tree, folder):
    """And what transformers says of its guess after the text and token 1."""
    main = exact_in_q8_0(tiny.build_model("gemma4_text", **SIZES | CHANGES["gemma4_text"]))
    assistant = exact_in_q8_0(heads.build_assistant(main))
    convert(tree, tiny.save_checkpoint(assistant, folder), HERE / "gemma4_assistant.gguf", "--outtype", "q8_0")
    outputs = main.model(torch.tensor([TOKEN_IDS]), return_shared_kv_states=True, use_cache=False)
    joined = torch.cat([main.get_input_embeddings()(torch.tensor([[1]])), outputs.last_hidden_state[:, -1:]], -1)
    position, keys = torch.tensor([[len(TOKEN_IDS)]]), outputs.shared_kv_states
    logits = assistant(inputs_embeds=joined, position_ids=position, shared_kv_states=keys).logits
    np.save(HERE / "gemma4_assistant.npy", logits[0].numpy())


def write_types(tree, programs, name, folder):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 1}
    model = tiny.build_model("llama", **sizes, num_hidden_layers=1, tie_word_embeddings=True)
    convert(tree, tiny.save_checkpoint(model, folder), folder / "f32.gguf", "--outtype", "f32")
    embedding, *others = TYPES[name]
    flags = ["--token-embedding-type", embedding]
    for matrix, kind in zip(_MATRICES, others, strict=True):
        flags += ["--tensor-type", f"{matrix}={kind}"]
    subprocess.run(
        [programs / "llama-quantize", *flags, folder / "f32.gguf", HERE / f"{name}.gguf", "Q4_K_M"], check=True
    )


def write_split(tree, folder):
    """In float16, with a SentencePiece tokenizer."""
    model = exact_in_q8_0(tiny.build_model("llama", **SIZES))
    model.save_pretrained(folder)
    sentencepiece_style().save_pretrained(folder)
    convert(tree, folder, HERE / "split.gguf", "--outtype", "f16", "--split-max-tensors", "12", sentencepiece=True)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    tree, programs = map(Path, sys.argv[1:3])
    for name in sys.argv[3:] or [*CHANGES, *TYPES, *HEADS, "assistant", "split"]:
        with tempfile.TemporaryDirectory() as scratch:
            if name in CHANGES:
                write_architecture(tree, name, Path(scratch))
            elif name in HEADS:
                write_head(tree, programs, HEADS[name], Path(scratch))
            elif name == "assistant":
                write_assistant(tree, Path(scratch))
            elif name in TYPES:
                write_types(tree, programs, name, Path(scratch))
            else:
                write_split(tree, Path(scratch))
