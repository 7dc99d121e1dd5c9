"""Several models in one server: their names, their turns on the cores, and their one memory."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from stillshape import StillshapeError, TextGenerationPipeline
from stillshape.pipelines.scheduling.stepper import CacheUse, Stepper
from stillshape.server import models
from stillshape.server.models import read_listings
from tests.graph_tools.checkpoint.test_lora import save_adapter
from tests.server.harness import COMPLETIONS, as_command, finish, wait_until
from tests.support.tiny import random_ids

FAMILIES = ("llama", "gemma2", "lfm2")
GREEDY = {"prompt": "an old", "max_tokens": 12, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def three(tiny):
    return [f"{name}={tiny(name).folder}" for name in FAMILIES]


def text_of(answer):
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]["text"]


def alone(model, prompt="an old", count=12):
    with TextGenerationPipeline(model, precision="float32", num_threads=1) as pipe:
        return pipe([prompt], num_tokens_to_generate=count).generations[0].text


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1").mkdir(), (tmp_path / "small-Q4_0.gguf").touch()
    listings = read_listings(["lr=0.1/", "small-Q4_0.gguf", "a=org/m:Q8_0", "org/n", "b=org/m:Q8_0"], (), None, None)
    assert [each.names for each in listings] == [["lr=0.1"], ["small-Q4_0"], ["a", "b"], ["org/n"]]
    assert read_listings(["a=org/m"], ["b"], None, None)[0].names == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "flags", "message"),
    [
        (["a=org/m", "a=org/n"], ((), None, None), "would both be 'a'"),
        (["a="], ((), None, None), "NAME=MODEL"),
        (["org/m", "org/n"], (["a"], None, None), "--model-name does not say which"),
        (["org/m", "org/n"], ((), "org/d", None), "--draft-model does not say which"),
        (["org/m", "org/n"], ((), None, "org/a"), "--adapter does not say which"),
    ],
)
def test_what_is_ambiguous_is_refused(arguments, flags, message):
    with pytest.raises(StillshapeError, match=message):
        read_listings(arguments, *flags)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_command_serves_what_was_listed_and_nothing_else(tiny, tmp_path):
    base, other = tiny("llama").folder, tiny("qwen2").folder
    save_adapter(base, adapter := tmp_path / "tuned")
    flags = [adapter, f"broken={tmp_path / 'none'}", "--precision", "float32", "--sequence-length", "9999"]
    with as_command(tmp_path / "log", f"base={base}", *flags) as api:
        assert [each.id for each in api.client.models.list()] == ["base", "tuned", "broken"]
        assert api.call("/api/ps").json == {"models": []}
        broken = api.call(COMPLETIONS, GREEDY | {"model": "broken"})
        assert broken.status == 503 and "there is no folder" in broken.text
        texts = [text_of(api.call(COMPLETIONS, GREEDY | {"model": name})) for name in ("base", "tuned", None)]
        assert texts == [alone(base), alone(adapter), alone(base)] and texts[0] != texts[1]
        assert api.call(COMPLETIONS, GREEDY | {"model": str(other)}).status == 404
        assert (api.call("/health").status, api.metric("generated_tokens_total", model="tuned")) == (200, 12)


def test_a_model_that_failed_is_tried_again_later(serve, tiny, tmp_path, monkeypatch):
    api = serve([f"late={tmp_path / 'late'}", f"never={tmp_path / 'never'}"])
    assert [api.call(COMPLETIONS, GREEDY | {"model": name}).status for name in ("late", "never")] == [503, 503]
    shutil.copytree(tiny("llama").folder, tmp_path / "late")
    assert (api.call(COMPLETIONS, GREEDY).status, api.call("/health").status) == (503, 503)
    monkeypatch.setattr(models, "_RETRY_SECONDS", 0)
    assert (api.call(COMPLETIONS, GREEDY).status, api.call("/health").status) == (200, 200)


def test_a_failing_model_leaves_the_others_running_and_no_two_steps_overlap(serve, three, tiny):
    api, running, order = serve(three), [], []

    def watch(name, engine, step):
        def watched(segments):
            running.append(name), order.append(len(running))
            try:
                return 1 / 0 if name == "lfm2" else step(segments)
            finally:
                running.pop()

        engine.step = watched

    for name in FAMILIES:
        api.call(COMPLETIONS, GREEDY | {"model": name})
        watch(name, engine := api.service.models.find(name).loaded.loop.engines[0], engine.step)
    sent = [api.open(COMPLETIONS, GREEDY | {"model": name, "max_tokens": 200}) for name in FAMILIES]
    *good, bad = map(finish, sent)
    assert [*map(text_of, good)] == [alone(tiny(name).folder, count=200) for name in FAMILIES[:2]]
    assert bad.status == 500 and {*order} == {1}


@pytest.mark.parametrize("memory", [None, 700_000])
def test_answers_equal_those_alone_however_tight_the_memory(serve, three, tiny, memory):
    api, chance = serve(three, cache_memory=memory, slots=2), random.Random(0)
    cases = [(chance.choice(FAMILIES), random_ids(chance.choice([5, 150, 250]), index % 7)) for index in range(45)]

    def ask(case):
        body = GREEDY | {"model": case[0], "prompt": case[1], "max_tokens": 40, "stream": len(case[1]) == 150}
        answer = api.call(COMPLETIONS, body)
        return "".join(each["choices"][0]["text"] for each in answer.events[:-1]) if body["stream"] else text_of(answer)

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(ask, cases))
    known = {json.dumps(case): None for case in cases}
    known = {case: alone(tiny(json.loads(case)[0]).folder, json.loads(case)[1], 40) for case in known}
    assert texts == [known[json.dumps(case)] for case in cases]
    loops = [each.loaded.loop for each in api.service.models]
    wait_until(lambda: not loops[0].stepper.is_running)
    touched = sum(loop.cache_use.touched for loop in loops)
    assert touched <= memory if memory else touched > 700_000


class Model:
    """Each request needs so many steps, and each step touches a byte. Giving back undoes the running one's steps."""

    def __init__(self, clock, log, seconds, requests):
        self.clock, self.log, self.seconds, self.requests = clock, log, seconds, requests  # arrival -> steps
        self.touched = self.done = 0

    @property
    def cache_use(self):
        return CacheUse(self.touched, self.done)

    @property
    def oldest_arrival(self):
        return min(self.requests, default=None)

    def step_in_background(self):
        if not self.requests:
            return False
        self.clock[0] += self.seconds
        self.touched, self.done = self.touched + 1, self.done + 1
        self.log.append(self)
        assert len(self.log) < 10_000, "they evict each other for ever"
        if self.done == self.requests[self.oldest_arrival]:
            self.done = 0 * self.requests.pop(self.oldest_arrival)
        return True

    def give_back_cache(self):
        self.touched = self.done = 0


@pytest.fixture
def run(monkeypatch):
    """Runs models on a clock of their own, and returns them and whose each step was."""

    def run(budget, *described):
        clock, log, stepper = [0.0], [], Stepper(budget and (lambda: budget))
        monkeypatch.setattr(
            "stillshape.pipelines.scheduling.stepper.time", type("Time", (), {"perf_counter": lambda: clock[0]})
        )
        stepper.is_running = True  # so that it starts no thread
        for model in (made := [Model(clock, log, *each) for each in described]):
            stepper.wake(model)
        stepper._run()
        return made, log

    return run


def test_models_get_equal_time_and_not_equal_steps(run):
    (slow, quick), log = run(None, (10, {0: 50}), (1, {1: 100}))
    until_quick_ends = log[: len(log) - log[::-1].index(quick)]
    assert 9 <= until_quick_ends.count(slow) <= 11


def test_an_idle_model_gives_way_first(run):
    (idle, busy, also_busy), log = run(100, (0.1, {0: 40}), (1, {1: 45}), (1, {2: 45}))
    assert (idle.touched, busy.touched, also_busy.touched, len(log)) == (0, 45, 45, 130)


@pytest.mark.parametrize("seed", range(30))
def test_every_request_ends_though_no_two_fit_together(run, seed):
    chance = random.Random(seed)
    arrivals = chance.sample(range(9), 9)
    described = [(chance.random(), {each: chance.randint(1, 100) for each in arrivals[at::3]}) for at in range(3)]
    made, _ = run(100, *described)
    assert not any(model.requests for model in made)
