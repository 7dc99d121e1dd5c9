"""Tiny random checkpoints of every architecture, saved by transformers, which is also their oracle."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

torch.set_num_threads(1)  # at these sizes more threads only wait for each other
transformers.logging.disable_progress_bar()

VOCABULARY = 301
MAX_POSITIONS = 320
END_TOKEN = "<|endoftext|>"
END_TOKEN_ID = 256
CHAT_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

# No size is a multiple of the kernels' blocks.
_GPT = {"n_embd": 72, "n_head": 4, "n_layer": 2, "n_inner": 100, "n_positions": MAX_POSITIONS}
_SIZES = {"hidden_size": 72, "num_attention_heads": 6, "num_hidden_layers": 2, "max_position_embeddings": MAX_POSITIONS}
_MLP = {**_SIZES, "intermediate_size": 100}
_GROUPED = {**_MLP, "num_key_value_heads": 2}
_WINDOWED = {**_GROUPED, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {**_GROUPED, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}
_GRANITE |= {"logits_scaling": 1.5, "tie_word_embeddings": True}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 44}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 44}
_LFM2 = {**_GROUPED, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_QWEN3_5 = {**_GROUPED, "head_dim": 24, "num_hidden_layers": 3, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 10, "linear_value_head_dim": 36}
_QWEN3_5 |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 10, "mamba_chunk_size": 32, "shared_intermediate_size": 52}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 44, "n_group": 4, "topk_group": 2}
_LATENT = {**_MLP, "num_key_value_heads": 6, "q_lora_rank": 28, "kv_lora_rank": 64, "qk_rope_head_dim": 12}
_LATENT |= {"qk_nope_head_dim": 20, "v_head_dim": 16}
_NEMOTRON = {**_GROUPED, **_ROUTED, "head_dim": 20, "mamba_num_heads": 6, "mamba_head_dim": 14, "n_groups": 3}
_NEMOTRON |= {"ssm_state_size": 10, "chunk_size": 32, "moe_shared_expert_intermediate_size": 52, "num_hidden_layers": 4}
_THREE_AXES = {"head_dim": 20, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 3, 3]}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 72}
# transformers gives these a head only inside their wrapper.
_WRAPPED = {
    "muse_glimmer_text": (
        "muse_glimmer",
        {"vision_config": _VISION, "out_hidden_size": 64, "projector_hidden_size": 8},
    ),
    "qwen3_vl_moe_text": ("qwen3_vl_moe", {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}}),
    "qwen3_vl_text": ("qwen3_vl", {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": []}}),
}

# name -> (model type, config). The plain name of each architecture is its usual published shape.
ARCHITECTURES = {
    "codegen": ("codegen", {**_GPT, "rotary_dim": 8}),
    "deepseek_v3": (
        "deepseek_v3",
        {**_LATENT, **_ROUTED, "first_k_dense_replace": 1}
        | {
            "rope_parameters": {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 64}
            | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "gemma2": (
        "gemma2",
        {**_WINDOWED, "head_dim": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}
        | {"query_pre_attn_scalar": 30},
    ),
    "gemma3_text": (
        "gemma3_text",
        {**_GROUPED, "head_dim": 20, "sliding_window": 21, "sliding_window_pattern": 2, "query_pre_attn_scalar": 30},
    ),
    "gemma4_text": (
        "gemma4_text",
        {**_WINDOWED, "num_hidden_layers": 4, "layer_types": 2 * _WINDOWED["layer_types"], "num_kv_shared_layers": 2}
        | {"head_dim": 8, "global_head_dim": 24, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0}
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4_unified_text": (
        "gemma4_unified_text",
        {**_WINDOWED, "head_dim": 8, "global_head_dim": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "glm4_moe": ("glm4_moe", {**_GROUPED, **_ROUTED, "head_dim": 20, "attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": ("glm4_moe_lite", {**_LATENT, **_ROUTED, "n_group": 1, "topk_group": 1}),
    "gpt2": ("gpt2", _GPT),
    "gpt_neox": ("gpt_neox", {**_MLP, "rotary_pct": 0.5}),
    "gpt_oss": (
        "gpt_oss",
        {**_WINDOWED, **_EXPERTS, "head_dim": 20, "swiglu_limit": 7.0, "max_position_embeddings": MAX_POSITIONS}
        | {"rope_parameters": {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 64}},
    ),
    "gptj": ("gptj", {**_GPT, "rotary_dim": 8}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "granitemoehybrid": (
        "granitemoehybrid",
        _GRANITE | _EXPERTS | _MAMBA | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    ),
    "lfm2": ("lfm2", {**_LFM2, "block_multiple_of": 12}),
    "lfm2_moe": ("lfm2_moe", {**_LFM2, **_QWEN_EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "lfm3": (
        "lfm3",
        {**_WINDOWED, "head_dim": 20, "num_hidden_layers": 3, "layer_types": ["conv", *_WINDOWED["layer_types"]]},
    ),
    "llama": ("llama", _GROUPED),
    "ministral3": (
        "ministral3",
        {**_GROUPED, "head_dim": 20}
        | {
            "rope_parameters": {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 64}
            | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 21}),
    "mixtral": ("mixtral", _GROUPED | _EXPERTS),
    "muse_glimmer_text": (
        "muse_glimmer_text",
        {**_WINDOWED, "head_dim": 20, "qk_scale_factor": 1.7, "final_logit_softcapping": 2.0},
    ),
    "nemotron_h": ("nemotron_h", {**_NEMOTRON, "hybrid_override_pattern": "ME*E", "routed_scaling_factor": 2.5}),
    "olmo2": ("olmo2", _GROUPED),
    "olmo3": ("olmo3", _WINDOWED),
    "opt": ("opt", {**_SIZES, "ffn_dim": 100}),
    "phi": ("phi", _MLP),
    "phi3": ("phi3", {**_GROUPED, "original_max_position_embeddings": MAX_POSITIONS}),
    "qwen2": ("qwen2", {**_GROUPED, "tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", {**_GROUPED, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 52}),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 20}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {**_QWEN3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 52}),
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5),
    "qwen3_moe": ("qwen3_moe", {**_GROUPED, **_QWEN_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_next": ("qwen3_next", {**_QWEN3_5, **_QWEN_EXPERTS, "shared_expert_intermediate_size": 52}),
    "qwen3_vl_moe_text": ("qwen3_vl_moe_text", {**_GROUPED, **_QWEN_EXPERTS, **_THREE_AXES}),
    "qwen3_vl_text": ("qwen3_vl_text", _GROUPED | _THREE_AXES),
    "smollm3": ("smollm3", {**_GROUPED, "no_rope_layer_interval": 2}),
}


def _variant(name, **changes):
    return name, {**ARCHITECTURES[name][1], **changes}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


_SHORT = {"original_max_position_embeddings": 64}
VARIANTS = {
    "deepseek-plain": _variant(
        "deepseek_v3",
        **{"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.1},
        **{"norm_topk_prob": False, "n_shared_experts": 2, "first_k_dense_replace": 0, "kv_lora_rank": 128},
        **_rope("yarn", factor=5.0, mscale=0.7, mscale_all_dim=1.4, **_SHORT),
    ),
    "lfm3-attention": _variant("lfm3", **_WINDOWED, use_sandwich_norm=False, attention_bias=True),
    "muse-rotated": _variant(
        "muse_glimmer_text", post_norm_eps=0.5, layer_rope_theta=[0, 500.0], attention_bias=True, **_rope("default")
    ),
    "nemotron-latent": _variant(
        "nemotron_h", hybrid_override_pattern="-ME*", moe_latent_size=40, mlp_bias=True, use_bias=True, conv_kernel=3
    ),
    "gemma3-scaled": _variant(
        "gemma3_text",
        attention_bias=True,
        hidden_activation="silu",
        tie_word_embeddings=False,
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        },
    ),
    "gemma4-experts": _variant(
        "gemma4_text",
        **{"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44},
        **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True},
        **{"num_hidden_layers": 2, "layer_types": _WINDOWED["layer_types"], "num_kv_shared_layers": 0},
        hidden_size_per_layer_input=0,
    ),
    "granite4-dense": _variant(
        "granitemoehybrid", num_local_experts=0, layer_types=3 * ["attention"], position_embedding_type="rope"
    ),
    "granite4-mamba": _variant(
        "granitemoehybrid", num_local_experts=0, layer_types=3 * ["mamba"], mamba_proj_bias=True, mamba_d_conv=2
    ),
    "lfm2-biased": _variant("lfm2", conv_bias=True, conv_L_cache=5, block_auto_adjust_ff_dim=False),
    "gpt2-scales": _variant("gpt2", scale_attn_by_inverse_layer_idx=True, activation_function="quick_gelu"),
    "gpt2-unscaled": _variant("gpt2", scale_attn_weights=False, tie_word_embeddings=False, layer_norm_epsilon=0.1),
    "gpt_neox-sequential": _variant("gpt_neox", use_parallel_residual=False, attention_bias=False, rotary_emb_base=50),
    "llama-biased": _variant("llama", attention_bias=True, mlp_bias=True, head_dim=16, hidden_act="relu2"),
    "llama-dynamic": _variant("llama", **_rope("dynamic", factor=2.0)),
    "llama-linear": _variant("llama", **_rope("linear", factor=2.0), rms_norm_eps=0.1, tie_word_embeddings=True),
    "llama3": _variant("llama", **_rope("llama3", factor=5.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT)),
    "opt-350m": _variant("opt", do_layer_norm_before=False, word_embed_proj_dim=40),
    "opt-bare": _variant("opt", enable_bias=False, layer_norm_elementwise_affine=False, _remove_final_layer_norm=True),
    "phi-qk-norm": _variant("phi", qk_layernorm=True, num_key_value_heads=3),
    "phi3-longrope": _variant(
        "phi3",
        max_position_embeddings=4 * MAX_POSITIONS,
        sliding_window=30,
        **_rope("longrope", partial_rotary_factor=0.5, short_factor=[1.0, 1.5, 2.0], long_factor=[2.0, 4.0, 8.0]),
    ),
    "qwen2-window": _variant("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3-yarn": _variant("qwen3", attention_bias=True, **_rope("yarn", factor=5.0, **_SHORT)),
}
MODELS = ARCHITECTURES | VARIANTS
# Those with experts or recurrent layers, which only the fused form has.
FUSED_ONLY = [
    *("gemma4-experts", "gpt_oss", "granite4-mamba", "granitemoe", "granitemoehybrid", "lfm2", "lfm2-biased"),
    *("lfm2_moe", "mixtral", "qwen2_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
    *("deepseek-plain", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "lfm3", "nemotron-latent", "nemotron_h"),
    *("qwen3_next", "qwen3_vl_moe_text"),
]


def build_model(name, **changes):
    model_type, fields = MODELS[name]
    tokens = {
        "vocab_size": VOCABULARY,
        "bos_token_id": END_TOKEN_ID,
        "eos_token_id": END_TOKEN_ID,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **{**tokens, **fields, **changes})
    if model_type in _WRAPPED:
        wrapper, others = _WRAPPED[model_type]
        config = transformers.AutoConfig.for_model(wrapper, text_config=config.to_dict(), **others)
        return randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    return randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomize(model):
    """Weights are large and every norm and bias is random, since small or default ones hide faults."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for key, parameter in _stored_numbers(model):
            is_gain = parameter.ndim == 1 and key.endswith(("weight", "scale", "scalar"))
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + float(is_gain))
    return model.eval()


def _stored_numbers(model):
    buffers = [(key, each) for key, each in model.named_buffers() if key.endswith(("layer_scalar", "_bias"))]
    return [*model.named_parameters(), *buffers]


def build_tokenizer():
    """Byte-level: ids 0 to 255 are bytes, 256 ends the text, and the rest are pairs of letters."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), END_TOKEN]
    merges = [(left, right) for left in "Ġetao" for right in "nsrhldcum"][: VOCABULARY - len(symbols)]
    symbols += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=END_TOKEN, eos_token=END_TOKEN, chat_template=CHAT_TEMPLATE
    )


def save_checkpoint(model, folder, **options):
    model.save_pretrained(folder, **options)
    build_tokenizer().save_pretrained(folder)
    return folder


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, END_TOKEN_ID, count).tolist()


def reference_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0].float().numpy()


def reference_greedy(model, token_ids, count, masked=(END_TOKEN_ID,)):
    """`count` new tokens, each from a whole forward pass with no cache."""
    sequence = list(token_ids)
    for _ in range(count):
        logits = reference_logits(model, sequence)[-1]
        logits[list(masked)] = -np.inf
        sequence.append(int(logits.argmax()))
    return sequence[len(token_ids) :]


def assert_logits_close(actual, expected, tolerance=1e-3):
    """At every position, to `tolerance` of that position's range."""
    assert actual.shape == expected.shape
    error = np.abs(actual - expected).max(-1) / np.ptp(expected, axis=-1)
    assert error.max() <= tolerance, f"position {error.argmax()} is off by {error.max():.2g} of its range"
