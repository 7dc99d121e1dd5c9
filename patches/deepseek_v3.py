"""DeepSeek-V3: latent attention, and experts that are routed in groups, beside a shared MLP."""

import math
from collections.abc import Container

from stillshape.patches import experts, llama
from stillshape.patches.architecture import Architecture
from stillshape.patches.config import Config
from stillshape.patches.description import Description, Part
from stillshape.patches.layers import LatentAttention, Mixture, Mlp
from stillshape.patches.rotary import half_split_rows, take_rope_fields

_DEFAULTS = {
    **{"max_position_embeddings": 4096, "intermediate_size": 18432, "first_k_dense_replace": 3},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048},
    **{"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
}
_LATENT_MULTIPLE, _MOST_CACHED, _PANEL = 64, 576, 16  # as in kernels/


def describe(config: Config, dense: Container[int] | None = None) -> Description:
    config = config.with_defaults(**_DEFAULTS)
    plain = llama.read_architecture(config.replace(head_dim=config.count("qk_rope_head_dim")))
    attention = _read_attention(config, plain)
    model = llama.name_norms_and_head(with_mixtures(config, plain.with_mixers(lambda _: attention), dense))
    for index, (layer, source) in enumerate(llama.layer_names(model)):
        _name_attention(config, model, layer, f"{source}.self_attn", attention)
        name_feed(model, index)
    return model


def with_mixtures(config: Config, plain: Architecture, dense: Container[int] | None = None) -> Architecture:
    """The `dense` layers keep their MLP. By default those are the first few."""
    if config.count("moe_layer_freq", 1) != 1:
        config.refuse("moe_layer_freq", "every layer after the first few must have experts")
    kept = range(config.count("first_k_dense_replace", minimum=0)) if dense is None else dense
    shared = config.count("n_shared_experts", 1, minimum=0) * config.count("moe_intermediate_size")
    mixture = experts.read_grouped_mixture(config.with_aliases(n_routed_experts="num_local_experts"), shared)
    return plain.with_feeds(lambda index: Mlp(plain.intermediate) if index in kept else mixture)


def name_feed(model: Description, index: int) -> None:
    layer, source, feed = f"layers.{index}", f"model.layers.{index}.mlp", model.architecture.layers[index].feed
    if not isinstance(feed, Mixture):
        return llama.name_mlp(model, layer, source)
    experts.name_grouped_router(model, layer, source, feed)
    experts.name_experts(model, layer, feed, **experts.usual_names(f"{source}.experts", llama.MLP_NAMES))
    if feed.shared_width:
        llama.name_mlp(model, layer, f"{source}.shared_experts")


def _read_attention(config: Config, plain: Architecture) -> LatentAttention:
    rotated, rope = plain.attention(0), take_rope_fields(config)[1]
    latent, key_size, value_size = map(config.count, ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"))
    if rotated.kv_heads != rotated.heads:
        config.refuse("num_key_value_heads", f"each of the {rotated.heads} heads has keys of its own")
    if latent % _LATENT_MULTIPLE or latent + rotated.head_size > _MOST_CACHED:
        limit = _MOST_CACHED - rotated.head_size
        config.refuse("kv_lora_rank", f"it must be a multiple of {_LATENT_MULTIPLE}, and at most {limit}")
    if value_size % _PANEL:
        config.refuse("v_head_dim", f"it must be a multiple of {_PANEL}")
    gain = 1.0
    if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.number("mscale_all_dim", 0):
        gain += 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))
    assert rotated.rotary
    return LatentAttention(
        heads=rotated.heads,
        latent=latent,
        query_latent=config.count("q_lora_rank", 0, minimum=0),
        key_size=key_size,
        value_size=value_size,
        scale=gain**2 * (key_size + rotated.head_size) ** -0.5,
        rotary=rotated.rotary,
        epsilon=1e-6,  # whatever rms_norm_eps is
    )


def _name_attention(config: Config, model: Description, layer: str, source: str, attention: LatentAttention) -> None:
    """A checkpoint has the rotated features last, in each query head and in the cached row."""
    hidden, bias = model.architecture.hidden, config.flag("attention_bias", False)
    heads, latent, key_size, turning = attention.heads, attention.latent, attention.key_size, attention.turning
    order = half_split_rows(1, turning, turning if config.flag("rope_interleave", True) else 0)
    if attention.query_latent:
        model.stack(f"{layer}.query_latent", f"{source}.q_a_proj", (attention.query_latent, hidden), bias=bias)
        model.norm(f"{layer}.query_latent_norm", f"{source}.q_a_layernorm", width=attention.query_latent)
    stored = f"{source}.q_b_proj" if attention.query_latent else f"{source}.q_proj"
    shape = heads * (key_size + turning), attention.query_latent or hidden
    for role, own in ("queries", range(key_size)), ("turning", [key_size + row for row in order]):
        rows = [head * (key_size + turning) + row for head in range(heads) for row in own]
        model.stack(f"{layer}.{role}", stored, shape, rows=rows)
    rows = [*(latent + row for row in order), *range(latent)]
    model.stack(f"{layer}.latents", f"{source}.kv_a_proj_with_mqa", (latent + turning, hidden), bias=bias, rows=rows)
    model.norm(f"{layer}.latent_norm", f"{source}.kv_a_layernorm", width=latent)
    by_head = [_expansions(source, attention, head) for head in range(heads)]
    model.tensors[f"{layer}.absorb.weight"] = [keys for keys, _ in by_head]
    model.tensors[f"{layer}.expand.weight"] = [values for _, values in by_head]
    model.stack(f"{layer}.out", f"{source}.o_proj", (hidden, heads * attention.value_size), bias=bias)


def _expansions(source: str, attention: LatentAttention, head: int) -> tuple[Part, Part]:
    """A head's matrices from the latent to its keys, transposed, and to its values. GGUF has them apart already."""
    heads, latent, keys, values = attention.heads, attention.latent, attention.key_size, attention.value_size

    def either(letter: str, shape: tuple[int, int], start: int, stop: int) -> Part:
        whole, rows = (heads * (keys + values), latent), slice(start, stop)
        joined = Part(f"{source}.kv_b_proj.weight", shape, letter == "k", whole_shape=whole, key=(rows,))
        return Part(
            f"{source}.{letter}_b_proj.weight", shape, whole_shape=(heads, *shape), key=(head,), otherwise=joined
        )

    middle = head * (keys + values) + keys
    return either("k", (latent, keys), middle - keys, middle), either("v", (values, latent), middle, middle + values)
