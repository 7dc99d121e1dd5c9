"""A draft's shortlist of tokens, and the head that computes only those."""

import numpy as np
import pytest
import torch

import stillshape
from stillshape.folder import open_folder
from stillshape.pipelines.drafts.shortlist import Shortlist, joined
from stillshape.pipelines.engines.onnxruntime_fused import FusedEngine
from stillshape.pipelines.engines.protocol import EngineSettings, Segment
from tests.support.tiny import VOCABULARY, assert_logits_close, random_ids


def test_it_follows_the_text_and_the_models_doubts_and_then_forgets():
    shortlist, other, logits = Shortlist(250_001, 1), Shortlist(250_001, 1), np.zeros(250_001, np.float32)
    common = set(joined([shortlist]).tolist())
    assert 0 in common and len(common) < 250_001 / 16 / 8
    logits[[250_000, 120_000]] = 20, 17
    shortlist.follow(text := [5, 200_000, 250_000], logits)
    assert set(joined([shortlist]).tolist()) - common == {200_000 // 16, 250_000 // 16, 120_000 // 16}
    assert joined([other, shortlist]).tolist() == joined([shortlist]).tolist() != joined([other]).tolist()
    shortlist.follow(text + [5] * 2000, np.eye(1, 250_001, 5, np.float32)[0] * 30)
    assert 120_000 // 16 not in joined([shortlist])


@pytest.mark.parametrize("head_cost", [0.01, 0.05, 0.2])
@pytest.mark.parametrize(("first", "end"), [(0, 15_000), (0, 60_000), (150_000, 180_000), (0, 250_000)])
def test_misses_never_cost_much_more_than_the_whole_head_would(head_cost, first, end):
    """One token in five is new, and comes from that part of the vocabulary. Costs are in steps of the large model."""
    shortlist, random, text, costs = Shortlist(250_000, head_cost), np.random.default_rng(0), [5], []
    logits = np.array([30, 0], np.float32)
    for _ in range(600):
        shortlist.follow(text, logits)
        text.append(int(random.integers(first, end)) if random.random() < 0.2 else 5)
        costs.append(head_cost * shortlist.listed.mean() + 0.6 * (not shortlist.listed[text[-1] // 16]))
    assert np.mean(costs[200:]) < (head_cost + 0.02 if end == 250_000 else 0.75 * head_cost)


_HEADS = [pytest.param("llama", "int4", marks=pytest.mark.slow), ("gemma2", "float32"), ("phi", "int8")]


@pytest.mark.parametrize(("name", "precision"), _HEADS)
def test_listed_logits_have_the_bits_of_the_whole_head(tiny, tmp_path, name, precision):
    folder = open_folder(stillshape.export(tiny(name).folder, tmp_path / "out", precision=precision, measure=False))
    engine, random = FusedEngine(folder, EngineSettings(64, 2, 1)), np.random.default_rng(0)
    for rows in 1, 3, 30:
        segments, listed = [Segment(0, 0, random_ids(30), rows)], np.append(random.random(18) < 0.4, True)
        whole = engine.step(segments).copy()
        expected = np.where(listed.repeat(16)[:VOCABULARY], whole, -np.inf)
        assert np.array_equal(engine.step_for(segments, np.flatnonzero([*listed, True])), expected)
        assert np.array_equal(engine.step(segments), whole)


def test_a_step_gives_the_hidden_states_that_are_asked_for(tiny, tmp_path):
    (source, model), ids = tiny("llama"), random_ids(20)
    folder = open_folder(stillshape.export(source, tmp_path / "out", precision="float32"))
    engine = FusedEngine(folder, EngineSettings(64, 2, 3))
    plain = engine.step(segments := [Segment(slot, 0, ids, 2 - slot) for slot in range(3)]).copy()
    assert set(engine.outputs) == {"logits"}
    asking = [each._replace(hidden_rows=rows) for each, rows in zip(segments, (5, 0, 20), strict=True)]
    assert np.array_equal(engine.step(asking), plain)
    expected = model.model(torch.tensor([ids])).last_hidden_state[0].detach().numpy()
    assert_logits_close(engine.outputs["hidden"], np.concatenate([expected[-5:], expected]), 1e-4)
