"""Quantized checkpoints that each format's own tools wrote and read: see quantized_samples/make.py."""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from tests.graph_tools.checkpoint.quantized_samples.make import HERE, NAMES, TOKEN_IDS, declare
from tests.support.encodings import two_of_four
from tests.support.tiny import assert_logits_close, build_model, reference_logits
from tests.support.weights import llama_matrices, manifest_of, relative_error, stored_matrix

KEPT = 5e-4  # the tools' own products are rounded to float16
OUTCOMES = {
    **dict.fromkeys(("w4-symmetric", "w3", "gptq-symmetric"), ("int4", KEPT)),
    **dict.fromkeys(("w4-zero-points", "w4-not-packed", "awq"), ("shifted_int4", KEPT)),
    **dict.fromkeys(("gptq-zero-points", "gptq-v2", "gptq-reordered", "gptq-3-bits"), ("shifted_int4", KEPT)),
    **dict.fromkeys(("w8-packed", "gptq-8-bits"), ("int8", KEPT)),
    **dict.fromkeys(("fp8-by-row", "fp8-by-block", "fp8-plain", "fp8-one-scale"), ("int8", 0.006)),
    "w8a8-pruned": ("sparse_int8", 0.003),
    "w4-groups-of-16": ("int6", 0.025),
}


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_what_the_formats_own_tool_reads(name, tmp_path):
    expected = np.load(HERE / name / "expected.npz")
    assert_logits_close(
        TextGenerationPipeline(HERE / name, precision="float32").logits(TOKEN_IDS), expected["logits"], 3e-3
    )
    folder, (encoding, most) = stillshape.export(HERE / name, tmp_path / "out"), OUTCOMES[name]
    for module, weights in llama_matrices(expected.get).items():
        found, values = stored_matrix(folder, module)
        assert found == encoding and relative_error(values, weights) <= most, module
        assert not values[weights == 0].any()
    assert {entry["kept"] for entry in manifest_of(folder)["details"]["codes"]} == {most < 0.005}
    assert_logits_close(TextGenerationPipeline(folder).logits(TOKEN_IDS), expected["logits"], 0.08)
    assert np.array_equal(*(TextGenerationPipeline(each).logits(TOKEN_IDS) for each in (folder, HERE / name)))


def test_the_samples_hold_the_hard_cases():
    groups = load_file(HERE / "gptq-reordered" / "model.safetensors")["model.layers.0.mlp.up_proj.g_idx"]
    assert (groups.diff() < 0).any()
    assert (
        Checkpoint(HERE / "gptq-zero-points").coded_parts("layers.0.down.weight")[0][0].codes(np.arange(64)).zeros == 0
    ).any()


def changed(name, folder, change):
    shutil.copytree(HERE / name, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")
    return folder


def test_matrices_that_share_an_input_but_not_its_order_are_rounded_again(tmp_path):
    def reverse(tensors):
        tensors["model.layers.0.self_attn.k_proj.g_idx"] = 1 - tensors["model.layers.0.self_attn.k_proj.g_idx"]

    source = changed("gptq-reordered", tmp_path / "source", reverse)
    encoding, values = stored_matrix(stillshape.export(source, tmp_path / "out"), "layers.0.qkv")
    assert encoding == "int6" and relative_error(values, Checkpoint(source).read("layers.0.qkv.weight")) < 0.03


@pytest.mark.parametrize("spoiled", [False, True])
def test_two_of_four_codes_are_kept_in_3_bits(tmp_path, spoiled):
    """As Neural Magic's sparse int4 checkpoints have them. One more code in the last row leaves a matrix dense."""
    random = np.random.default_rng(0)

    def prune(tensors):
        for key in [key for key in tensors if key.endswith("weight_packed")]:
            rows, words = tensors[key].shape
            codes = random.integers(-8, 8, (rows, 8 * words)) * two_of_four(random, rows, 8 * words)
            codes[-1, -4:] = [1, 2, 3 * (spoiled and "down_proj" in key), 0]
            fields = (codes + 8).reshape(rows, words, 8).astype(np.uint32) << np.arange(0, 32, 4, dtype=np.uint32)
            tensors[key] = torch.tensor(np.bitwise_or.reduce(fields, axis=-1).view(np.int32))
            tensors[scale] = tensors[scale := key.replace("packed", "scale")][:, :1]  # one for each row

    source = changed("w4-symmetric", tmp_path / "source", prune)
    folder, checkpoint = stillshape.export(source, tmp_path / "out"), Checkpoint(source)
    for role in "qkv", "out", "gate", "up", "down":
        encoding, values = stored_matrix(folder, f"layers.0.{role}")
        assert encoding == ("int4" if spoiled and role == "down" else "two_of_four")
        assert relative_error(values, checkpoint.read(f"layers.0.{role}.weight")) <= KEPT
    floats = TextGenerationPipeline(source, precision="float32").logits(TOKEN_IDS)
    assert_logits_close(TextGenerationPipeline(folder).logits(TOKEN_IDS), floats, 0.08)


def test_settings_in_a_file_of_their_own_are_read(tmp_path):
    folder = changed("gptq-zero-points", tmp_path / "old", lambda _: None)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StillshapeError, match="has no tensor"):
        TextGenerationPipeline(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    assert np.array_equal(
        *(TextGenerationPipeline(each).logits(TOKEN_IDS) for each in (folder, HERE / "gptq-zero-points"))
    )


def test_codes_under_a_bitmask_are_kept(tmp_path):
    """The layout is that of the float samples in bitmask/."""

    def compress(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            codes, stem = tensors.pop(key), key.removesuffix("weight")
            mask = np.packbits(codes.numpy() != 0, axis=1, bitorder="little")
            tensors |= {f"{stem}compressed": codes[codes != 0], f"{stem}bitmask": torch.tensor(mask)}
            tensors[f"{stem}shape"] = torch.tensor(codes.shape)

    sources = changed("w8a8-pruned", tmp_path / "source", compress), HERE / "w8a8-pruned"
    first, second = (stillshape.export(source, tmp_path / str(index)) for index, source in enumerate(sources))
    assert (first / "weights.bin").read_bytes() == (second / "weights.bin").read_bytes()


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    model = build_model("gpt_oss", hidden_size=64, intermediate_size=32)
    model.save_pretrained(tmp_path / "source")
    tensors, chance = load_file(tmp_path / "source" / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weights in [(name, each) for name, each in model.named_parameters() if each.ndim == 3]:
        shape = weights.shape[0], weights.shape[2], weights.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=chance)
        scales = torch.randint(120, 125, shape, dtype=torch.uint8, generator=chance)
        weights.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        del tensors[name]
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "source" / "model.safetensors")
    declare(tmp_path / "source", {"quant_method": "mxfp4"})
    expected = reference_logits(model, TOKEN_IDS)
    assert_logits_close(TextGenerationPipeline(tmp_path / "source", precision="float32").logits(TOKEN_IDS), expected)
    folder = stillshape.export(tmp_path / "source", tmp_path / "out")
    assert [(entry["encoding"], entry["kept"]) for entry in manifest_of(folder)["details"]["codes"]] == [
        ("mxfp4", True)
    ]
    assert_logits_close(TextGenerationPipeline(folder).logits(TOKEN_IDS[:2]), expected[:2], 0.08)


def test_fp8_experts_may_be_stacked(tmp_path):
    model = build_model("qwen3_moe", hidden_size=64, moe_intermediate_size=32)
    model.save_pretrained(tmp_path)
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32)))
    tensors = dict(model.state_dict())
    for name, weights in [(name, each) for name, each in model.named_parameters() if each.ndim == 3]:
        tensors |= (stored := Fp8Quantize(quantizer)._quantize_one(name, weights.data))
        weights.data = Fp8Dequantize(quantizer)._dequantize_one(*stored.values()).float()
    save_file(tensors, tmp_path / "model.safetensors")
    declare(tmp_path, quantizer.quantization_config.to_dict())
    logits = TextGenerationPipeline(tmp_path, precision="float32").logits(TOKEN_IDS)
    assert_logits_close(logits, reference_logits(model, TOKEN_IDS), 0.01)


@pytest.mark.parametrize(
    "name", ["awq", "gptq-reordered", "w4-zero-points", "w8a8-pruned", "fp8-by-block", "w4-not-packed"]
)
def test_a_part_that_is_missing_or_misshapen_is_an_error(name, tmp_path):
    chance = random.Random(name)
    parts = [key for key in load_file(HERE / name / "model.safetensors") if ".up_proj." in key]
    damages = {
        "missing": None,
        "short": lambda part: part[:-1],
        "wide": lambda part: torch.cat([part] * 3, chance.choice([0, -1])),
        "deep": lambda part: part[None, None],
    }
    for key in parts:
        for label, damage in damages.items():
            if label == "missing" and key.endswith(("g_idx", "zero_point")):
                continue  # both are optional

            def change(tensors, key=key, damage=damage):
                part = tensors.pop(key)
                tensors |= {key: damage(part)} if damage else {}

            with pytest.raises(StillshapeError, match="up_proj"):
                stillshape.export(changed(name, tmp_path / f"{key}-{label}", change), tmp_path / "out")
                pytest.fail(f"{key} {label}")
