"""Writes the samples beside it with each format's own tools, and `expected.npz` from those tools' reading of them.

It needs an environment of its own, with llmcompressor, gptqmodel and autoawq:
python -m tests.graph_tools.checkpoint.quantized_samples.make [NAME ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import tiny

HERE = Path(__file__).parent
TOKEN_IDS = tiny.random_ids(6)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 1, "tie_word_embeddings": True}
_CALIBRATION = [tiny.random_ids(64, seed) for seed in range(16)]


def _grouped(bits, group=32, **rest):
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group, **rest}


COMPRESSED = {
    "w4-symmetric": _grouped(4, 64),
    "w4-zero-points": _grouped(4, symmetric=False),
    "w4-groups-of-16": _grouped(4, 16),
    "w3": _grouped(3),
    "w8-packed": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "w8a8-pruned": "W8A8",
    "w4-not-packed": _grouped(4, symmetric=False),
    "fp8-by-row": "FP8_DYNAMIC",
    "fp8-by-block": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
}
GPTQ = {
    "gptq-symmetric": {"bits": 4, "sym": True},
    "gptq-zero-points": {"bits": 4, "sym": False},
    "gptq-v2": {"bits": 4, "sym": False, "format": "gptq_v2"},
    "gptq-reordered": {"bits": 4, "sym": False, "desc_act": True, "act_group_aware": False},
    "gptq-3-bits": {"bits": 3, "sym": False},
    "gptq-8-bits": {"bits": 8, "sym": True},
}


def float_model():
    """In float16, as these tools usually get it. Some groups have one sign, so their zero point is 0."""
    model = tiny.build_model("llama", **SIZES)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight[::5, :32].abs_()
    return model.half()


def linears(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def record(folder, weights):
    """`weights` are what the tool read, by module."""
    model = float_model().float()
    with torch.no_grad():
        for name, layer in linears(model).items():
            layer.weight.copy_(weights[name])
    arrays = {name.rpartition(".")[2]: each.weight.detach().numpy() for name, each in linears(model).items()}
    np.savez_compressed(folder / "expected.npz", logits=tiny.reference_logits(model, TOKEN_IDS), **arrays)


def write_compressed(name, folder):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model, scheme = (
        transformers.AutoModelForCausalLM.from_pretrained(tiny.save_checkpoint(float_model(), folder)),
        COMPRESSED[name],
    )
    for layer in linears(model).values() if "pruned" in name else ():
        layer.weight.data *= layer.weight.abs() > 0.22
    chosen = (
        {"scheme": scheme}
        if isinstance(scheme, str)
        else {"config_groups": {"all": {"targets": ["Linear"], "weights": scheme}}}
    )
    data = Dataset.from_dict({"input_ids": _CALIBRATION, "attention_mask": np.ones((16, 64), int).tolist()})
    recipe = QuantizationModifier(**chosen, **({"targets": "Linear"} if "scheme" in chosen else {}), ignore=["lm_head"])
    oneshot(model=model, processor=tiny.build_tokenizer(), recipe=recipe, dataset=data, num_calibration_samples=16)
    model.save_pretrained(folder, save_compressed="not-packed" not in name)
    settings = transformers.CompressedTensorsConfig(run_compressed=False)
    read = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", quantization_config=settings)
    weights = {module: each.weight for module, each in linears(read).items()}
    if "not-packed" in name:  # these are rounded at each use
        weights = {module: each(torch.eye(each.in_features)).T for module, each in linears(read).items()}
    record(folder, weights)


def write_gptq(name, folder):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    with tempfile.TemporaryDirectory() as source:
        tiny.save_checkpoint(float_model(), source)
        settings = QuantizeConfig(group_size=32, offload_to_disk=False, **GPTQ[name])
        model = GPTQModel.load(source, settings, device="cpu", dtype=torch.float16)
        model.quantize([{"input_ids": ids, "attention_mask": [1] * 64} for ids in _CALIBRATION], backend=BACKEND.TORCH)
        model.save(str(folder))
    read = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    record(folder, {module: each.dequantize_weight().T for module, each in linears(read.model).items()})


def write_awq(folder):
    """AutoAWQ's own rounding and packing, without its search, which needs an older transformers."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights = float_model(), {}
    for name, layer in linears(model).items():
        rounding = SimpleNamespace(group_size=32, zero_point=True, w_bit=4)
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(rounding, layer.weight.data)
        packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        model.set_submodule(name, packed)
        weights[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    model.save_pretrained(folder)
    declare(folder, transformers.AwqConfig(bits=4, group_size=32).to_dict())
    record(folder, weights)


def write_fp8(name, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 32) if name == "fp8-plain" else None)
    (model := float_model()).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for module in linears(model):
        key = f"{module}.weight"
        tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings))._quantize_one(key, tensors[key])
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    declare(folder, settings.to_dict())
    read = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    record(folder, {module: each.weight for module, each in linears(read).items()})


def declare(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=1))


def tidy(folder):
    """Only what is read, and no record of where it was made."""
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors", "expected.npz"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    declare(folder, {name: value for name, value in settings.items() if name != "meta"})


NAMES = [*COMPRESSED, *GPTQ, "awq", "fp8-plain", "fp8-one-scale"]

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        shutil.rmtree(folder := HERE / name, ignore_errors=True)
        if name in COMPRESSED:
            write_compressed(name, folder)
        elif name in GPTQ:
            write_gptq(name, folder)
        elif name == "awq":
            write_awq(folder)
        else:
            write_fp8(name, folder)
        tidy(folder)
