"""What tools and scoring cost, and whether forced calls validate: python -m benchmarks.agents [MODEL]

Speeds are ratios of runs that take turns, so that a noisy minute hits both sides alike.
"""

import argparse
import time
from statistics import median
from typing import Any

import jsonschema
import numpy as np

from benchmarks import machine, report
from stillshape import TextGenerationPipeline
from tests.chat.schemas import SCHEMAS

MODEL = "ibm-granite/granite-4.0-350m"
ASK = [{"role": "user", "content": "Call the tool, with plausible values of your own choosing."}]
NOTE = {"type": "object", "properties": {"title": {"type": "string"}, "body": {"type": "string", "minLength": 200}}}


def forcing(schema: dict[str, Any]) -> dict[str, Any]:
    function = {"name": "record", "description": "Records the values that it is given.", "parameters": schema}
    return {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }


def clock(pipe: TextGenerationPipeline) -> float:
    """With one thread, processor time is the same measure, and other programs hardly disturb it."""
    return time.process_time() if pipe.num_threads == 1 else time.perf_counter()


def forced_calls(pipe: TextGenerationPipeline, count: int) -> list[str]:
    valid = cut = 0
    for seed in range(count):
        schema = SCHEMAS[seed * len(SCHEMAS) // count]
        sampled = {"deterministic": False, "seed": seed, "max_new_tokens": 200}
        (generation,) = pipe.chat(ASK, **forcing(schema), **sampled).generations
        if generation.finish_reason != "stop":
            cut += 1
            continue
        (call,) = generation.message["tool_calls"]
        checker = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        valid += checker.is_valid(call["function"]["arguments"])
    outcome = f"{valid} valid, {count - valid - cut} invalid, {cut} cut short by the token limit"
    return [f"{count} sampled, forced calls over {len(SCHEMAS)} schemas", outcome]


def constraint_cost(pipe: TextGenerationPipeline, rounds: int) -> list[str]:
    """A forced call, and as many free tokens after the same prompt. Neither is drafted."""
    ratios, schemas = [], [NOTE | {"required": ["title", "body"]}, *SCHEMAS[-3:]]
    for index in range(rounds):
        forced, seconds = forcing(schemas[index % len(schemas)]), [0.0, 0.0]
        plain = {"speculate": False, "max_new_tokens": 100}
        output = pipe.chat(ASK, **forced, **plain)
        prompt, count = (
            output.sequences[0].removesuffix(output.generations[0].text),
            len(output.generations[0].token_ids),
        )
        streams = [
            pipe.stream(ASK, **forced, **plain),
            pipe.stream(prompt, speculate=False, num_tokens_to_generate=count),
        ]
        for side in (0, 1) if index % 2 else (1, 0):
            next(streams[side])  # reads the prompt
            began = clock(pipe)
            assert len(list(streams[side])) == count - 1
            seconds[side] = clock(pipe) - began
        ratios.append(seconds[1] / seconds[0])
    return ["Decode speed inside a call, over that of free text", summary(ratios)]


def scoring_cost(pipe: TextGenerationPipeline, rounds: int) -> list[str]:
    ratios, chance = [], np.random.default_rng(0)
    for index in range(rounds + 1):
        seconds = {}
        for count in (1, 10) if index % 2 else (10, 1):
            prompt, continuations = (chance.integers(1000, 30000, shape).tolist() for shape in (500, (count, 3)))
            began = clock(pipe)
            pipe.score(prompt, continuations)
            seconds[count] = clock(pipe) - began
        ratios.append(seconds[10] / seconds[1])
    # The first round also takes the slots' memory.
    return ["Time to score 10 continuations of 3 tokens after a prompt of 500, over that for one", summary(ratios[1:])]


def summary(ratios: list[float]) -> str:
    return f"{median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} rounds)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=8, help="of each speed; 0 leaves them out")
    parser.add_argument("--calls", type=int, default=200, help="0 leaves them out")
    given = parser.parse_args()
    with TextGenerationPipeline(given.model, num_threads=given.threads) as pipe:
        counts = {scoring_cost: given.rounds, constraint_cost: given.rounds, forced_calls: given.calls}
        rows = [measure(pipe, count) for measure, count in counts.items() if count]
        print(f"{given.model} in {pipe.precision}. {machine.conditions(pipe.num_threads)}\n")
    print(report.table(["", "Measured"], rows))


if __name__ == "__main__":
    main()
