"""How these folders were made: run with compressed-tensors 0.10.2, then with 0.6.0. Later releases lack the layouts."""

from importlib.metadata import version
from pathlib import Path

import compressed_tensors
import torch
from compressed_tensors import ModelCompressor
from transformers import LlamaConfig, LlamaForCausalLM

HERE, VERSION = Path(__file__).parent, version("compressed-tensors")

torch.manual_seed(0)
sizes = {"hidden_size": 12, "intermediate_size": 20, "num_attention_heads": 2, "num_key_value_heads": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)).to(torch.bfloat16)
for name, weight in model.named_parameters():
    if "proj" in name:
        weight.data *= (torch.rand(weight.numel() // 4, 4).argsort() < 2).view_as(weight)
        weight.data[1] = 0
model.save_pretrained(HERE / "dense")

for layout in ["sparse-bitmask"] if VERSION == "0.6.0" else ["sparse-bitmask", "sparse-24-bitmask"]:
    folder = HERE / f"{layout}-{VERSION}"
    settings = {"sparsity_structure": "2:4", "targets": ["Linear"], "ignore": ["lm_head"]}
    config = compressed_tensors.SparsityCompressionConfig.load_from_registry(layout, **settings)
    compressor = ModelCompressor(sparsity_config=config)
    model.save_pretrained(folder, state_dict=compressor.compress(model, model.state_dict()))
    compressor.update_config(folder)
