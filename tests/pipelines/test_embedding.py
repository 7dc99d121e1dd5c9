"""Embedders and rerankers, against sentence-transformers."""

import functools
import json
import multiprocessing
import random
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import stillshape
from stillshape import EmbeddingPipeline, RerankPipeline, StillshapeError, TextGenerationPipeline
from stillshape.graph_tools.checkpoint.reader import Checkpoint
from stillshape.graph_tools.compression.forward import Forward
from tests.support.encoders import (
    ENCODERS,
    FAMILIES,
    POSITIONS,
    WORDS,
    edit_json,
    random_texts,
    save_embedder,
    save_encoder,
)
from tests.support.exports import CHECKOUT, run_python

TEXTS = [*random_texts([1, 14, 15, 23, 126, 127, 140, POSITIONS - 2]), "", "a [PAD] b [SEP] é"]
EXACT = {"precision": "float32", "num_threads": 1}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    @functools.cache
    def make(family="bert"):
        return save_embedder(tmp_path_factory.mktemp(family), family, "lasttoken" if family == "qwen3" else "mean")

    return make


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("reranker"), reranks=True)


@pytest.fixture
def copy(embedder, tmp_path):
    return shutil.copytree(embedder(), tmp_path / "copy")


def assert_as_oracle(folder, texts=TEXTS, **options):
    expected = SentenceTransformer(str(folder)).encode(texts, prompt_name=options.get("prompt_name"), batch_size=1)
    found = EmbeddingPipeline(folder, **EXACT)(texts, **options)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, atol=2e-4 * np.ptp(expected))


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds_and_is_bit_identical_in_any_batch(embedder, family):
    assert_as_oracle(embedder(family))
    pipe, chance = EmbeddingPipeline(embedder(family), num_threads=1), random.Random(0)
    alone = np.stack([pipe(text) for text in TEXTS])
    for threads in 2, 3:
        order = chance.choices(range(len(TEXTS)), k=30)
        with EmbeddingPipeline(embedder(family), num_threads=threads) as other:
            assert np.array_equal(other([TEXTS[index] for index in order]), alone[order])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_steps_that_calibration_runs_are_the_same(embedder, family):
    oracle = SentenceTransformer(str(embedder(family)))
    forward = Forward(Checkpoint(embedder(family)))
    x = forward.embed(np.array(oracle.tokenizer([TEXTS[6]])["input_ids"]))
    for index in range(len(forward.model.layers)):
        x = forward.layer(index, x)
    expected = oracle.encode(TEXTS[6], output_value="token_embeddings").numpy()
    np.testing.assert_allclose(forward.head_input(x)[0], expected, atol=2e-4 * np.ptp(expected))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in ENCODERS),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True, "mlp_bias": True}),
    ],
)
def test_each_encoder_reranks(tmp_path, family, changes):
    folder = save_encoder(tmp_path, family, reranks=True, **changes)
    pipe, oracle = RerankPipeline(folder, **EXACT), CrossEncoder(str(folder))
    documents = [*TEXTS[:-2], *random_texts([147, 148, 149, 150, 400], 1)]
    for query in random_texts([5, 148, 149, 170], 2):
        expected = oracle.predict([(query, document) for document in documents])
        np.testing.assert_allclose(pipe(query, documents, truncate=True), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}),
        (None, None),
    ],
)
def test_a_rerankers_activation_and_prompt(reranker, tmp_path, file, setting):
    if file:
        edit_json(shutil.copytree(reranker, tmp_path, dirs_exist_ok=True) / file, **setting)
    else:
        prompts = {"prompts": {"ask": "Find "}, "default_prompt_name": "ask"}
        CrossEncoder(str(reranker), activation_fn=torch.nn.Identity(), **prompts).save(
            str(tmp_path), create_model_card=False
        )
    expected = CrossEncoder(str(tmp_path)).predict([("an owl", text) for text in TEXTS[:5]])
    np.testing.assert_allclose(RerankPipeline(tmp_path, **EXACT)("an owl", TEXTS[:5]), expected, atol=3e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_module_and_prompt(tmp_path, include_prompt):
    torch.manual_seed(0)
    after = [modules.Dense(384, 40), modules.Dropout(), modules.LayerNorm(40), modules.Dense(40, 24, False, None)]
    prompts = {"prompts": {"query": "Ask for ", "topic": "About "}, "default_prompt_name": "topic"}
    modes = list(modules.Pooling.POOLING_MODES)
    folder = save_embedder(tmp_path, "bert", modes, [*after, modules.Normalize()], include_prompt, **prompts)
    for name in None, "query", "document":
        assert_as_oracle(folder, TEXTS[:5], prompt_name=name)
    pipe = EmbeddingPipeline(folder, **EXACT)
    cut = SentenceTransformer(str(folder)).encode(TEXTS[:3], truncate_dim=7, normalize_embeddings=True)
    np.testing.assert_allclose(pipe(TEXTS[:3], dimensions=7), cut, atol=1e-4)
    assert pipe.dimensions == 24 and pipe.prompts["topic"] == "About "
    (folder / "2_Dense" / "model.safetensors").write_bytes(
        safetensors.numpy.save(
            {"linear.weight": np.ones((40, 384), "f") / 99, "linear.bias": np.arange(40, dtype="f") / 40}
        )
    )
    assert_as_oracle(folder, TEXTS[:2])  # and not the conversion of the old weights


def test_files_of_older_versions(copy):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    (copy / "1_Pooling" / "config.json").write_text(json.dumps({"word_embedding_dimension": 64, **flags}))
    (copy / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    edit_json(copy / "config_sentence_transformers.json", truncate_dim=70)
    tensors = safetensors.numpy.load_file(copy / "model.safetensors")
    renamed = {
        f"bert.{name}".replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in tensors.items()
    }
    safetensors.numpy.save_file(renamed, copy / "model.safetensors", {"format": "pt"})
    assert_as_oracle(copy, truncate=True)
    (copy / "tokenizer.json").unlink()
    (copy / "vocab.txt").write_text("\r\n".join(WORDS) + "\r\n")
    (copy / "tokenizer_config.json").write_text('{"truncation_side": "left"}')
    assert_as_oracle(copy, truncate=True)


def test_nomics_own_fields_and_transformers_names(embedder, tmp_path):
    import transformers

    folder = shutil.copytree(embedder("nomic_bert"), tmp_path / "copy")
    expected = EmbeddingPipeline(folder, **EXACT)(TEXTS)
    for is_own in True, False:
        transformers.AutoModel.from_pretrained(embedder("nomic_bert")).save_pretrained(
            folder, save_original_format=is_own
        )
        assert any("Wqkv" in name for name in safetensors.numpy.load_file(folder / "model.safetensors")) == is_own
        own = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_inner": 96, "rotary_emb_base": 1000, "prenorm": False}
        (folder / "config.json").write_text(json.dumps({"model_type": "nomic_bert", "vocab_size": len(WORDS), **own}))
        assert np.array_equal(EmbeddingPipeline(folder, **EXACT)(TEXTS), expected)
    edit_json(folder / "config.json", moe_every_n_layers=2)
    with pytest.raises(StillshapeError, match="moe_every_n_layers"):
        EmbeddingPipeline(folder)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "remote code"),
        ("config.json", {"architectures": ["BertForTokenClassification"]}, "architectures"),
        ("config.json", {"model_type": "t5"}, "'t5' is not supported as an embedder"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling/config.json has pooling_mode"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "none"}, "default_prompt_name"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM", "path": "2_LSTM"}, "module LSTM"),
        ("modules.json", {"type": "own.Normalize", "path": ""}, "module own.Normalize"),
        ("modules.json", {"type": "sentence_transformers.models.Dense", "path": "../x"}, "not a folder beside it"),
        ("modules.json", {"path": ""}, "no list of modules"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(copy, file, changes, named):
    if file == "modules.json":
        (copy / file).write_text(json.dumps([*json.loads((copy / file).read_text()), changes]))
    else:
        edit_json(copy / file, **changes)
    with pytest.raises(StillshapeError, match=named):
        EmbeddingPipeline(copy)


def test_a_classifier_is_no_reranker(tmp_path):
    with pytest.raises(StillshapeError, match="3 labels"):
        RerankPipeline(save_encoder(tmp_path, reranks=True, num_labels=3))


def test_the_wrong_kind_of_model_names_the_right_call(embedder, reranker, tiny, tmp_path):
    models = {
        EmbeddingPipeline: embedder("qwen3"),
        RerankPipeline: reranker,
        TextGenerationPipeline: tiny("llama").folder,
    }
    for right, model in models.items():
        for given in model, stillshape.export(model, tmp_path / right.__name__):
            for wrong in models.keys() - {right}:
                with pytest.raises(StillshapeError, match=f"Use {right.__name__}"):
                    wrong(given)


def test_a_text_that_is_too_long(embedder, reranker):
    pipe, (fits, over) = EmbeddingPipeline(embedder(), **EXACT), random_texts([POSITIONS - 2, POSITIONS - 1])
    with pytest.raises(StillshapeError, match=rf"Text 257 has {POSITIONS + 1} tokens.*truncate"):
        pipe(["a"] * 256 + [fits, over])
    with pytest.raises(StillshapeError, match=rf"Document 1, with the query, has {POSITIONS + 2} tokens"):
        RerankPipeline(reranker)("a", ["b", fits])
    with pytest.raises(StillshapeError, match="larger sequence_length"):
        EmbeddingPipeline(embedder(), sequence_length=16)(fits)
    assert_as_oracle(embedder(), [over, " " * 40_000 + over * 9, "a" + " " * 9000 + "b", over * 100], truncate=True)


def test_a_huge_text_is_not_tokenized_to_its_end(embedder, monkeypatch):
    pipe, seen = EmbeddingPipeline(embedder()), []
    backend = pipe._model._reader._backend

    class Counting:
        def encode_batch_fast(self, texts, **options):
            seen.extend(map(len, texts))
            return backend.encode_batch_fast(texts, **options)

    monkeypatch.setattr(pipe._model._reader, "_backend", Counting())
    with pytest.raises(StillshapeError, match="Text 0 has over"):
        pipe("an old owl " * 1_000_000)
    assert 0 < sum(seen) < 50 * POSITIONS


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", None], {}, "Text 1: .*NoneType"),
        (pd.Series(["a", float("nan")]), {}, "Text 1: .*float"),
        (["\ud800"], {}, "Text 0: .*Unicode"),
        ([[1, 2]], {}, "Text 0: .*list"),
        ({"a"}, {}, "sequence of texts"),
        (pd.DataFrame({"text": ["a"]}), {}, "not DataFrame"),
        (["a"], {"dimensions": 65}, "vectors have 64"),
        (["a"], {"dimensions": 0}, "at least 1"),
        (["a"], {"prompt_name": "qeury"}, "no prompt named 'qeury'"),
        (["a"], {"truncate": "no"}, "True or False"),
    ],
)
def test_bad_arguments(embedder, texts, options, message):
    with pytest.raises(StillshapeError, match=message):
        EmbeddingPipeline(embedder())(texts, **options)


def test_any_sequence_from_any_thread_and_after_a_fork(embedder):
    pipe = EmbeddingPipeline(embedder())
    expected = pipe(TEXTS)
    assert pipe([]).shape == (0, 64)
    for texts in tuple(TEXTS), np.array(TEXTS), pd.Series(TEXTS, index=range(len(TEXTS), 0, -1)):
        assert np.array_equal(pipe(texts), expected)
    with ThreadPoolExecutor(4) as pool:
        for start, found in enumerate(pool.map(lambda start: pipe(TEXTS[start:]), range(len(TEXTS)))):
            assert np.array_equal(found, expected[start:])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not np.array_equal(pipe(TEXTS), expected))
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
    pipe.close()
    with pytest.raises(StillshapeError, match="closed"):
        pipe("a")


def test_a_long_list_takes_little_beside_its_vectors(embedder):
    pipe, texts = EmbeddingPipeline(embedder(), num_threads=1), random_texts([20] * 3000)
    tracemalloc.start()
    vectors = pipe(texts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < vectors.nbytes + 8 * 22 * len(texts)


@pytest.mark.parametrize(
    "options",
    [{"precision": "float16"}, {"precision": "int4"}, pytest.param({"sparsity": 0.5}, marks=pytest.mark.slow)],
    ids=str,
)
def test_precisions_and_pruning(embedder, tmp_path, options):
    if "sparsity" in options:
        (text := tmp_path / "text.txt").write_text(random_texts([12000])[0])
        options = options | {"calibration": text}
    out = stillshape.export(embedder("mpnet"), tmp_path / "out", **options)
    report, exact = stillshape.inspect(out), EmbeddingPipeline(embedder("mpnet"), **EXACT)(TEXTS)
    least = 0.99999 if options.get("precision") == "float16" else 0.8
    assert cosines(EmbeddingPipeline(out)(TEXTS), exact).min() > least and stillshape.verify(out)["ok"]
    assert report["task"] == "embed" and (least > 0.9 or 0.85 < report["quality"]["cosine"] < 1)
    assert "sparsity" not in options or any("sparse" in name for name in report["matrices"])


def test_what_an_embedder_cannot_be_exported_with(embedder, tmp_path):
    for options, message in [
        ({"form": "portable"}, "fused form only"),
        ({"calibration": "self"}, "text file"),
        ({"precision": "int4", "max_kl": 1}, "max_kl"),
    ]:
        with pytest.raises(StillshapeError, match=message):
            stillshape.export(embedder(), tmp_path / "out", **options)
    pooling = stillshape.export(embedder(), tmp_path / "out") / "pooling.safetensors"
    pooling.write_bytes(pooling.read_bytes().replace(b'"mean"', b'"cls" '))
    with pytest.raises(StillshapeError, match="damaged"):
        EmbeddingPipeline(pooling.parent)


REAL_TEXTS = [
    *(text for text in (CHECKOUT / "LICENSE").read_text().split("\n\n")[:24] if text.strip()),
    *("hi", "no", "?", "", "Grüße aus Köln  \n 你好世界 🙂 ", "a <pad> b [SEP] c </s>", "def f(x):\n\treturn x"),
]


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.slow),
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in (
                *("sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"),
                *("FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"),
            )
        ),
    ],
)
def test_real_embedders(model):
    found = cosines(
        EmbeddingPipeline(model)(REAL_TEXTS, truncate=True), SentenceTransformer(model).encode(REAL_TEXTS, batch_size=4)
    )
    worst, second = np.sort(found)[:2]
    print(f"{model}: the worst cosines are {worst:.5f} and {second:.5f}")
    # docs/embeddings.md gives the reasons for these two.
    assert worst > 0.99 and ("ModernBERT" in model or (second if "mpnet" in model else worst) > 0.999)


@pytest.mark.slow
def test_a_real_reranker():
    model, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "What does the word Licensor mean?"
    expected = CrossEncoder(model).predict([(query, text) for text in REAL_TEXTS if text], batch_size=4)
    error = np.abs(
        RerankPipeline(model)(query, list(filter(None, REAL_TEXTS)), truncate=True) - expected
    ).max() / np.ptp(expected)
    print(f"{model}: the worst score is off by {error:.2%} of their range")
    assert error < 0.01


@pytest.mark.slow
def test_the_example_answers_from_files(tmp_path):
    (tmp_path / "office.txt").write_text("The office opens at nine. The spare key is kept in the blue teapot.")
    (tmp_path / "garden.md").write_text("Tomatoes need sun and water. " * 60)
    done = run_python(CHECKOUT / "examples" / "answer_from_files.py", tmp_path, "Where is the spare key?")
    assert "teapot" in done.stdout and "Sources: office.txt" in done.stdout, done.stderr
