"""A draft that reads a shortlist against one that reads its whole head: python -m benchmarks.shortlist

Both run in one process and take turns, on the same greedy answers. A third turn has no drafts.
"""

import argparse
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import stillshape
from benchmarks import machine, report
from benchmarks.cache import BenchmarkError
from benchmarks.models import DRAFT_MODEL, LARGE_MODEL
from benchmarks.scenarios.drafts import QUESTIONS
from stillshape.pipelines.drafts.proposer import Proposer
from stillshape.resources import usable_cores

TEXTS = {
    "English": QUESTIONS[:4],
    "Code": (
        "Write a Python function that merges two sorted lists. Give only the code.",
        "Write a C function that reverses a linked list. Give only the code.",
        "Write a JavaScript class for a least-recently-used cache. Give only the code.",
    ),
    "French, German, Russian": (
        "Explique en français pourquoi le ciel est bleu.",
        "Erkläre auf Deutsch, wie man Pfannkuchen macht.",
        "Расскажи по-русски, что посмотреть в Москве.",
    ),
}
_MODES = "shortlist", "whole", "off"


def _answer(
    pipe: stillshape.TextGenerationPipeline, question: str, mode: str, tokens: int, totals: Counter
) -> list[int]:
    """Adds its seconds, its tokens, and how much of the vocabulary its guesses read."""
    panels_of, whole = Proposer._panels, pipe._model.manifest.vocabulary

    def panels(proposer, drafts):
        listed = panels_of(proposer, drafts) if mode == "shortlist" else None
        totals.update({(mode, "guesses"): 1, (mode, "tokens read"): whole if listed is None else 16 * len(listed)})
        return listed

    unfollowed = mock.patch.object(Proposer, "follow", lambda *_: None) if mode == "whole" else nullcontext()
    with mock.patch.object(Proposer, "_panels", panels), unfollowed:
        chat = [{"role": "user", "content": question}]
        (generation,) = pipe.chat(chat, max_new_tokens=tokens, speculate=mode != "off").generations
    totals[mode, "seconds"] += generation.timings.generation_seconds
    totals[mode, "tokens"] += len(generation.token_ids) - 1
    return list(generation.token_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the models")
    arguments, rows = parser.parse_args(), []
    sizes = {"sequence_length": 256, "slots": 1, "reuse_prefix": False}
    pipe = stillshape.TextGenerationPipeline(
        LARGE_MODEL, precision=arguments.precision, draft_model=DRAFT_MODEL, **sizes
    )
    _answer(pipe, QUESTIONS[-1], "shortlist", arguments.tokens, Counter())  # the policy learns what steps cost
    for name, questions in TEXTS.items() if arguments.rounds else ():
        totals: Counter = Counter()
        for turn, question in enumerate(questions * arguments.rounds):
            modes = _MODES[turn % 3 :] + _MODES[: turn % 3]
            first, *others = (_answer(pipe, question, mode, arguments.tokens, totals) for mode in modes)
            if others != [first, first]:
                raise BenchmarkError(f"drafts changed the answer to {question!r}")
        short, whole, off = (totals[mode, "tokens"] / totals[mode, "seconds"] for mode in _MODES)
        share = totals["shortlist", "tokens read"] / totals["shortlist", "guesses"] / pipe._model.manifest.vocabulary
        rows.append([name, f"{off:.1f}", f"{whole:.1f}", f"{short:.1f}", f"{short / whole:.3f} x", f"{share:.0%}"])
    print(f"{LARGE_MODEL} in {arguments.precision}. {machine.conditions(usable_cores())}\n")
    print(report.table(["Text", "No draft", "Whole head", "Shortlist", "Gain", "Of the head"], rows))


if __name__ == "__main__":
    main()
