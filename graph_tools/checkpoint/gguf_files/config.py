"""The config.json that a GGUF file's metadata stands for. What is not stored is as llama.cpp takes it."""

from collections.abc import Callable
from typing import Any

from stillshape.errors import StillshapeError
from stillshape.graph_tools.checkpoint.gguf_files.metadata import ASSISTANT, Metadata
from stillshape.patches.windows import FULL, SLIDING

Fields = dict[str, Any]
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # only those models scale attention by hidden / heads
_SOFTMAX, _SIGMOID = 1, 2
_OF_IMAGES = "rope.dimension_sections", "n_deepstack_layers"  # the axes of a position are all the same for text
_GLM_FLASH_VOCABULARY = 154880  # its first files do not say how it routes


def read_config(file: Metadata) -> Fields:
    if file.architecture not in _ARCHITECTURES:
        raise StillshapeError(
            f"{file.path} has the architecture {file.architecture!r}, which is not supported. "
            f"Supported in GGUF: {', '.join(sorted(_ARCHITECTURES))}."
        )
    file.require("attention.causal", True)
    file.ignore("vocab_size", "attention.value_length", "rope.scaling.finetuned")  # the tensors' shapes are checked
    try:
        config = _ARCHITECTURES[file.architecture](file, _common(file))
    except (TypeError, ValueError, ArithmeticError) as error:
        raise StillshapeError(f"{file.path} is damaged: a value in its metadata is invalid ({error}).") from None
    if file.unread:
        file.refuse(min(file.unread))
    return config


def _common(file: Metadata) -> Fields:
    hidden, heads = file.get("embedding_length"), max(file.by_layer("attention.head_count"))
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in file.entries,
        "num_hidden_layers": file.layers,
        "max_position_embeddings": file.get("context_length"),
        "hidden_size": hidden,
        "intermediate_size": file.by_layer("feed_forward_length", 0)[0] or None,
        "num_attention_heads": heads,
        "num_key_value_heads": max(file.by_layer("attention.head_count_kv", heads)) or heads,
        "head_dim": file.get("attention.key_length", hidden // heads),
        "attention_bias": file.has("attn_output.bias"),
        **file.fields(rms_norm_eps="attention.layer_norm_rms_epsilon", layer_norm_eps="attention.layer_norm_epsilon"),
    }


def _rope(file: Metadata, config: Fields, theta: float = 1e4) -> Fields:
    head = config["head_dim"]
    rope = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", theta)}
    if (features := file.get("rope.dimension_count", head)) != head:
        rope["partial_rotary_factor"] = (features + 0.5) / head  # it is multiplied out and rounded down
    rope |= file.fields(original_max_position_embeddings="rope.scaling.original_context_length")
    factor = file.get("rope.scaling.factor", 0) or file.get("rope.scale_linear", 0) or 1
    file.require("rope.scaling.type", "linear", "none", "yarn", "longrope")
    kind = file.get("rope.scaling.type", "linear")
    if short := file.vector("rope_factors_short.weight"):
        gain, long = file.get("rope.scaling.attn_factor", 1.0), file.vector("rope_factors_long.weight")
        return rope | {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain}
    if kind == "yarn":
        file.require("rope.scaling.yarn_ext_factor", 1, -1)
        keys = {name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")}
        given = file.fields(**keys, attention_factor="rope.scaling.yarn_attn_factor")
        return rope | {"rope_type": "yarn", "factor": factor} | given
    factor = factor if kind == "linear" else 1
    if divisors := file.vector("rope_freqs.weight"):  # LongRoPE divides each frequency by a number of its own too
        divisors = [divisor * factor for divisor in divisors]
        rope |= {"original_max_position_embeddings": config["max_position_embeddings"], "attention_factor": 1.0}
        return rope | {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}
    return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}


def _rotary(model_type: str) -> Callable[[Metadata, Fields], Fields]:
    return lambda file, config: config | {"model_type": model_type, "rope_parameters": _rope(file, config)}


def _windows(file: Metadata, period: int, default: int = 0) -> Fields:
    window, pattern = (
        file.get("attention.sliding_window", default),
        file.get("attention.sliding_window_pattern", period),
    )
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % pattern != 0 for layer in range(file.layers)]
    kinds = [SLIDING if window and slides else FULL for slides in pattern]
    return {"sliding_window": window or None, "layer_types": kinds}


def _experts(file: Metadata, count: str, gating: int = _SOFTMAX) -> Fields:
    file.require("expert_gating_func", gating)
    file.require("expert_group_count", 0, 1)
    file.require("expert_group_used_count", 0, 1)
    given = file.fields(moe_intermediate_size="expert_feed_forward_length")
    return {count: file.get("expert_count", 0), "num_experts_per_tok": file.get("expert_used_count", 0), **given}


def _llama(file: Metadata, config: Fields) -> Fields:
    config = _rotary("llama")(file, config) | {"mlp_bias": file.has("ffn_up.bias")}
    experts = _experts(file, "num_local_experts")
    return config | experts | {"model_type": "mixtral"} if experts["num_local_experts"] else config


def _smollm3(file: Metadata, config: Fields) -> Fields:
    config = _llama(file, config) | {"model_type": "smollm3"}
    return config | file.fields(no_rope_layers="attention.rope_pattern")


def _mistral3(file: Metadata, config: Fields) -> Fields:
    rope = _rope(file, config) | {"mscale": 1.0}
    rope |= file.fields(
        mscale_all_dim="rope.scaling.yarn_log_multiplier", llama_4_scaling_beta="attention.temperature_scale"
    )
    return config | {"model_type": "ministral3", "rope_parameters": rope}


def _gpt2(file: Metadata, config: Fields) -> Fields:
    sizes = {"n_inner": file.shape("blk.0.ffn_up.weight")[0], "layer_norm_epsilon": config.get("layer_norm_eps")}
    return config | sizes | {"model_type": "gpt2"}


def _gpt_neox(file: Metadata, config: Fields) -> Fields:
    config = _rotary("gpt_neox")(file, config) | {"partial_rotary_factor": 1.0}
    return config | file.fields(use_parallel_residual="use_parallel_residual")


def _phi2(file: Metadata, config: Fields) -> Fields:
    sizes = {"intermediate_size": file.shape("blk.0.ffn_up.weight")[0], "partial_rotary_factor": 1.0}
    return _rotary("phi")(file, config) | sizes


def _phi3(file: Metadata, config: Fields) -> Fields:
    config = _rotary("phi3")(file, config) | {"sliding_window": file.get("attention.sliding_window", 0) or None}
    return config | file.fields(original_max_position_embeddings="rope.scaling.original_context_length")


def _olmo(file: Metadata, config: Fields) -> Fields:
    windows, rope = _windows(file, 4), _rope(file, config)
    if not windows["sliding_window"]:
        return config | {"model_type": "olmo2", "rope_parameters": rope}
    local = {"rope_theta": file.get("rope.freq_base_swa", rope["rope_theta"])}
    return config | windows | {"model_type": "olmo3", "rope_parameters": {FULL: rope, SLIDING: local}}


def _gemma_scale(file: Metadata, config: Fields) -> Fields:
    is_27b = file.layers == _GEMMA_27B_LAYERS[file.architecture]
    size = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": size}


def _gemma2(file: Metadata, config: Fields) -> Fields:
    caps = file.fields(**{name: name for name in ("attn_logit_softcapping", "final_logit_softcapping")})
    return _rotary("gemma2")(file, config) | _windows(file, 2, 4096) | _gemma_scale(file, config) | caps


def _gemma_ropes(file: Metadata, config: Fields) -> Fields:
    """Ollama's converter has its own names for the two bases."""
    local = file.get("rope.freq_base_swa", file.get("rope.local.freq_base", 1e4))
    ropes = {FULL: _rope(file, config, file.get("rope.global.freq_base", 1e6)), SLIDING: {"rope_theta": local}}
    return {"rope_parameters": ropes, **file.fields(final_logit_softcapping="final_logit_softcapping")}


def _gemma3(file: Metadata, config: Fields) -> Fields:
    config |= _windows(file, 6) | _gemma_scale(file, config) | _gemma_ropes(file, config)
    if file.get("mm.tokens_per_image", None) and not file.fields(kind="rope.scaling.type", by="rope.scaling.factor"):
        # Every Gemma 3 that sees images has this scaling, and Ollama's converter leaves it out.
        config["rope_parameters"][FULL] |= {"rope_type": "linear", "factor": 8.0}
    return config | {"model_type": "gemma3_text"}


def _gemma4(file: Metadata, config: Fields) -> Fields:
    config |= _windows(file, 6) | _gemma_ropes(file, config) | _experts(file, "num_experts")
    local_head, widths = file.get("attention.key_length_swa"), file.by_layer("feed_forward_length")
    file.require("rope.dimension_count_swa", local_head)
    file.ignore("attention.value_length_swa")
    kv_heads = file.by_layer("attention.head_count_kv")
    by_layer = {
        str(layer): {"head_dim": config["head_dim"] if kind == FULL else local_head, "num_key_value_heads": heads}
        for layer, (kind, heads) in enumerate(zip(config["layer_types"], kv_heads, strict=True))
    }
    first_full = f"blk.{config['layer_types'].index(FULL)}"
    return config | {
        "model_type": "gemma4_text",
        "head_dim": local_head,
        "per_layer_config": by_layer,
        "attention_k_eq_v": f"{first_full}.attn_k.weight" in file.entries
        and f"{first_full}.attn_v.weight" not in file.entries,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": config["num_experts"] > 0,
        "top_k_experts": config["num_experts_per_tok"],
    }


def _gemma4_assistant(file: Metadata, config: Fields) -> Fields:
    file.tensors_read |= {"masked_embd_centroids.weight", "masked_embd_ordering"}  # its clusters of tokens
    own = {"text_config": _gemma4(file, config), "backbone_hidden_size": file.get("embedding_length_out")}
    return own | {"model_type": "gemma4_assistant", "vocab_size": config["vocab_size"]}


def _gpt_oss(file: Metadata, config: Fields) -> Fields:
    config |= _windows(file, 2) | _experts(file, "num_local_experts")
    rope = {"truncate": False} | _rope(file, config)
    file.require("rope.freq_base_swa", rope["rope_theta"])
    return config | {"model_type": "gpt_oss", "rope_parameters": rope}


def _granite(file: Metadata, config: Fields) -> Fields:
    config = _rotary("granite")(file, config) | _experts(file, "num_local_experts")
    config |= file.fields(embedding_multiplier="embedding_scale", residual_multiplier="residual_scale")
    config |= file.fields(logits_scaling="logit_scale", mamba_d_conv="ssm.conv_kernel", mamba_d_state="ssm.state_size")
    config |= file.fields(mamba_n_groups="ssm.group_count", mamba_n_heads="ssm.time_step_rank")
    config["attention_multiplier"] = file.get("attention.scale", config["head_dim"] ** -0.5)
    inner, shared = file.get("ssm.inner_size", 0), file.get("expert_shared_feed_forward_length", 0)
    kinds = [FULL if heads else "mamba" for heads in file.by_layer("attention.head_count_kv", 1)]
    rotates, has_experts = file.get("rope.scaling.finetuned", True), config["num_local_experts"] > 0
    if rotates and "mamba" not in kinds and not (has_experts and shared):
        return config | {"model_type": "granitemoe" if has_experts else "granite", "mlp_bias": file.has("ffn_up.bias")}
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": kinds,
        "position_embedding_type": "rope" if rotates else "nope",
        "shared_intermediate_size": shared or config["intermediate_size"],
        "mamba_expand": inner // config["hidden_size"],
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _lfm2(file: Metadata, config: Fields) -> Fields:
    return _rotary("lfm2")(file, config) | {
        "layer_types": [FULL if heads else "conv" for heads in file.by_layer("attention.head_count_kv")],
        "conv_L_cache": file.get("shortconv.l_cache"),
        "conv_bias": file.has("shortconv.conv.bias"),
        "norm_eps": config.get("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(file: Metadata, config: Fields) -> Fields:
    config = _lfm2(file, config) | _experts(file, "num_experts", _SIGMOID) | {"model_type": "lfm2_moe"}
    config |= {"num_dense_layers": file.get("leading_dense_block_count", 0)}
    return config | {"use_expert_bias": file.has("exp_probs_b.bias")}


def _qwen_experts(file: Metadata) -> Fields:
    dense = [layer for layer in range(file.layers) if f"blk.{layer}.ffn_gate_inp.weight" not in file.entries]
    shared = file.fields(shared_expert_intermediate_size="expert_shared_feed_forward_length")
    return _experts(file, "num_experts") | shared | {"mlp_only_layers": dense}


def _qwen3_5(file: Metadata, config: Fields) -> Fields:
    file.ignore(*_OF_IMAGES)
    period, heads = file.get("full_attention_interval", 4), file.get("ssm.time_step_rank")
    recurrent = file.by_layer("attention.recurrent_layers", [(layer + 1) % period for layer in range(file.layers)])
    return _rotary("qwen3_5_text")(file, config) | {
        "partial_rotary_factor": 1.0,
        "layer_types": ["linear_attention" if each else FULL for each in recurrent],
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel"),
        "linear_num_key_heads": file.get("ssm.group_count"),
        "linear_key_head_dim": file.get("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.get("ssm.inner_size") // heads,
    }


def _qwen3_moe(file: Metadata, config: Fields) -> Fields:
    return _rotary("qwen3_moe")(file, config) | _qwen_experts(file) | {"norm_topk_prob": True}


def _qwen3_vl(file: Metadata, config: Fields) -> Fields:
    file.ignore(*_OF_IMAGES)
    return _qwen3_moe(file, config) if file.has("ffn_gate_inp.weight") else _rotary("qwen3")(file, config)


def _lfm3(file: Metadata, config: Fields) -> Fields:
    windows, local = _windows(file, 4), {"rope_theta": file.get("rope.freq_base_swa")}
    kinds = zip(windows["layer_types"], file.by_layer("attention.head_count_kv"), strict=True)
    config = _lfm2(file, config) | windows
    return config | {
        "model_type": "lfm3",
        "layer_types": [kind if heads else "conv" for kind, heads in kinds],
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "use_attention_gate": file.has("attn_gate.weight"),
        "use_sandwich_norm": file.has("post_ffw_norm.weight"),
    }


def _muse_glimmer(file: Metadata, config: Fields) -> Fields:
    """The converter makes up weights for the norms of queries and keys, which have none."""
    config = _rotary("muse_glimmer_text")(file, config) | _windows(file, 4)
    file.require("rope.freq_base_swa", theta := config["rope_parameters"]["rope_theta"])
    query_gains, key_gains = (
        {gain for layer in range(file.layers) for gain in file.vector(f"blk.{layer}.attn_{letter}_norm.weight") or ()}
        for letter in "qk"
    )
    if len(query_gains) != 1 or key_gains != {1}:
        raise StillshapeError(f"{file.path} has learned weights in attn_q_norm or attn_k_norm, which is not supported.")
    return config | {
        "qk_scale_factor": query_gains.pop(),
        "output_multiplier": file.get("logit_scale"),
        "final_logit_softcapping": file.get("final_logit_softcapping"),
        "layer_rope_theta": [theta if kind == SLIDING else 0 for kind in config["layer_types"]],
    }


def _grouped_experts(file: Metadata) -> Fields:
    file.require("expert_gating_func", _SIGMOID)
    return {
        **file.fields(n_routed_experts="expert_count", num_experts_per_tok="expert_used_count"),
        **file.fields(moe_intermediate_size="expert_feed_forward_length", n_shared_experts="expert_shared_count"),
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "n_group": file.get("expert_group_count", 0) or 1,
        "topk_group": file.get("expert_group_used_count", 0) or file.get("expert_group_count", 0) or 1,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale", 0) or 1.0,
    }


def _glm4_moe(file: Metadata, config: Fields) -> Fields:
    config = _rotary("glm4_moe")(file, config) | _grouped_experts(file) | {"partial_rotary_factor": 1.0}
    return config | {"attention_bias": file.has("attn_q.bias"), "use_qk_norm": file.has("attn_q_norm.weight")}


def _deepseek2(file: Metadata, config: Fields) -> Fields:
    """Files from before April 2025 give the sizes of whole heads, and later ones those of the cache."""
    if config["vocab_size"] != _GLM_FLASH_VOCABULARY and file.get("expert_gating_func", None) is None:
        file.refuse("expert_gating_func")  # DeepSeek-V2
    turning, gain = file.get("rope.dimension_count"), 10 * file.get("rope.scaling.yarn_log_multiplier", 0)
    return (config | _grouped_experts(file)) | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": config["num_attention_heads"],
        "rope_parameters": _rope(file, config | {"head_dim": turning}) | {"mscale": gain, "mscale_all_dim": gain},
        "q_lora_rank": file.get("attention.q_lora_rank", 0),
        "kv_lora_rank": file.get("attention.kv_lora_rank"),
        "qk_rope_head_dim": turning,
        "qk_nope_head_dim": file.get("attention.key_length_mla", config["head_dim"]) - turning,
        "v_head_dim": file.get("attention.value_length_mla", 0) or file.get("attention.value_length"),
    }


def _nemotron_h(file: Metadata, config: Fields) -> Fields:
    file.ignore("rope.dimension_count", "rope.freq_base")  # nothing is rotated
    marks, heads = (
        {"ssm_in": "M", "attn_output": "*", "ffn_up": "-", "ffn_gate_inp": "E"},
        file.get("ssm.time_step_rank"),
    )
    pattern = [
        next((letter for name, letter in marks.items() if f"blk.{layer}.{name}.weight" in file.entries), "?")
        for layer in range(file.layers)
    ]
    config |= _grouped_experts(file) | file.fields(moe_latent_size="moe_latent_size")
    config |= file.fields(moe_shared_expert_intermediate_size="expert_shared_feed_forward_length")
    config |= file.fields(conv_kernel="ssm.conv_kernel", ssm_state_size="ssm.state_size", n_groups="ssm.group_count")
    return config | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "".join(pattern),
        "intermediate_size": max(file.by_layer("feed_forward_length", 0)) or 1,
        "layer_norm_epsilon": config.get("rms_norm_eps", config.get("layer_norm_eps")),
        "mamba_num_heads": heads,
        "mamba_head_dim": file.get("ssm.inner_size") // heads,
        "use_conv_bias": file.has("ssm_conv1d.bias"),
        "use_bias": file.has("ssm_in.bias"),
        "mlp_bias": file.has("ffn_up.bias") or file.has("ffn_up_shexp.bias"),
    }


_ARCHITECTURES: dict[str, Callable[[Metadata, Fields], Fields]] = {
    **{"gemma2": _gemma2, "gemma3": _gemma3, "gemma4": _gemma4, "gpt-oss": _gpt_oss, "gpt2": _gpt2},
    **{"gptneox": _gpt_neox, "lfm2": _lfm2, "lfm2moe": _lfm2_moe, "llama": _llama, "mistral3": _mistral3},
    **{"olmo2": _olmo, "phi2": _phi2, "phi3": _phi3, "smollm3": _smollm3, "qwen35": _qwen3_5},
    **dict.fromkeys(("granite", "granitehybrid", "granitemoe"), _granite),
    **{name: _rotary(name) for name in ("qwen2", "qwen3")},
    "qwen2moe": lambda file, config: _rotary("qwen2_moe")(file, config) | _qwen_experts(file),
    **{"deepseek2": _deepseek2, "glm4moe": _glm4_moe, "lfm3": _lfm3, "muse-glimmer": _muse_glimmer},
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    ASSISTANT: _gemma4_assistant,
    **{"qwen3moe": _qwen3_moe, "qwen3vl": _qwen3_vl, "qwen3vlmoe": _qwen3_vl},
    "qwen3next": lambda file, config: _qwen3_5(file, config) | _qwen_experts(file) | {"model_type": "qwen3_next"},
    "qwen35moe": lambda file, config: _qwen3_5(file, config) | _qwen_experts(file) | {"model_type": "qwen3_5_moe_text"},
}
