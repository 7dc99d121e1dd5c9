"""Recurrent hybrids with random weights: a race against llama.cpp, and the wait for a conversation's second turn."""

from functools import partial

from benchmarks import random_models
from benchmarks.contender import Contender, Worker
from benchmarks.scenarios import races
from benchmarks.scenarios.setting import Scenario, Setting
from benchmarks.timing import Result, Workload

FIRST_TURN = Workload(prompt_tokens=2000, new_tokens=32)
QUESTION = Workload(prompt_tokens=32, new_tokens=2)


def _seconds_to_first_token(contender: Contender, threads: int) -> list[float]:
    """In the first turn, and in a second that adds the answer and a question."""
    (conversation,), (question,) = FIRST_TURN.prompts(seed=1), QUESTION.prompts(seed=2)
    with Worker(contender, threads, sequence_length=4096) as worker:
        worker.generate([question], QUESTION.new_tokens)
        first = worker.generate([conversation], FIRST_TURN.new_tokens, reuse_prefix=True)
        conversation += first["token_ids"][0] + question
        second = worker.generate([conversation], QUESTION.new_tokens, reuse_prefix=True)
    return [first["prompt_seconds"], second["prompt_seconds"]]


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    turns = {"tokens": FIRST_TURN.prompt_tokens, "seconds": _seconds_to_first_token(contenders[0], setting.threads)}
    return races.measure(races.STANDARD, contenders, setting) | {"turns": turns}


LFM2 = Scenario(
    "random weights of LFM2-1.2B's size", 5, partial(races.against_llama_cpp, model=random_models.LFM2), _measure
)
QWEN3_5 = Scenario(
    "random weights of Qwen3.5-0.8B's size", 5, partial(races.against_llama_cpp, model=random_models.QWEN3_5), _measure
)
