import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import stillshape
from stillshape.cli import arguments
from stillshape.cli.printing import refuse_damaged
from stillshape.console import format_bytes
from stillshape.errors import StillshapeError
from stillshape.pipelines.engines import DEFAULT_ENGINE


def verify(
    model: arguments.Model,
    reference: Annotated[
        str | None, Option("--reference", help="The model to trust. A checkpoint is run in float32.")
    ] = None,
    text: Annotated[Path | None, Option("--text", help="Also measure perplexity and KL on this file.")] = None,
    max_kl: Annotated[
        float | None, Option("--max-kl", help="Fail past this KL. Default: 0.7 for a text or a pruned model.")
    ] = None,
    engine: arguments.Engine = DEFAULT_ENGINE,
    reference_engine: Annotated[str, Option("--reference-engine", help="What runs the reference.")] = DEFAULT_ENGINE,
    precision: arguments.Precision = None,
    sequence_length: arguments.SequenceLength = None,
    threads: arguments.Threads = None,
    as_json: arguments.Json = False,
) -> None:
    """Check a model's weights against their checksums, and its logits and greedy text against a reference's."""
    report = stillshape.verify(
        model,
        reference,
        engine_type=engine,
        reference_engine=reference_engine,
        precision=precision,
        sequence_length=sequence_length,
        text=text,
        max_kl=max_kl,
        num_threads=threads,
    )
    print(
        json.dumps(report, indent=2) if as_json else "\n".join(f"{label:<12}{line}" for label, line in _lines(report))
    )
    refuse_damaged(report["damaged_files"])
    if reference is not None and report["max_kl"] is not None and report["kl"] > report["max_kl"]:
        raise StillshapeError(f"The model's KL of {report['kl']:.3g} is past the limit of {report['max_kl']:g}.")
    if not report["ok"]:
        raise StillshapeError("The model differs from the reference by more than its precision explains.")


def _lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    damaged = report["damaged_files"]
    lines = [("checksums", "not recorded" if damaged is None else "MISMATCH" if damaged else "match")]
    if "reference" not in report:
        return lines
    for side in "model", "reference":
        run = report[side]
        lines.append((side, f"{run['source']}: {run['form']}, {run['precision']}, on {run['engine']}"))
        lines.append(
            ("", f"{format_bytes(run['bytes'])}, decoding {run['decode_tokens_per_second']:.1f} tokens a second")
        )
        lines.append(("", repr(run["greedy_text"] or run["greedy_ids"])))
    lines += [
        ("greedy", f"the first {report['greedy_tokens_matching']} of {report['greedy_tokens']} tokens match"),
        ("logits", f"relative error {report['relative_error']:.2g}{_limit(report['allowed_error'])}"),
    ]
    if "perplexity" in report:
        perplexities = f"{report['perplexity']:.2f} against {report['reference_perplexity']:.2f}"
        lines.append(("text", f"perplexity {perplexities}, over {report['tokens']} tokens"))
    return [
        *lines,
        ("", f"KL {report['kl']:.2g}{_limit(report['max_kl'])}, same top token {report['same_top_token']:.1%}"),
        ("verdict", "match" if report["ok"] else "MISMATCH"),
    ]


def _limit(allowed: float | None) -> str:
    return "" if allowed is None else f" ({allowed:g} allowed)"
