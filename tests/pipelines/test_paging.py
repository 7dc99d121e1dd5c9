"""The pool of pages: what it saves, and that no answer depends on it."""

import random
import shutil

import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from tests.support.exports import edit_config, run_stillshape
from tests.support.tiny import MAX_POSITIONS, random_ids

SAMPLED = {"deterministic": False, "seed": 1}


@pytest.fixture(scope="module")
def long_llama(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama").folder, tmp_path_factory.mktemp("long") / "llama")
    edit_config(folder, [], max_position_embeddings=100_000)
    return folder


def count_rows(pipe):
    (engine, *_), rows = pipe._loop.engines, []
    engine.step = lambda segments, run=engine.step: (
        rows.extend(len(each.token_ids) for each in segments) or run(segments)
    )
    return engine, rows


def test_sixteen_conversations_on_four_slots_read_and_store_their_system_prompt_once(long_llama):
    options = {"sequence_length": 2048, "num_tokens_to_generate": 20, "speculate": False, **SAMPLED}
    pipe = TextGenerationPipeline(long_llama, slots=4, **options)
    alone = TextGenerationPipeline(long_llama, slots=1, reuse_prefix=False, **options)
    (engine, rows), system = count_rows(pipe), random_ids(1500)
    chats = [system] * 16
    for turn in range(3):
        prompts = [[*chat, 257 + index, *random_ids(9, turn)] for index, chat in enumerate(chats)]
        rows.clear()
        answers = pipe(prompts).generations
        assert sum(rows) == (0 if turn else 1500) + 16 * (bool(turn) + 10 + 19)
        chats = [prompt + answer.token_ids for prompt, answer in zip(prompts, answers, strict=True)]
    assert [each.token_ids for each in answers] == [each.token_ids for each in alone(prompts).generations]
    assert engine.pool.used == 1500 // 16 + 16 * -(-(1500 % 16 + 3 * 30 - 1) // 16)


def least_cache(folder, **options):
    with pytest.raises(StillshapeError, match="too small") as refusal:
        TextGenerationPipeline(folder, engine_options={"cache_memory": 1, "chunk_length": 40}, **options)
    return int(str(refusal.value).split(" need ")[1].split()[0].replace(",", ""))


@pytest.mark.parametrize(
    ("name", "draft"), [("llama", None), ("llama", "qwen2"), ("gemma2", None), ("qwen3_5_text", "lfm2")]
)
def test_a_full_pool_changes_no_answer(tiny, name, draft):
    folder, chance = tiny(name).folder, random.Random(0)
    settings = {"cache_memory": least_cache(folder, slots=4, sequence_length=MAX_POSITIONS), "chunk_length": 40}
    pipe = TextGenerationPipeline(folder, slots=4, engine_options=settings, draft_model=draft and tiny(draft).folder)
    engine, rows = count_rows(pipe)
    assert engine.pool.size == MAX_POSITIONS // 16 and engine.capacity.cache_bytes <= settings["cache_memory"]
    prompts = [random_ids(chance.randrange(50)) + random_ids(chance.randint(1, 90), seed) for seed in range(1, 9)]
    options = {"num_tokens_to_generate": 150, "logprobs": 0, **SAMPLED}
    expected = TextGenerationPipeline(folder, slots=1, reuse_prefix=False, speculate=False)(prompts, **options)
    for speculate in False, True:
        answers = pipe(prompts, speculate=speculate, **options).generations
        assert [each.logprobs for each in answers] == [each.logprobs for each in expected.generations]
        assert speculate or sum(rows) > sum(map(len, prompts)) + 8 * 149  # some were recomputed


def test_a_long_sequence_length_is_not_paid_for_by_every_slot(long_llama):
    one, eight = (stillshape.inspect(long_llama, sequence_length=100_000, slots=n)["cache_bytes"] for n in (1, 8))
    assert eight < 2.01 * one


def test_a_salt_keeps_pages_apart_after_their_request_has_ended(long_llama):
    pipe = TextGenerationPipeline(long_llama, slots=1, max_new_tokens=1)
    cached = [pipe(random_ids(100), cache_salt=salt).generations[0].timings.cached_tokens for salt in "abab"]
    assert cached == [0, 0, 99, 99]


@pytest.mark.parametrize(("size", "message"), [("lots", "such as 2GB"), ("0", "such as 2GB"), ("1 kb", "too small")])
def test_a_bad_cache_memory_is_refused(long_llama, size, message):
    done = run_stillshape("serve", long_llama, "--port", "0", "--cache-memory", size, timeout=120)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
