"""Who is served when, and at what cost. No engine is run."""

import random

import numpy as np
import pytest

from stillshape.pipelines.engines.page_pool import PagePool
from stillshape.pipelines.engines.protocol import Capacity, Engine
from stillshape.pipelines.scheduling.requests import Request
from stillshape.pipelines.scheduling.scheduler import Scheduler


class Writer(Request):
    """Writes its own last token again, until it has so many new ones."""

    looked_at, is_paused = 0, False

    def __init__(self, token_ids, new_tokens=1, caller=None, scores_prompt=False):
        super().__init__(token_ids, 0 if scores_prompt else len(token_ids) - 1, reuse_prefix=True)
        self.owner.caller, self.length = caller or self.owner.caller, len(token_ids) + new_tokens

    @property
    def paused(self):
        Writer.looked_at += 1
        return self.is_paused


class Bench(Engine):
    """Keeps what each slot's cache would hold, and checks that every row follows its own sequence."""

    def __init__(self, slots=4, rows=64, logit_rows=8, resumes_every=1):
        self.capacity, self.caches = Capacity(slots, 10_000, rows, logit_rows, True, 0), [[] for _ in range(slots)]
        self.resumes_every, self.rows_run = resumes_every, 0
        self.scheduler = Scheduler(self)

    def resume_point(self, slot, length):
        return length if length == len(self.caches[slot]) else length // self.resumes_every * self.resumes_every

    def copy_prefix(self, source, target, length):
        assert length == self.resume_point(source, length)
        self.caches[target] = self.caches[source][:length]

    def add(self, *arguments, **options):
        self.scheduler.waiting.append(request := Writer(*arguments, **options))
        return request

    def write(self, slot, start, token_ids):
        self.caches[slot][start:] = token_ids
        self.rows_run += len(token_ids)

    def step(self):
        step = self.scheduler.schedule()
        assert sum(len(segment.token_ids) for _, segment in step) <= self.capacity.rows
        assert sum(segment.logit_rows for _, segment in step) <= self.capacity.logit_rows
        self.scheduler.cache.record([segment for _, segment in step])
        for request, (slot, start, token_ids, wanted, *_) in step:
            assert start == self.resume_point(slot, start)
            self.write(slot, start, token_ids)
            assert self.caches[slot] == request.token_ids[: start + len(token_ids)]
            request.next_logits += wanted
            if request.next_logits == len(request.token_ids):
                request.token_ids.append(request.token_ids[-1])
                request.finished = len(request.token_ids) == request.length
        return bool(step)

    def steps_until(self, request):
        return next(count for count in range(1, 10_000) if self.step() and request.finished)


class PagedBench(Bench):
    """Writes its tokens into the pool's pages too, and reads each sequence back through the table."""

    def __init__(self, pages, slots, spare, resumes_every=1, length=208):
        super().__init__(slots + spare, resumes_every=resumes_every)
        self.capacity = Capacity(slots, length, 64, 8, True, 0, spare, pages)
        self.table, self.memory = np.zeros((slots + spare, length // 16), int), np.full((pages, 16), -1)
        self.pool = PagePool(
            pages, self.table, lambda source, target: np.copyto(self.memory[target], self.memory[source])
        )
        self.scheduler = Scheduler(self)

    def copy_prefix(self, source, target, length):
        super().copy_prefix(source, target, length)
        self.pool.share(source, target, length)

    def write(self, slot, start, token_ids):
        super().write(slot, start, token_ids)
        end = start + len(token_ids)
        assert self.pool.shortfall(slot, start, end) == 0 and self.pool.room_of(slot) >= end
        for position, token_id in enumerate(token_ids, start):
            self.memory[self.table[slot, position // 16], position % 16] = token_id
        assert self.memory[self.table[slot]].ravel()[:end].tolist() == self.caches[slot]


@pytest.mark.parametrize("scores_prompt", [False, True])
def test_a_short_prompt_passes_a_long_one_that_came_first(scores_prompt):
    bench = Bench()
    long = bench.add([1] * 2000, scores_prompt=scores_prompt)
    bench.step()
    assert bench.steps_until(bench.add([2] * 20)) == 1 and not long.finished


def test_short_prompts_cannot_starve_a_long_one():
    bench = Bench()
    long = bench.add([0] * 640)
    for index in range(1, 21):
        bench.add([index] * 40), bench.add([-index] * 40), bench.step()
    assert long.finished


def test_a_long_list_does_not_keep_another_caller_from_a_slot():
    bench = Bench()
    for index in range(100):
        bench.add([index] * 4, 5, caller="list")
    bench.step()
    assert bench.steps_until(bench.add([200])) <= 6


@pytest.mark.parametrize("shared_prefix", [0, 200])
def test_the_work_of_scheduling_is_linear_in_a_lists_length(shared_prefix):
    def looks(count):
        bench, Writer.looked_at = Bench(), 0
        requests = [bench.add([7] * shared_prefix + [index], 2, caller="list") for index in range(count)]
        while bench.step():
            pass
        assert all(request.finished for request in requests)
        return Writer.looked_at

    assert looks(1000) < 12 * looks(100)


@pytest.mark.parametrize(("resumes_every", "reused"), [(1, 90), (16, 80)])
def test_a_prefix_is_reused_as_far_as_the_engine_can_resume(resumes_every, reused):
    bench = Bench(resumes_every=resumes_every)
    bench.steps_until(bench.add([1] * 90 + [2] * 50))
    bench.steps_until(bench.add([1] * 90 + [3] * 10))
    assert bench.rows_run == 140 + 100 - reused
    bench.steps_until(bench.add([1] * 90 + [2] * 51))  # the first sequence was kept, and its end is a resume point
    assert bench.rows_run == 140 + 100 - reused + 1


@pytest.mark.parametrize("seed", range(20))
def test_any_history_serves_every_request_from_its_own_tokens(seed):
    chance, requests = random.Random(seed), []
    bench = Bench(chance.randint(1, 5), chance.choice([1, 2, 7, 90]), chance.choice([5, 32]), chance.choice([1, 16]))
    for _ in range(150):
        if chance.random() < 0.3:
            earlier = chance.choice(requests).token_ids[: chance.randrange(90)] if requests else []
            prompt = earlier + chance.choices(range(3), k=chance.randint(1, 50))
            requests.append(bench.add(prompt, chance.randint(1, 9), chance.choice("abc"), chance.random() < 0.2))
        if requests and chance.random() < 0.05:
            requests.pop(chance.randrange(len(requests))).cancel()
        if chance.random() < 0.2:  # a draft that was run, and turned out wrong
            for slot in bench.scheduler.slots:
                if (held := bench.scheduler.cache.held[slot.index]) == slot.request.token_ids[:-1]:
                    bench.caches[slot.index][len(held) :] = [9, 9]
                    held += [9, 9]
        bench.step()
    while bench.step():
        pass
    assert all(len(request.token_ids) == request.length for request in requests) and not len(bench.scheduler.waiting)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_any_history_is_served_from_a_pool_that_is_too_small_for_it(seed):
    chance, requests = random.Random(seed), []
    sizes = chance.choice([13, 14, 20, 60]), chance.randint(1, 5), chance.choice([0, 1, 9])
    bench = PagedBench(*sizes, resumes_every=chance.choice([1, 24]))
    for _ in range(300):
        if chance.random() < 0.15:
            earlier = chance.choice(requests).token_ids[: chance.randrange(100)] if requests else []
            prompt = earlier + chance.choices(range(9), k=chance.randint(1, 50))
            requests.append(bench.add(prompt, chance.randint(1, 58), chance.choice("abc"), chance.random() < 0.2))
            requests[-1].reuse_prefix = chance.random() < 0.9
        if requests and chance.random() < 0.02:
            requests.pop(chance.randrange(len(requests))).cancel()
        if requests and chance.random() < 0.1:
            chance.choice(requests).is_paused ^= True
        could_run = any(not (each.finished or each.is_paused) for each in requests)
        assert bench.step() == could_run
        assert len(bench.scheduler.slots) <= bench.capacity.slots
    for request in requests:
        request.is_paused = False
    while bench.step():
        pass
    assert all(len(request.token_ids) == request.length for request in requests)
    for slot in range(bench.capacity.all_slots):
        bench.pool.release(slot, 0)
    assert bench.pool.used == 0


def test_a_paused_request_gives_its_pages_to_one_that_waits():
    bench = PagedBench(13, 2, 4)
    idle = bench.add([1] * 150, 50)
    for _ in range(5):
        bench.step()
    idle.is_paused = True
    assert bench.steps_until(bench.add([2] * 150)) == 3
    idle.is_paused, before = False, bench.rows_run
    bench.steps_until(idle)
    assert bench.rows_run - before == 199 - 32  # only as many pages as were needed were taken, from its end


def test_short_requests_cannot_keep_a_long_one_from_the_pool():
    bench = PagedBench(13, 4, 4)
    bench.add([0] * 20, 5), bench.step()
    long = bench.add([1] * 190)
    for index in range(2, 14):
        bench.add([index] * 20, 5), bench.step()
    assert long.finished
