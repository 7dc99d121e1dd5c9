"""A token's logits depend on its own sequence only: bit for bit, in every precision."""

import numpy as np
import pytest

import stillshape
from stillshape import TextGenerationPipeline
from stillshape.folder import PRECISIONS
from tests.support.tiny import ARCHITECTURES, VOCABULARY, random_ids

EVERY_LOGIT = {"logprobs": VOCABULARY, "num_tokens_to_generate": 14}
ALONE = {"num_threads": 1, "slots": 1, "speculate": False, "reuse_prefix": False}


def answers(pipe, prompts, **options):
    return [(each.token_ids, each.logprobs) for each in pipe(prompts, **EVERY_LOGIT | options).generations]


QUICK = [(name, each) for name in ("mistral", "opt-350m") for each in ("int8", "int4", "float16", "float32")]
QUICK += [("mixtral", "int2")]
QUICK += [("gemma4_text", "int8"), ("gpt_oss", "int4"), ("granitemoehybrid", "float16"), ("lfm2_moe", "int8")]
QUICK += [("qwen3_5_moe_text", "float32")]
QUICK += [("gemma3_text", "int3, int8 cache")]
SETTINGS = [*PRECISIONS, "int3, int8 cache"]
CASES = [(name, each) for name in [*ARCHITECTURES, "opt-350m", "gemma4-experts"] for each in SETTINGS]


@pytest.fixture(
    scope="module",
    params=[pytest.param(case, marks=() if case in QUICK else pytest.mark.full) for case in CASES],
    ids=str,
)
def load(request, tiny, tmp_path_factory):
    name, setting = request.param
    precision, cache = setting.split(",")[0], {"cache_precision": "int8"} if "cache" in setting else {}
    # Unmeasured, since int4 ruins some of these random models, and their bits must agree all the same.
    folder = stillshape.export(tiny(name).folder, tmp_path_factory.mktemp(name), precision=precision, measure=False)
    return lambda engine_options={}, **options: TextGenerationPipeline(
        folder, engine_options=cache | engine_options, **ALONE | options
    )


def test_chunks_threads_and_lengths(load):
    ids = random_ids(150)
    expected = load().logits(ids)
    for chunk, threads, length in (
        (1, 2, 150),
        (2, 5, 151),
        (3, 3, 320),
        (17, 2, 200),
        (133, 8, 160),
        (4, 32, 150),
        (1, 64, 150),
    ):
        pipe = load(num_threads=threads, sequence_length=length, engine_options={"chunk_length": chunk})
        assert np.array_equal(pipe.logits(ids), expected)


@pytest.mark.parametrize("sampling", [{}, {"deterministic": False, "seed": 3, "top_k": 2}], ids=["greedy", "seeded"])
def test_batches_reuse_and_drafts(load, sampling):
    opening = random_ids(70)
    prompts = [opening + random_ids(count, count) for count in (0, 1, 40, 90)] + [[5], opening[:33], [7, 8, 9] * 9]
    expected = answers(load(), prompts, **sampling)
    pipe = load(num_threads=2, slots=3, speculate=True, reuse_prefix=True)
    assert answers(pipe, prompts, **sampling) == expected
    assert answers(pipe, prompts[::-1], **sampling) == expected[::-1]
    assert pipe(prompts[0], max_new_tokens=1).generations[0].timings.cached_tokens == len(opening) - 1


def test_drafts_save_steps_when_they_hit_and_change_nothing_when_they_miss(load):
    pipe, steps = load(speculate=True), []
    engine = pipe._loop.engines[0]
    run = engine.step
    engine.step = lambda segments: steps.append(len(segments[0].token_ids)) or run(segments)
    two_tokens = {"logit_bias": {7: 100, 8: 100}, "num_tokens_to_generate": 80, "deterministic": False, "seed": 0}
    for options, most_steps in ({"logit_bias": {7: 100}}, 20), ({"sampling_temperature": 9}, 80):
        steps.clear()
        assert answers(pipe, [[7, 8, 7]], **two_tokens | options) == answers(
            load(), [[7, 8, 7]], **two_tokens | options
        )
        assert len(steps) <= most_steps and max(steps[1:]) > 1
    assert sum(steps[1:]) > 79  # more rows were run than were kept
