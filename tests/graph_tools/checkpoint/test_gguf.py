"""GGUF files that llama.cpp's own tools wrote: see gguf_samples/make.py."""

import random
import resource
import shutil
import unicodedata

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline, cache, patches
from stillshape.graph_tools.checkpoint.formats import open_reader
from stillshape.graph_tools.checkpoint.gguf_files.blocks import open_rows
from stillshape.graph_tools.checkpoint.gguf_files.header import read_header
from stillshape.graph_tools.checkpoint.gguf_files.tokenizer import GgufTokenizer
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.kept_codes import CodeKeeper
from stillshape.graph_tools.gguf_names import choose_model
from tests.graph_tools.checkpoint.gguf_samples.make import CHANGES, HERE, SCORED, TOKEN_IDS, TYPES
from tests.support import tiny
from tests.support.exports import CHECKOUT, run_python, run_stillshape
from tests.support.gguf_files import read_gguf, write_gguf
from tests.support.tokenizers import sentencepiece_style
from tests.support.weights import llama_matrices, manifest_of, relative_error, stored_matrix

VOCABULARIES = CHECKOUT.parent / "shared" / "gguf-vocabularies"
LLAMA, SPLIT = HERE / "llama.gguf", HERE / "split-00001-of-00002.gguf"


def rewritten(source, target, changes=None, tensors=None):
    """A copy by the gguf package, with keys changed or, where None, removed."""
    values, stored = read_gguf(source)
    return write_gguf(
        target, values | (changes or {}), stored | {name: (each, None) for name, each in (tensors or {}).items()}
    )


@pytest.mark.parametrize("name", CHANGES)
def test_every_architecture_gives_the_logits_of_its_checkpoint(name, tmp_path):
    file, expected = HERE / f"{name}.gguf", np.load(HERE / f"{name}.npy")
    tiny.assert_logits_close(TextGenerationPipeline(file, precision="float32").logits(TOKEN_IDS)[SCORED], expected)
    folder = stillshape.export(file, tmp_path / "kept")
    assert all(entry["kept"] for entry in manifest_of(folder)["details"]["codes"] if entry["source"] == "Q8_0")
    # So narrow a model feels the rounding of its inputs, so the weights are compared as well.
    tiny.assert_logits_close(TextGenerationPipeline(folder).logits(TOKEN_IDS)[SCORED], expected, 0.2)
    keeper = CodeKeeper(checkpoint := Checkpoint(file))
    for tensor in checkpoint.names:
        module, shape = tensor.removesuffix(".weight"), checkpoint.shape(tensor)
        if len(shape) == 2 and (target := keeper.target(module)):
            parts = [keeper.encode(module, slice(rows.start, rows.stop), each, None) for each, rows in target.parts]
            kept = np.concatenate([part.dequantize(shape[1]) for part in parts])
            np.testing.assert_allclose(kept, checkpoint.read(tensor), rtol=5e-4 if "projection" in tensor else 0)


def test_the_samples_cover_every_architecture_that_the_converter_writes():
    found = {open_reader(HERE / f"{name}.gguf").config()["model_type"] for name in CHANGES}
    as_another = {"mistral", "gemma4_unified_text", "glm4_moe_lite", "qwen3_vl_text", "qwen3_vl_moe_text"}
    assert set(patches.MODEL_TYPES) - found == {"codegen", "gptj", "opt"} | as_another


EXACT, CLOSE = 1e-7, 1e-3  # the second has only its zero points rounded to float16
ENCODINGS = {
    "legacy": {
        "qkv": ("int4", EXACT),
        "out": ("int5", EXACT),
        "gate": ("shifted_int4", CLOSE),
        "up": ("shifted_int5", CLOSE),
        "down": ("int8", EXACT),
    },
    "k-quants": {"qkv": ("q4_k q6_k", EXACT), "out": ("q5_k", EXACT), "up": ("q4_k", EXACT), "down": ("q3_k", EXACT)},
    "others": {
        "qkv": ("iq4_nl iq4_xs iq3_s", EXACT),
        "out": ("mxfp4", EXACT),
        "gate": ("ternary", EXACT),
        "up": ("int4", EXACT),
        "down": ("int8", 0.01),
    },
}


@pytest.mark.parametrize("name", TYPES)
def test_every_type_is_read_as_the_gguf_package_reads_it(name, tmp_path, capsys):
    tensors = {
        each.name: gguf.dequantize(each.data, each.tensor_type)
        for each in gguf.GGUFReader(HERE / f"{name}.gguf").tensors
    }

    def matrix(role):
        rows = tensors[f"blk.0.{role}.weight"]
        return rows.reshape(-1, 16, 2, 256).swapaxes(1, 2).reshape(-1, 256) if role in ("attn_q", "attn_k") else rows

    expected = llama_matrices(matrix, ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"))
    floats = stillshape.export(HERE / f"{name}.gguf", tmp_path / "floats", precision="float32")
    for module, values in {**expected, "embedding": tensors["token_embd.weight"]}.items():
        np.testing.assert_allclose(stored_matrix(floats, module)[1], values, atol=1e-6)

    kept = stillshape.export(HERE / f"{name}.gguf", tmp_path / "kept")
    said = capsys.readouterr().err
    assert stillshape.inspect(kept)["codes"] in said and "kept as" in said and "rounded to" not in said
    for role, (encoding, most) in ENCODINGS[name].items():
        found, values = stored_matrix(kept, f"layers.0.{role}")
        assert found == encoding and relative_error(values, expected[f"layers.0.{role}"]) <= most, role
    logits = [TextGenerationPipeline(each).logits(TOKEN_IDS[:1]) for each in (kept, floats)]
    tiny.assert_logits_close(*logits, 0.05 + 2 * max(most for _, most in ENCODINGS[name].values()))


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_1"])
def test_blocks_of_one_value_are_kept(kind, tmp_path):
    values = np.repeat(np.array([[0], [0.5], [-3], [1]], np.float32), 32, 1) + np.eye(4, 32, -3, np.float32) * 2**-20
    kind = gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(tmp_path / "flat.gguf", "none")
    writer.add_tensor("flat", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    codes = open_rows(read_header(tmp_path / "flat.gguf").entries["flat"], 32).codes(np.arange(4))
    assert np.abs(codes.zeros).max() < 100
    np.testing.assert_allclose(codes.dequantize(), values, atol=1e-5)


def test_a_precision_that_is_asked_for_is_given(tmp_path, capsys):
    assert TextGenerationPipeline(HERE / "legacy.gguf").precision == "int4"
    same = stillshape.export(LLAMA, tmp_path / "same", precision="int8")
    assert manifest_of(same)["details"]["codes"] and "again" not in capsys.readouterr().err
    smaller = stillshape.export(LLAMA, tmp_path / "smaller", precision="int4")
    assert "codes" not in manifest_of(smaller)["details"] and "rounds it again" in capsys.readouterr().err


def test_the_other_forms_take_a_file_too(tmp_path):
    folder = stillshape.export(HERE / "llama3.gguf", tmp_path / "out", form="portable", precision="float32")
    tiny.assert_logits_close(TextGenerationPipeline(folder).logits(TOKEN_IDS)[SCORED], np.load(HERE / "llama3.npy"))


def test_a_file_alone_chats_without_torch():
    expected = tiny.build_tokenizer().apply_chat_template(
        [{"role": "user", "content": "née 12"}], add_generation_prompt=True
    )
    code = (
        "import sys, stillshape; pipe = stillshape.TextGenerationPipeline(sys.argv[1]);"
        "print(pipe.chat([{'role': 'user', 'content': 'née 12'}], max_new_tokens=5).generations[0].token_ids);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    done = run_python("-c", code, LLAMA)
    answer = TextGenerationPipeline(LLAMA)(expected["input_ids"], max_new_tokens=5).generations[0].token_ids
    assert (done.returncode, done.stdout) == (0, f"{answer}\n"), done.stderr


def test_a_split_file_opens_by_any_part_or_by_its_folder(tmp_path):
    for part in HERE.glob("split-*"):
        shutil.copy(part, tmp_path)
    for path in tmp_path, *tmp_path.iterdir():
        pipe = TextGenerationPipeline(path, precision="float32")
        tiny.assert_logits_close(pipe.logits(TOKEN_IDS)[SCORED], np.load(HERE / "llama.npy"))
    for text in "red bee", "x, y?", "naïve\n 🙂":
        assert pipe.tokenizer.encode(text) == sentencepiece_style().encode(text)
    (tmp_path / SPLIT.name).rename(tmp_path / "renamed.gguf")
    for path, message in (tmp_path / "renamed.gguf", "in 2 files"), (next(tmp_path.glob("split*")), "00001-of-00002"):
        with pytest.raises(StillshapeError, match=message):
            TextGenerationPipeline(path)


FILES = [
    *("M-Q4_K_M.gguf", "M-Q4_K_S.gguf", "M.f16.gguf", "M-BF16.gguf", "mmproj-M-F16.gguf", "README.md"),
    *("Q8_0/M-Q8_0-00002-of-00002.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf", "M-Q2_K.gguf", "M-UD-Q2_K.gguf"),
    *("M-Q5_0.gguf", "M-Q5_0-00001-of-00002.gguf", "M-Q5_0-00002-of-00002.gguf", "Q5_0/m-q5_0-00001-of-00003.gguf"),
    *(f"{kind}-M-Q4_K_M.gguf" for kind in ("mtp", "dflash", "eagle3", "drafts/dspark")),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        *(("q4_k_m", "M-Q4_K_M.gguf"), ("F16", "M.f16.gguf"), ("Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf")),
        *(("UD-Q2_K", "M-UD-Q2_K.gguf"), ("M-Q2_K.gguf", "M-Q2_K.gguf"), ("Q5_0", "M-Q5_0.gguf")),
        ("M-Q5_0-00002-of-00002.gguf", "M-Q5_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_names_one_file(tag, chosen):
    assert choose_model(FILES, tag, "org/repo", ":") == chosen


@pytest.mark.parametrize(
    ("tag", "message"), [(None, "several"), ("Q2_K", "several"), ("Q4_K", "no GGUF file for Q4_K")]
)
def test_a_tag_that_names_no_one_file_gets_the_choices(tag, message):
    with pytest.raises(StillshapeError, match=f"{message}.*M-UD-Q2_K.gguf"):
        choose_model(FILES, tag, "org/repo", ":")


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, {}, "PEFT"),
        ({"tokenizer.ggml.pre": "chatglm-bpe"}, {}, "pre-tokenizer 'chatglm-bpe'"),
        ({"tokenizer.ggml.pre": None}, {}, "no pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, {}, "'t5'"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "tokenizer in .* is damaged"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv = 8.0"),
        ({"llama.attention.causal": False}, {}, "causal"),
        ({"llama.rope.scaling.type": "other"}, {}, "rope.scaling.type"),
        ({"llama.embedding_length": None}, {}, "no llama.embedding_length"),
        ({"llama.attention.head_count": "four"}, {}, "metadata"),
        ({"llama.feed_forward_length": 96}, {}, "ffn_gate.weight .* has shape"),
        ({"llama.block_count": 1}, {}, "blk.1."),
        ({"llama.block_count": 2**30}, {}, "block_count"),
        ({"prism.hadamard.version": 1}, {}, "rotated"),
        ({}, {"blk.0.attn_q.scale": np.ones(2, np.float32)}, "blk.0.attn_q.scale"),
        ({}, {"blk.0.attn_norm.scale": np.ones(1, np.float32)}, "blk.0.attn_norm.scale"),
        ({}, {"token_embd.scale": np.ones(1, np.float32)}, "token_embd.scale"),
        ({}, {"blk.0.attn_q.scale": np.full(1, np.nan, np.float32)}, "NaN"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, tensors, message, tmp_path):
    before = cache.entries()
    with pytest.raises(StillshapeError, match=message):
        TextGenerationPipeline(rewritten(LLAMA, tmp_path / "changed.gguf", changes, tensors))
    assert cache.entries() == before


@pytest.mark.parametrize("name", ["llama", "gemma4_text", "qwen3_5_moe_text", "k-quants"])
def test_damage_gives_a_model_or_a_clear_error(name, tmp_path):
    chance, whole, errors = random.Random(name), (HERE / f"{name}.gguf").read_bytes(), 0
    header = min(entry.offset for entry in read_header(HERE / f"{name}.gguf").entries.values())
    for trial in range(40):
        data = bytearray(whole[: chance.randrange(len(whole) - 64)] if trial % 8 == 0 else whole)
        for _ in range(3 if trial % 8 else 0):
            data[chance.randrange(chance.choice([1200, header]))] = chance.choice([0, 1, 255, chance.randrange(256)])
        (tmp_path / "damaged.gguf").write_bytes(data)
        try:
            stillshape.export(tmp_path / "damaged.gguf", tmp_path / str(trial))
            assert trial % 8, "a truncated file was converted"
        except StillshapeError:
            errors += 1
            assert not (tmp_path / str(trial)).exists()
    assert errors > 20


def test_a_huge_count_is_refused_under_a_memory_cap(tmp_path):
    data = bytearray(LLAMA.read_bytes())
    at = data.index(b"tokenizer.ggml.token_type") + len("tokenizer.ggml.token_type") + 4
    data[at : at + 12] = (0).to_bytes(4, "little") + (2**31).to_bytes(8, "little")
    with (tmp_path / "huge.gguf").open("wb") as file:
        file.write(data)
        file.truncate(2**26)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    done = run_stillshape("export", tmp_path / "huge.gguf", tmp_path / "out", preexec_fn=cap)
    assert done.returncode == 1 and "the limit is" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["gemma4_text", "k-quants"])
def test_the_header_is_read_as_the_gguf_package_reads_it(name):
    header, reader = read_header(HERE / f"{name}.gguf"), gguf.GGUFReader(HERE / f"{name}.gguf")
    assert header.metadata == {
        key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")
    }
    listed = [(each.name, each.tensor_type, tuple(each.shape[::-1]), each.data_offset) for each in reader.tensors]
    assert [(each.name, each.kind, each.shape, each.offset) for each in header.entries.values()] == listed


@pytest.mark.skipif(not VOCABULARIES.is_dir(), reason="needs llama.cpp's vocabulary files")
@pytest.mark.parametrize(
    "name", ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
)
def test_published_vocabularies_give_transformers_ids(name, tmp_path):
    file = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    GgufTokenizer(file, read_header(file).metadata).write(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix("\n")
    texts = texts.removesuffix("\n__ggml_vocab_test__").split("\n__ggml_vocab_test__\n")
    for text, line in zip(texts, file.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):  # transformers composes it first
            continue
        assert tokenizer.encode(text, add_special_tokens=False).ids == [*map(int, line.split())], text
        assert tokenizer.decode([*map(int, line.split())]) == text
