"""Tiny checkpoints with a prediction head or an assistant, and what transformers makes of each."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.tiny import randomize, save_checkpoint

_QWEN_NAMES = "mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"
_NAMES = tuple(f"model.layers.2{end}" for end in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"))
_NEMOTRON_NAMES = tuple(f"mtp.layers.{end}" for end in ("0", "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"))


def add_head(folder, name):
    """To a saved model of this name. The head's layer is one of the model's, with each tensor's last axis reversed."""
    generator, tensors = torch.Generator().manual_seed(1), load_file(folder / "model.safetensors")
    layer, *modules = {"qwen": _QWEN_NAMES, "nemo": _NEMOTRON_NAMES}.get(name[:4], _NAMES)
    moved = {"backbone.layers.2": layer, "backbone.layers.3": "mtp.layers.1", "model.layers.1": layer}
    hidden = len(tensors.get("model.norm.weight", tensors.get("backbone.norm_f.weight")))
    head = {
        key.replace(old, new): each.flip(-1).contiguous()
        for key, each in tensors.items()
        for old, new in moved.items()
        if key.startswith(old)
    }
    for module in modules:
        shape = (hidden, 2 * hidden) if module == modules[2] else (hidden,)
        head[f"{module}.weight"] = torch.randn(shape, generator=generator) * 0.2 + (len(shape) == 1)
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    return folder


def reference_head(folder):
    """transformers' model, and its own head."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [r"^mtp.*"] if "qwen" in model.config.model_type else [r"layers\.2\."]
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    model.config.mtp_mlp_layer_types = ["sparse"]
    layers, model.model.layers = model.model.layers, model.model.layers[:2]  # it takes its norms' class from the last
    head, model.model.layers = transformers.modeling_layers.MtpModel.from_pretrained(model).eval(), layers
    return model, head


@torch.no_grad()
def nemotron_head_logits(model, folder, ids):
    """transformers has no such head, so its blocks are joined as vLLM joins its own. This spoils the model."""
    stored, trunk = load_file(folder / "model.safetensors"), model.model

    def normed(x, module):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], stored[f"{module}.weight"], 1e-5)

    halves = trunk.embeddings(torch.tensor([ids[1:]])), trunk(torch.tensor([ids[:-1]])).last_hidden_state
    x = torch.cat([*map(normed, halves, _NEMOTRON_NAMES[1:3])], -1) @ stored[f"{_NEMOTRON_NAMES[3]}.weight"].T
    for block in trunk.layers[2:]:
        for each in block.state_dict().values():
            each.copy_(each.flip(-1))
        x = block(x, attention_mask=torch.full((len(ids) - 1,) * 2, -torch.inf).triu(1)[None, None])
    return model.lm_head(normed(x, _NEMOTRON_NAMES[4]))[0].numpy()


def build_assistant(main, **changes):
    own = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text = main.config.to_dict() | own | {"layer_types": main.config.layer_types[-2:], "num_attention_heads": 4}
    text["per_layer_config"] = {1: list(text["per_layer_config"].values())[-1]}
    kind = main.config.model_type.replace("text", "assistant")
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, backbone_hidden_size=main.config.hidden_size, **changes
    )
    return randomize(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def save_assistant(main, folder):
    return save_checkpoint(build_assistant(main), folder)
