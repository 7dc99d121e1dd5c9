"""Each of llama.cpp's types keeps its values, at its own size, against the gguf package on random blocks."""

import gguf
import numpy as np
import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.graph_tools.checkpoint.gguf_files.block_types import BLOCK_TYPES, read_blocks
from stillshape.graph_tools.checkpoint.gguf_files.blocks import open_rows, take_columns
from stillshape.graph_tools.checkpoint.gguf_files.header import read_header
from stillshape.graph_tools.weights.pack import pack_band
from tests.graph_tools.checkpoint.gguf_samples.make import TOKEN_IDS
from tests.support.gguf_files import as_floats, random_blocks, with_types, write_gguf
from tests.support.marks import slow_except
from tests.support.tiny import assert_logits_close
from tests.support.weights import manifest_of, relative_error, stored_matrix

# Bits a weight, of the types that are not stored at their own size. Their codes index grids of vectors.
WIDENED = {
    **dict.fromkeys(("IQ3_S", "IQ3_XXS"), 4.1875),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M"), 3.3125),
    **{"IQ1_S": 2.1875, "TQ1_0": 2.0625, "NVFP4": 4.5 + 32 / 1024},  # the last has a float for each row
}


def test_every_quantized_type_of_the_gguf_package_is_read():
    known = {kind.name for kind in gguf.GGMLQuantizationType if hasattr(gguf.quants, kind.name)}
    assert known - set(BLOCK_TYPES) == {"BF16", "Q4_1", "Q5_1"}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_keep_their_values_and_their_size(name):
    data, kind = random_blocks(name, (32, 1024))
    quantized = read_blocks(data.reshape(32, -1, gguf.GGML_QUANT_SIZES[kind][1]).copy(), name)
    assert np.array_equal(quantized.dequantize(1024), gguf.dequantize(data, kind))
    assert pack_band(quantized).panels.size == (WIDENED[name] * 32 * 1024 / 8 if name in WIDENED else data.size)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q2_K", "IQ4_XS", "NVFP4"])
def test_some_columns_or_all_in_another_order_keep_their_values(name, tmp_path):
    data, kind = random_blocks(name, (5, 768))
    entry = read_header(
        write_gguf(tmp_path / "one.gguf", {"general.architecture": "none"}, {"one": (data, kind)})
    ).entries["one"]
    whole, expected, rows = open_rows(entry, 768), gguf.dequantize(data, kind), np.arange(5)
    for columns in slice(256, 512), slice(96, 160), slice(7, 300):
        np.testing.assert_allclose(whole.select((slice(None), columns)).read(rows), expected[:, columns], atol=1e-6)
    for run in 256, 128, 32:
        order = np.random.default_rng(run).permutation(np.arange(768).reshape(-1, run)).ravel()
        np.testing.assert_allclose(take_columns(whole.codes(rows), order).dequantize(), expected[:, order], atol=1e-6)


def assert_kept(values, tensors, tmp_path):
    """It gives the logits of the same weights as floats, and nothing is rounded again."""
    kept = stillshape.export(write_gguf(tmp_path / "kept.gguf", values, tensors), tmp_path / "kept")
    floats = write_gguf(tmp_path / "floats.gguf", values, as_floats(tensors))
    floats = stillshape.export(floats, tmp_path / "floats", precision="float32")
    assert all(entry["kept"] for entry in manifest_of(kept)["details"]["codes"])
    for name, tensor in manifest_of(kept)["details"]["tensors"].items():
        if len(tensor["shape"]) == 2:
            assert (
                relative_error(*(stored_matrix(each, name.removesuffix(".weight"))[1] for each in (kept, floats)))
                < 1e-6
            )
    assert_logits_close(*(TextGenerationPipeline(each).logits(TOKEN_IDS[:6]) for each in (kept, floats)), 0.06)
    return kept


@pytest.mark.parametrize("name", slow_except(["Q2_K", "IQ4_XS", "IQ2_XS"], [*BLOCK_TYPES]))
def test_a_whole_file_of_one_type(name, tmp_path):
    kept = assert_kept(*with_types("k-quants", lambda _: name), tmp_path)
    assert len(stillshape.inspect(kept)["matrices"]) == 1


@pytest.mark.parametrize("sample", ["llama", "qwen3_moe", "gpt_oss", "qwen3_5_text"])
def test_gates_parts_and_experts_keep_their_own_types(sample, tmp_path):
    def kind_of(name):
        return "IQ4_NL" if "gate" in name or "attn_v" in name else "MXFP4"

    kept = assert_kept(*with_types(sample, kind_of), tmp_path)
    assert {entry["source"]: entry["encoding"] for entry in manifest_of(kept)["details"]["codes"]} == {
        "IQ4_NL": "iq4_nl",
        "MXFP4": "mxfp4",
    }


@pytest.mark.parametrize("sample", ["k-quants", "qwen3_moe"])
def test_the_scale_beside_a_matrix_or_an_expert_is_applied(sample, tmp_path):
    """As llama.cpp's converter writes NVFP4. The experts of the small sample are too narrow for it."""
    values, tensors = with_types(sample, lambda name: "Q8_0" if sample == "qwen3_moe" else "NVFP4")
    random = np.random.default_rng(0)
    for name, (data, kind) in list(tensors.items()):
        if name.startswith("blk.") and kind.name in ("NVFP4", "Q8_0"):
            count = len(data) if data.ndim == 3 else 1
            factors = random.uniform(0.3, 3, count) if kind.name == "NVFP4" else random.choice([0.5, 2, 4], count)
            tensors[name.replace(".weight", ".scale")] = factors.astype(np.float32), None
    assert_kept(values, tensors, tmp_path)
    tensors["blk.0.attn_q.input_scale"] = np.ones(1, np.float32), None
    hinted = stillshape.export(write_gguf(tmp_path / "hinted.gguf", values, tensors), tmp_path / "hinted")
    assert (hinted / "weights.bin").read_bytes() == (tmp_path / "kept" / "weights.bin").read_bytes()


def test_a_scale_that_a_type_cannot_take_means_a_second_rounding(tmp_path):
    values, tensors = with_types("k-quants", lambda _: "Q4_K")
    tensors["blk.0.ffn_down.scale"] = np.full(1, 0.3, np.float32), None
    folder = stillshape.export(write_gguf(tmp_path / "scaled.gguf", values, tensors), tmp_path / "out")
    encoding, found = stored_matrix(folder, "layers.0.down")
    assert encoding == "int6" and relative_error(found, as_floats(tensors)["blk.0.ffn_down.weight"][0]) < 0.03
    assert "Q4_K rounded to int6" in stillshape.inspect(folder)["codes"]


@pytest.mark.parametrize(
    ("name", "at", "damage"), [("Q4_K", 2, [0, 0x7C]), ("Q6_K", 208, [1, 0x7E]), ("MXFP4", 0, [255])]
)
def test_a_scale_that_is_no_number_is_refused(name, at, damage, tmp_path):
    values, tensors = with_types("k-quants", lambda _: name)
    tensors["blk.0.ffn_up.weight"][0][-1, at : at + len(damage)] = damage
    with pytest.raises(StillshapeError, match=r"up_proj.* damaged"):
        stillshape.export(write_gguf(tmp_path / "damaged.gguf", values, tensors), tmp_path / "out")
