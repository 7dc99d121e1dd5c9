"""Prediction heads and Gemma's assistant. A wrong one only looks slow, so their own logits meet an oracle."""

import functools
import itertools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.graph_tools.gguf_names import head_name
from stillshape.pipelines.engines.protocol import Segment
from tests.graph_tools.checkpoint.gguf_samples.make import HERE, SCORED, TOKEN_IDS
from tests.support import heads
from tests.support.gguf_files import read_gguf, write_gguf
from tests.support.marks import slow_except
from tests.support.tiny import VOCABULARY, assert_logits_close, random_ids

WITH_HEADS = ["qwen3_5_text", "glm4_moe_lite", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "deepseek_v3"]
PROMPTS = [random_ids(70) + random_ids(count, count) for count in (0, 1, 40)] + [[5], [7, 8, 9] * 9]


@pytest.fixture(scope="module")
def headed(tiny, tmp_path_factory):
    @functools.cache
    def make(name):
        return heads.add_head(shutil.copytree(tiny(name).folder, tmp_path_factory.mktemp("head") / name), name)

    return make


@pytest.fixture(scope="module")
def assistant(tiny, tmp_path_factory):
    return functools.cache(lambda name: heads.save_assistant(tiny(name).model, tmp_path_factory.mktemp("assistant")))


def guesses_of(pipe):
    """Makes guessing pay. Returns a list that gets, for each step's first request, its tokens and the head's logits."""
    pipe._loop._clock = itertools.count().__next__
    proposer, seen = pipe._loop._running[1].proposer, []
    proposer._hits.rate = lambda *_: 0.5
    unread, read = proposer.model.unread, proposer.model.read

    def noted_unread(slot, request):
        seen.append((list(request.token_ids), []))
        return unread(slot, request)

    def noted_read(tokens, panels):
        logits = read(tokens, panels)
        seen[-1][1].append(next(iter(logits.values())).copy())
        return logits

    proposer.model.unread, proposer.model.read = noted_unread, noted_read
    return seen


def head_logits(pipe, ids):
    engine, rows = pipe._loop.engines[0], len(ids) - 1
    engine.step([Segment(0, 0, ids[:-1], 0, hidden_rows=rows)])
    hidden, parts = engine.outputs["hidden"], []
    for row in range(rows):
        parts.append(engine.draft([Segment(0, row, [ids[row + 1]], 1)], hidden[row : row + 1], None)["logits"].copy())
    return np.concatenate(parts)


@pytest.mark.parametrize("name", slow_except(WITH_HEADS[:2], WITH_HEADS))
@torch.no_grad()
def test_every_guess_has_the_logits_of_transformers_head(headed, name):
    """After chunks of a prompt, a reused prefix, rejected guesses, and guesses of its own."""
    pipe = TextGenerationPipeline(headed(name), precision="float32", slots=1, engine_options={"chunk_length": 7})
    (model, head), seen = heads.reference_head(headed(name)), guesses_of(pipe)
    first = PROMPTS[0] + list(pipe(PROMPTS[0], num_tokens_to_generate=8).generations[0].token_ids)
    assert pipe([*first, 3, 4], num_tokens_to_generate=6).generations[0].timings.cached_tokens >= len(first) - 1
    checked = [(ids, rows) for ids, rows in seen if rows]
    assert len(checked) > 5 and max(len(rows) for _, rows in checked) > 1
    for ids, rows in checked:
        hidden, following = model.model(torch.tensor([ids[:-1]])).last_hidden_state, ids[1:]
        for logits in rows[:2]:
            positions = torch.arange(1, len(following) + 1)[None]
            own = head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([following]))[:, -1:]
            assert_logits_close(logits[None], head.shared_head(own)[0].numpy(), 1e-4)
            hidden, following = torch.cat([hidden, own], 1), [*following, int(logits[:256].argmax())]
            if logits.argmax() >= 256:  # the end token is never guessed here
                break


@pytest.mark.parametrize("name", ["qwen3_5_text", "glm4_moe_lite", "nemotron_h"])
def test_a_head_in_a_gguf_file_or_beside_it_has_its_oracles_logits(name, tmp_path):
    """That is llama.cpp, but for Nemotron: see gguf_samples/make.py."""
    whole, expected = HERE / f"{name}-with-head.gguf", np.load(HERE / f"{name}-with-head.npy")
    values, tensors = read_gguf(whole)
    kind = values["general.architecture"]
    values |= {f"{kind}.block_count": (last := values[f"{kind}.block_count"] - 1), f"{kind}.nextn_predict_layers": None}
    trunk = {key: each for key, each in tensors.items() if not key.startswith(f"blk.{last}.")}
    alone = write_gguf(tmp_path / "tiny-Q8_0.gguf", values, trunk)
    assert TextGenerationPipeline(alone, precision="float32")._loop._running[1].proposer is None
    shutil.copyfile(HERE / f"{name}-head-alone.gguf", tmp_path / "mtp-tiny-F16.gguf")
    for file in whole, alone:
        logits = head_logits(TextGenerationPipeline(file, precision="float32"), [*TOKEN_IDS, 1])
        assert_logits_close(logits[SCORED], expected)
    assert_logits_close(head_logits(TextGenerationPipeline(whole), [*TOKEN_IDS, 1])[SCORED], expected, 0.2)


@pytest.mark.parametrize("name", slow_except(["gemma4_text"], ["gemma4_text", "gemma4_unified_text"]))
@torch.no_grad()
def test_the_assistant_has_the_logits_of_transformers(tiny, assistant, tmp_path, name):
    folder, model = tiny(name)
    exact = stillshape.export(assistant(name), tmp_path / "exact", precision="float32")
    pipe, reference = (
        TextGenerationPipeline(folder, precision="float32", draft_model=exact),
        heads.build_assistant(model),
    )
    seen = guesses_of(pipe)
    pipe(PROMPTS[0], num_tokens_to_generate=8, deterministic=False, sampling_temperature=50, seed=0)
    checked = [(ids, rows) for ids, rows in seen if rows]
    assert len(checked) > 2 and max(len(rows) for _, rows in checked) > 1
    for ids, rows in checked:
        outputs = model.model(torch.tensor([ids[:-1]]), return_shared_kv_states=True, use_cache=False)
        hidden, token = outputs.last_hidden_state[:, -1:], ids[-1]
        for logits in rows:
            joined = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
            position, keys = torch.tensor([[len(ids) - 1]]), outputs.shared_kv_states
            own = reference(inputs_embeds=joined, position_ids=position, shared_kv_states=keys)
            assert_logits_close(logits[None], own.logits[0].numpy(), 1e-4)
            hidden, token = own.last_hidden_state, int(np.where(np.arange(VOCABULARY) == 256, -np.inf, logits).argmax())


def test_an_assistant_beside_a_gguf_file_is_used(tmp_path):
    file, ids = shutil.copyfile(HERE / "gemma4_text.gguf", tmp_path / "tiny-Q8_0.gguf"), [*TOKEN_IDS, 1]
    beside = shutil.copyfile(HERE / "gemma4_assistant.gguf", tmp_path / "mtp-tiny.gguf")
    assert TextGenerationPipeline(file)._model.draft_folder
    exact = stillshape.export(beside, tmp_path / "exact", precision="float32")
    logits = head_logits(TextGenerationPipeline(file, precision="float32", draft_model=exact), ids)
    assert_logits_close(logits[-1:], np.load(HERE / "gemma4_assistant.npy"))


CASES = [
    (name, precision)
    for name in [*WITH_HEADS, "nemotron_h", "gemma4_text"]
    for precision in ("int8", "int4", "float32")
]
QUICK = [("qwen3_5_text", "int4"), ("glm4_moe_lite", "int8"), ("gemma4_text", "int8")]


@pytest.mark.parametrize("case", slow_except(QUICK, CASES), ids=str)
def test_text_and_logprobs_are_identical_with_drafts_on_or_off(tiny, headed, assistant, tmp_path, case):
    name, precision = case
    source, draft = (tiny(name).folder, assistant(name)) if name == "gemma4_text" else (headed(name), None)
    folder = stillshape.export(source, tmp_path / "out", precision=precision, measure=False)
    pipe, plain = TextGenerationPipeline(folder, draft_model=draft, slots=3), TextGenerationPipeline(folder, slots=1)
    seen = guesses_of(pipe)

    def answers(own, **options):
        generations = own(PROMPTS, num_tokens_to_generate=30, logprobs=5, **options).generations
        return [(each.token_ids, each.logprobs) for each in generations]

    # With two tokens to choose from, about half of the guesses are right.
    for options in {}, {"logit_bias": {7: 100, 8: 100}, "deterministic": False, "seed": 1}:
        assert answers(pipe, **options) == answers(plain, speculate=False, reuse_prefix=False, **options)
        assert any(rows for _, rows in seen)
        seen.clear()
    pipe._loop.engines[0].draft = None
    answers(pipe, speculate=False)
    assert not seen


def test_a_faulty_head_is_left_out(tiny, headed, tmp_path, capsys):
    folder = shutil.copytree(headed("qwen3_5_text"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({key: each for key, each in tensors.items() if key != "mtp.norm.weight"}, folder / "model.safetensors")
    (tmp_path / "mtp-tiny.gguf").write_bytes(b"GGUF")
    for model in folder, shutil.copyfile(HERE / "qwen3_5_text.gguf", tmp_path / "tiny.gguf"):
        assert TextGenerationPipeline(model)._loop._running[1].proposer is None
        assert "prediction head is left out" in capsys.readouterr().err


def test_an_assistant_is_refused_alone_and_beside_another_model(tiny, assistant):
    with pytest.raises(StillshapeError, match="is an assistant"):
        TextGenerationPipeline(assistant("gemma4_text"))
    for other, message in ("llama", "drafts for a Gemma 4"), ("gemma4_unified_text", "no keys and values that fit"):
        with pytest.raises(StillshapeError, match=message):
            TextGenerationPipeline(tiny(other).folder, draft_model=assistant("gemma4_text"))


@pytest.mark.parametrize(
    ("model", "found"),
    [
        ("big-Q4_K_M.gguf", "mtp-big-Q8_0.gguf"),
        ("big-UD-Q4_K_XL-00001-of-00002.gguf", "mtp-big-Q8_0.gguf"),
        ("big-BF16.gguf", "mtp-big-BF16.gguf"),
        ("Q4_0/big-Q4_0.gguf", None),
        ("bigger-Q8_0.gguf", None),
    ],
)
def test_a_head_goes_with_the_model_of_its_name(model, found):
    assert head_name(model, ["mtp-big-BF16.gguf", "mtp-big-Q8_0.gguf", "mtp-small-Q8_0.gguf", model]) == found
