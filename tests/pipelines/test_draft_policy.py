"""How far drafts go, with stand-in models on a clock that only they advance."""

import random
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from stillshape.pipelines.drafts.draft_model import DraftModel
from stillshape.pipelines.drafts.drafter import Drafter
from stillshape.pipelines.drafts.estimates import StepCost
from stillshape.pipelines.drafts.proposer import Proposer
from stillshape.pipelines.engines.protocol import Capacity, Engine
from stillshape.pipelines.opening.draft import open_lookup
from stillshape.pipelines.options import GenerationOptions
from stillshape.pipelines.sampling.sampler import TokenRules
from stillshape.pipelines.scheduling.loop import GenerationLoop
from stillshape.pipelines.scheduling.requests import GenerationRequest
from stillshape.pipelines.text.output import Output
from stillshape.pipelines.text.prompts import Prompt
from stillshape.pipelines.text.tokenizer import Tokenizer

VOCABULARY, LENGTH = 200, 1200
NO_TOKENIZER = Tokenizer(SimpleNamespace(path=Path("absent"), manifest=SimpleNamespace(files=[], source="")))


def unpredictable(token_ids):
    """It depends on the whole sequence, so one stale token in a cache shows."""
    return zlib.crc32(bytes(token_ids)) % VOCABULARY


def copying(token_ids):
    return token_ids[-50]


class StandIn(Engine):
    def __init__(self, world, slots, memory_ms, row_ms, agreement=1.0):
        self.world, self.costs, self.agreement = world, (memory_ms, row_ms), agreement
        self.capacity = Capacity(slots, LENGTH, 64, 32, True, 0)
        self.cache, self.steps = [[] for _ in range(slots)], []

    def step(self, segments):
        rows = []
        for slot, start, token_ids, wanted, *_ in segments:
            assert start <= len(self.cache[slot]) and start + len(token_ids) <= LENGTH
            cached = self.cache[slot] = self.cache[slot][:start] + list(token_ids)
            for end in range(len(cached) - wanted + 1, len(cached) + 1):
                wrong = zlib.crc32(bytes(cached[:end]), 1) % 100 >= 100 * self.agreement
                rows.append(np.arange(VOCABULARY) == (self.world.rule([0] * 50 + cached[:end]) + wrong) % VOCABULARY)
        self.steps.append(count := sum(len(segment.token_ids) for segment in segments))
        assert count <= self.capacity.rows and len(rows) <= self.capacity.logit_rows
        self.world.now += self.world.combine([self.costs[0], self.costs[1] * count]) / 1000
        return np.array(rows, np.float32) * 6

    def copy_prefix(self, source, target, length):
        assert length <= len(self.cache[source])
        self.cache[target] = self.cache[source][:length]


class World:
    def __init__(self, draft=None, main=(50, 3), slots=8, rule=unpredictable, combine=max):
        """`combine` makes a step's time from that of its memory and that of its rows."""
        self.now, self.rule, self.combine = 0.0, rule, combine
        self.main, self.draft = StandIn(self, slots, *main), draft and StandIn(self, slots, *draft)

        def open_drafter(engine):
            self.proposer = Proposer(DraftModel(self.draft, VOCABULARY, VOCABULARY, self.clock), self.clock)
            return Drafter(engine.capacity, self.proposer)

        self.loop = GenerationLoop(lambda: self.main, open_drafter if draft else open_lookup, self.clock)
        self.now = 0.0

    def clock(self):
        return self.now

    def submit(self, prompt, count, speculate=True, reuse_prefix=True):
        options = GenerationOptions(max_new_tokens=count, speculate=speculate, reuse_prefix=reuse_prefix)
        output = Output(NO_TOKENIZER, (), ())
        self.loop.submit(
            request := GenerationRequest(Prompt("", prompt, "token ids"), options, output, TokenRules(), LENGTH)
        )
        return request

    def seconds_for(self, clients=1, prompt_tokens=50, new_tokens=200, turns=3, **options):
        began = self.now
        for turn in range(turns):
            prompts = [random.Random(turn * 8 + each).choices(range(200), k=prompt_tokens) for each in range(clients)]
            requests = [self.submit(prompt, new_tokens, **options) for prompt in prompts]
            while self.loop.step():
                pass
            assert all(request.generation for request in requests)
        return self.now - began


@pytest.mark.parametrize("seed", range(12))
def test_any_history_gives_the_same_text_and_a_perfect_draft_is_never_wrong(seed):
    chance = random.Random(seed)
    world = World((2, 0.2, [1.0, 0.6][seed % 2]), slots=chance.randint(1, 4))
    opening, requests = chance.choices(range(200), k=90), []
    for _ in range(25):
        prompt = opening[: chance.randint(0, 90)] + chance.choices(range(200), k=chance.randint(1, 80))
        requests.append(world.submit(prompt, chance.randint(1, 40), chance.random() < 0.9, chance.random() < 0.8))
        for _ in range(chance.randint(0, 12)):
            world.loop.step()
        if chance.random() < 0.2:
            chance.choice(requests).cancel()
    while world.loop.step():
        pass

    for request in requests:
        assert request.error is None
        for end in range(request._prompt_tokens, len(request.token_ids)):
            assert request.token_ids[end] == unpredictable([0] * 50 + request.token_ids[:end])
    hit_rate = world.proposer._hits.rate(("model", False), 0)
    assert hit_rate > 0.98 if world.draft.agreement == 1 else 0.45 < hit_rate < 0.75


@pytest.mark.parametrize(("agreement", "row_ms", "least"), [(0.7, 3, 2.0), (0.95, 3, 4.0), (0.7, 20, 1.35)])
def test_a_good_draft_gains(agreement, row_ms, least):
    plain, drafted = World(main=(50, row_ms)), World((2, 0.2, agreement), (50, row_ms))
    assert plain.seconds_for(speculate=False) / drafted.seconds_for() > least


def test_drafts_are_longer_when_they_hit_more_or_rows_cost_less():
    def mean_rows(agreement, row_ms):
        world = World((2, 0.2, agreement), (50, row_ms))
        world.seconds_for()
        return np.mean(world.main.steps[-30:])

    assert mean_rows(0.95, 3) > mean_rows(0.7, 3) + 2 > mean_rows(0.7, 20) + 3


def test_clients_share_the_drafts_steps():
    plain, drafted = World(main=(50, 1)), World((2, 0.1, 0.8), (50, 1))
    assert plain.seconds_for(8, speculate=False) / drafted.seconds_for(8) > 1.6
    assert np.median(drafted.draft.steps) >= 6


@pytest.mark.parametrize(
    ("draft", "main", "work"),
    [
        ((2, 0.2, 0.0), (50, 3), {}),
        ((80, 5, 0.9), (50, 3), {}),
        ((2, 0.2, 0.7), (50, 50), {}),
        ((2, 0.5, 0.7), (50, 10), {"clients": 8, "new_tokens": 60}),
        ((2, 0.6, 0.7), (50, 3), {"prompt_tokens": 1000, "new_tokens": 4}),
    ],
    ids=["always wrong", "slower than the model", "no row is cheap", "busy", "long prompts and short answers"],
)
def test_a_draft_that_cannot_help_costs_under_a_twentieth(draft, main, work):
    assert World(draft, main).seconds_for(**work) < 1.05 * World(main=main).seconds_for(speculate=False, **work)


@pytest.mark.parametrize("agreement", [0.5, 0.7])
@pytest.mark.parametrize("row_ms", [20, 30, 45])
@pytest.mark.parametrize("draft", [(3, 2), (7, 5)])
def test_a_draft_costs_little_where_memory_and_arithmetic_do_not_overlap(agreement, row_ms, draft):
    work, main = {"prompt_tokens": 36, "new_tokens": 96, "turns": 6}, (50 - row_ms, row_ms)
    plain = World(main=main, combine=sum).seconds_for(speculate=False, **work)
    assert World((*draft, agreement), main, combine=sum).seconds_for(**work) < 1.025 * plain


@pytest.mark.parametrize("row_ms", [5, 7, 10, 20])
@pytest.mark.parametrize(("prompt_tokens", "new_tokens"), [(10, 30), (40, 100), (100, 40)])
def test_what_one_client_saved_is_not_wasted_on_a_full_batch(row_ms, prompt_tokens, new_tokens):
    work = {"clients": 8, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "turns": 1}
    world = World((4, 1, 0.7), (30, row_ms))
    world.seconds_for()
    assert world.seconds_for(**work) < 1.03 * World(main=(30, row_ms)).seconds_for(speculate=False, **work)


@pytest.mark.parametrize("row_ms", [3.5, 3.75, 4, 4.25])
def test_a_batch_that_would_only_break_even_is_not_moved_on_unevenly(row_ms):
    work = {"clients": 8, "prompt_tokens": 36, "new_tokens": 96, "turns": 2}
    world = World((4, 0.7, 0.7), (42, row_ms))
    world.seconds_for(turns=1)
    assert world.seconds_for(**work) < 1.01 * World(main=(42, row_ms)).seconds_for(speculate=False, **work)


def test_a_draft_that_was_useless_is_tried_again():
    world = World((2, 0.2, 0.0))
    useless = world.seconds_for()
    world.draft.agreement = 0.9
    world.seconds_for()
    assert world.seconds_for() < useless / 2


def test_lookup_takes_over_where_the_text_is_copied():
    world = World((2, 0.2, 0.7), rule=copying)
    assert world.seconds_for() < 1.05 * World(rule=copying).seconds_for()
    assert len(world.draft.steps) < 60


def test_speculate_false_turns_every_draft_off():
    world = World((2, 0.2, 1.0), rule=copying)
    world.draft.steps.clear()
    world.seconds_for(speculate=False, turns=1)
    assert (world.draft.steps, set(world.main.steps[1:])) == ([], {1})


@pytest.mark.parametrize(
    ("first", "second", "reused"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_the_draft_reuses_a_prefix_only_where_both_requests_allow_it(first, second, reused):
    world = World((2, 0.01, 0.7))
    world.seconds_for(turns=1, reuse_prefix=first)
    world.draft.steps.clear()
    world.seconds_for(turns=1, reuse_prefix=second)
    assert (max(world.draft.steps) < 50) == reused


@pytest.mark.parametrize("seed", range(5))
def test_step_costs_are_learnt_through_noise_and_a_cold_start(seed):
    chance, cost = random.Random(seed), StepCost()
    cost.observe(40, 30.0)
    for _ in range(300):
        rows = chance.choice([1, 1, 2, 4, 8, 16, 200])
        cost.observe(rows, max(0.05, 0.004 * rows) * chance.uniform(0.9, 1.1) * (20 if chance.random() < 0.02 else 1))
    assert [cost.seconds(rows) for rows in (1, 4, 200)] == pytest.approx([0.05, 0.05, 0.8], rel=0.25)
