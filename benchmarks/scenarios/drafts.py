"""A large model with a small one as its draft, against no speculation, on ordinary chat questions."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from benchmarks import ours
from benchmarks.cache import BenchmarkError, say
from benchmarks.contender import Contender, Worker
from benchmarks.models import DRAFT_MODEL, LARGE_MODEL, checkpoint
from benchmarks.scenarios.setting import Scenario, Setting
from benchmarks.timing import Result

MAX_NEW_TOKENS = 96
QUESTIONS = (
    "Why is the sky blue?",
    "Give me three tips for a job interview.",
    "What should I see in Rome in two days?",
    "Explain what a hash table is.",
    "Write a short poem about autumn.",
    "How do I make pancakes?",
    "What caused the First World War?",
    "Write an email asking my landlord to fix the heating.",
)
CASES = [(1, 0.0), (1, 0.7), (8, 0.0), (8, 0.7)]  # clients and temperature
LEAST_TURNS = 4  # in a single turn each, drift alone puts the two modes a quarter apart


def _without_and_with(setting: Setting) -> list[Contender]:
    base = ours.contender(checkpoint(LARGE_MODEL), setting.precision)
    return [base, replace(base, settings={"draft_model": DRAFT_MODEL})]


def _run_case(workers: dict[str, Worker], clients: int, temperature: float, number: int) -> dict[str, float]:
    """Tokens a second in each mode: while decoding, and with the prompts' time included."""
    sampling = {"deterministic": False, "sampling_temperature": temperature, "seed": number} if temperature else {}
    tokens, seconds = 0, dict.fromkeys(("off", "on", "whole off", "whole on"), 0.0)
    for turn in range(max(LEAST_TURNS, len(QUESTIONS) // clients)):
        first = turn * clients % len(QUESTIONS)
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS[first : first + clients]]
        replies = {
            mode: workers[mode].generate(chats, MAX_NEW_TOKENS, exact=False, speculate=mode == "on", **sampling)
            for mode in (("off", "on") if (turn + number) % 2 else ("on", "off"))
        }
        if replies["on"]["token_ids"] != replies["off"]["token_ids"]:
            raise BenchmarkError(f"drafts changed an answer to {chats!r}")
        tokens += sum(len(token_ids) - 1 for token_ids in replies["off"]["token_ids"])
        for mode, reply in replies.items():
            seconds[mode] += reply["generation_seconds"]
            seconds[f"whole {mode}"] += reply["prompt_seconds"] + reply["generation_seconds"]
    return {mode: tokens / spent for mode, spent in seconds.items()}


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    rows: list[dict[str, Any]] = [{"clients": clients, "temperature": temperature} for clients, temperature in CASES]
    with ExitStack() as stack:
        workers = {
            mode: stack.enter_context(Worker(contender, setting.threads, sequence_length=256, slots=8))
            for mode, contender in zip(("off", "on"), contenders, strict=True)
        }
        for worker in workers.values():
            worker.generate([[1000] * 8], 4)
        for number in range(1, setting.rounds + 1):
            for row in rows:
                for mode, speed in _run_case(workers, row["clients"], row["temperature"], number).items():
                    row.setdefault(mode, []).append(speed)
                case = f"{row['clients']} at temperature {row['temperature']}"
                say(f"round {number}  {case:<22} off {row['off'][-1]:6.1f}  on {row['on'][-1]:6.1f}")
    return {"rows": rows}


DRAFTS = Scenario("a draft model against no speculation", 3, _without_and_with, _measure)
