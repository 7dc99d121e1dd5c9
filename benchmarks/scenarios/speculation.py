"""Decode speed with prompt-lookup speculation on and off, on work where it should help, and where it cannot."""

import json
from pathlib import Path
from typing import Any

from benchmarks.cache import BenchmarkError, say
from benchmarks.contender import Contender, Worker
from benchmarks.scenarios.setting import Scenario, Setting, ours_alone
from benchmarks.timing import Result

PROBLEMS = 4  # evenly spaced through the file, never picked
MAX_NEW_TOKENS = 96
REWRITE = "Rewrite this function so that it is named `solve`. Change nothing else.\n\n```python\n{}```"
END_OF_FUNCTION = ["\ndef ", "\nclass ", "\nif ", "\nprint", "\n#"]  # what follows it would be easy to draft
PROSE = (
    "Describe a harbour town waking up on a winter morning.",
    "Write the opening of a story about a cartographer who loses her sight.",
    "Explain to a child why the sky changes colour at sunset.",
    "Write a letter thanking an old teacher.",
)


def tasks(humaneval: Path) -> dict[str, tuple[list[Any], dict[str, Any]]]:
    """Each task's prompts and generation options."""
    if not humaneval.is_file():
        raise BenchmarkError(f"{humaneval} is not a file: give HumanEval's JSON Lines file with --humaneval")
    problems = [json.loads(line) for line in humaneval.read_text(encoding="utf-8").splitlines() if line.strip()]
    chosen = problems[:: max(1, len(problems) // PROBLEMS)][:PROBLEMS]
    functions = [(problem["prompt"] + problem["canonical_solution"]).lstrip() for problem in chosen]
    return {
        "rewrite": ([_chat(REWRITE.format(function)) for function in functions], {}),
        "prose": ([_chat(request) for request in PROSE], {}),
        # Small models end the text at once when a prompt stops at a bare line break.
        "completion": ([problem["prompt"].rstrip() for problem in chosen], {"stop": END_OF_FUNCTION}),
    }


def _chat(content: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": content}]


def _measure(contenders: list[Contender], setting: Setting) -> Result:
    work = tasks(setting.humaneval)
    rows = {task: {"task": task, "off": [], "on": []} for task in work}
    with Worker(contenders[0], setting.threads, sequence_length=1024) as worker:
        worker.generate([_chat(PROSE[0])], 8, speculate=True)
        for number in range(1, setting.rounds + 1):
            for task, (prompts, options) in work.items():
                tokens, seconds = 0, {"off": 0.0, "on": 0.0}
                for index, prompt in enumerate(prompts):
                    replies = {
                        mode: worker.generate([prompt], MAX_NEW_TOKENS, exact=False, speculate=mode == "on", **options)
                        for mode in (("off", "on") if (index + number) % 2 else ("on", "off"))
                    }
                    if replies["on"]["token_ids"] != replies["off"]["token_ids"]:
                        raise BenchmarkError(f"speculation changed the answer to {prompt!r}")
                    tokens += max(0, len(replies["off"]["token_ids"][0]) - 1)
                    for mode, reply in replies.items():
                        seconds[mode] += reply["generation_seconds"]
                rows[task]["tokens"] = tokens
                for mode, spent in seconds.items():
                    rows[task][mode].append(tokens / spent)
                say(f"round {number}  {task:<12} off {rows[task]['off'][-1]:6.1f}  on {rows[task]['on'][-1]:6.1f}")
    return {"rows": list(rows.values())}


SPECULATION = Scenario("speculation on against off", 3, ours_alone, _measure)
