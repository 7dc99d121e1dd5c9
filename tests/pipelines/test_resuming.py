"""Rings and recurrent state: the same bits as a fresh run, and no second reading of what was read before."""

import functools
import random
import shutil

import numpy as np
import pytest

import stillshape
from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.folder import open_folder
from stillshape.pipelines.engines.onnxruntime_fused import FusedEngine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment, StateCheckpoint
from tests.support.exports import edit_config
from tests.support.tiny import MAX_POSITIONS, VOCABULARY, random_ids

SHORT_CHUNKS = {"chunk_length": 40}  # with these, a window's ring is shorter than the sequence
PASSING = ["gemma4_text", "gpt_oss", "granitemoehybrid", "lfm2", "qwen3_5_text"]


@pytest.fixture(scope="module")
def converted(tiny, tmp_path_factory):
    return functools.cache(lambda name: stillshape.export(tiny(name).folder, tmp_path_factory.mktemp("out") / name))


def open_engine(folder, slots):
    return FusedEngine(open_folder(folder), EngineSettings(MAX_POSITIONS, 1, slots, SHORT_CHUNKS))


def last_logits(engine, ids):
    for start in range(0, len(ids), 40):
        logits = engine.step([Segment(0, start, ids[start : start + 40], 1)])
    return logits[0]


@pytest.mark.parametrize("name", PASSING)
def test_any_order_of_steps_cuts_copies_and_failures_gives_the_bits_of_a_fresh_run(converted, name):
    engine, fresh, chance = open_engine(converted(name), 2), open_engine(converted(name), 1), random.Random(0)
    held, far_back = [[], []], 0
    for seed in range(400):
        slot = chance.randrange(2)
        source = chance.choice([slot] * 5 + [1 - slot])
        wanted = max(len(held[source]) - chance.choice([0, 0, 0, 0, 1, 5, 16, 17, 60]), 0)
        start = engine.resume_point(source, min(wanted, MAX_POSITIONS - 40))
        far_back += 0 < start < len(held[source]) - 16
        if source != slot:
            engine.copy_prefix(source, slot, start)
        held[slot], new = held[source][:start], random_ids(chance.choice([1, 4, 17, 40]), seed)
        if chance.random() < 0.03:
            with pytest.raises(StillshapeError, match="failed to run"):
                engine.step([Segment(slot, start, [*new[1:], VOCABULARY], 1)])
            continue
        held[slot] += new
        (logits,) = engine.step([Segment(slot, start, new, 1, chance.choice([0, 3, 16, 99]))])
        assert np.array_equal(logits, last_logits(fresh, held[slot]))
        if chance.random() < 0.3:
            engine.save_checkpoint(slot, chance.choice(list(StateCheckpoint)))
    assert far_back > 10


@pytest.mark.parametrize("name", PASSING)
def test_a_place_that_it_cannot_resume_from_is_an_error(converted, name):
    engine = open_engine(converted(name), 1)
    last_logits(engine, random_ids(200))
    assert engine.resume_point(0, 199) == 0
    with pytest.raises(StillshapeError, match="cannot resume at position 199"):
        engine.step([Segment(0, 199, [1], 1)])


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("name", PASSING)
def test_later_turns_read_only_what_is_new(converted, name, slots):
    pipe = TextGenerationPipeline(converted(name), slots=slots, engine_options=SHORT_CHUNKS)
    fresh = TextGenerationPipeline(converted(name), slots=1, reuse_prefix=False, speculate=False)

    def turn(prompt):
        ours, expected = (each(prompt, num_tokens_to_generate=40).generations[0] for each in (pipe, fresh))
        assert ours.token_ids == expected.token_ids
        return ours.timings.cached_tokens, prompt + ours.token_ids

    system, other = random_ids(90), [300]
    first = system + random_ids(50, 1)
    _, chat = turn(first)
    assert turn(first)[0] == len(first) - 1  # asked again
    assert turn(second := chat + random_ids(9, 2))[0] == len(chat) - 1  # the reply comes back as it was written
    assert turn(second[:-5] + other * 30)[0] == len(second) - 5  # the template rewrites the reply's opening
    turn(system + other * 50)  # a second conversation shows where the shared part ends
    assert turn(system + random_ids(50, 3))[0] == len(system)
    assert turn(system[:-3] + other * 20)[0] == len(system) - 3


def test_the_cache_of_a_window_or_a_scan_does_not_grow_with_the_sequence(tiny, tmp_path):
    for name in "mistral", "granite4-mamba":
        folder = shutil.copytree(tiny(name).folder, tmp_path / name)
        edit_config(folder, [], max_position_embeddings=100_000)
        sizes = [stillshape.inspect(folder, sequence_length=length, slots=1) for length in (1000, 100_000)]
        assert sizes[0]["cache_bytes"] == sizes[1]["cache_bytes"]


@pytest.mark.parametrize(("name", "draft"), [("qwen3_5_text", "qwen3_5_text"), ("granitemoehybrid", "lfm2")])
def test_rejected_drafts_make_neither_model_read_a_token_again(converted, name, draft):
    pipe, steps = TextGenerationPipeline(converted(name), draft_model=converted(draft), slots=1), []
    for engine in pipe._loop.engines:
        engine.step = lambda segments, run=engine.step: steps.append(segments[0]) or run(segments)
    options = {"num_tokens_to_generate": 150, "deterministic": False, "seed": 0, "logit_bias": {7: 100, 8: 100}}
    expected = TextGenerationPipeline(converted(name), speculate=False)(random_ids(40), **options)
    assert pipe(random_ids(40), **options).generations[0].token_ids == expected.generations[0].token_ids
    assert any(segment.uncommitted for segment in steps if segment.start > 40)
    assert sum(segment.start < 40 for segment in steps) <= 2
