"""Checkpoints that compressed-tensors wrote, and the refusal of other compressed ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stillshape import StillshapeError
from stillshape.graph_tools.checkpoint.reader import Checkpoint

SAMPLES = Path(__file__).parent / "bitmask"
LAYOUTS = ["sparse-bitmask-0.6.0", "sparse-bitmask-0.10.2", "sparse-24-bitmask-0.10.2"]
UP = "model.layers.0.mlp.up_proj"


def assert_same_tensors(folder, dense):
    sparse, dense = Checkpoint(folder), Checkpoint(dense)
    for name in dense.names:
        np.testing.assert_array_equal(sparse.read(name), dense.read(name))
        np.testing.assert_array_equal(sparse.read(name, 1, 2), dense.read(name, 1, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_as_the_dense_checkpoint(layout):
    assert any(key.endswith(".bitmask") for key in load_file(SAMPLES / layout / "model.safetensors"))
    assert_same_tensors(SAMPLES / layout, SAMPLES / "dense")


@pytest.mark.parametrize("name", ["gpt2", "codegen"])  # transposed, and with rows in another order
def test_tensors_split_over_shards_and_rearranged(tiny, tmp_path, name):
    dense, sparse = (shutil.copytree(tiny(name).folder, tmp_path / part) for part in ("dense", "sparse"))
    tensors = {key: value * (value > 0) for key, value in load_file(dense / "model.safetensors").items()}
    save_file(tensors, dense / "model.safetensors")
    (sparse / "model.safetensors").unlink()
    parts = {
        "compressed": lambda value: value[value != 0],
        "bitmask": lambda value: torch.from_numpy(np.packbits(value.numpy() != 0, axis=-1, bitorder="little")),
        "shape": lambda value: torch.tensor(value.shape),
    }
    for part, make in parts.items():
        save_file({f"{key}.{part}": make(value) for key, value in tensors.items()}, sparse / f"{part}.safetensors")
    index = {"weight_map": {f"{key}.{part}": f"{part}.safetensors" for key in tensors for part in parts}}
    (sparse / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_same_tensors(sparse, dense)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("bitmask", torch.zeros_like),
        ("bitmask", lambda mask: mask.flip(1)),  # as many bits as before, some of them past the row's end
        ("bitmask", lambda mask: mask[1:]),
        ("bitmask", None),
        ("compressed", lambda values: values[1:]),
        ("compressed", lambda values: values.to(torch.int8)),
        ("shape", lambda shape: -shape),
        ("shape", lambda shape: shape.float()),
        ("shape", lambda shape: shape[:0]),
    ],
)
def test_damage_is_an_error(tmp_path, layout, part, damage):
    folder = shutil.copytree(SAMPLES / layout, tmp_path / "model")
    tensors = load_file(SAMPLES / layout / "model.safetensors")
    original = tensors.pop(f"{UP}.{part}")
    save_file(tensors | ({f"{UP}.{part}": damage(original).clone()} if damage else {}), folder / "model.safetensors")
    with pytest.raises(StillshapeError, match="up_proj"):
        Checkpoint(folder).read("layers.0.up.weight")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 7}, "bits = 7"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotates"),
        ({"quant_method": "compressed-tensors", "config_groups": {"0": {}}, "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"sparsity_config": {"format": "marlin-24"}}, "marlin-24"),
    ],
)
def test_other_compressed_checkpoints_are_refused_by_name(tmp_path, settings, named):
    config = json.loads((SAMPLES / "dense" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))
    with pytest.raises(StillshapeError, match=named):
        Checkpoint(tmp_path)
