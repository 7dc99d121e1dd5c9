import json
from typing import Any

from stillshape.cli import arguments
from stillshape.console import format_bytes
from stillshape.pipelines.engines import DEFAULT_ENGINE


def benchmark(
    model: arguments.Model,
    engine: arguments.Engine = DEFAULT_ENGINE,
    precision: arguments.Precision = None,
    threads: arguments.Threads = None,
    as_json: arguments.Json = False,
) -> None:
    """Measure a model's load time, speed and memory on this machine."""
    from stillshape.pipelines.commands.benchmark import measure

    report = measure(model, engine, precision, threads)
    print(json.dumps(report, indent=2) if as_json else describe(report))


def describe(report: dict[str, Any]) -> str:
    kernel = f"{report['kernel']} kernel, " if report["kernel"] else ""
    memory = [
        f"{format_bytes(report[key])} {what}"
        for key, what in (("private_memory_bytes", "private"), ("weights_bytes", "of mapped weights"))
        if report[key]
    ]
    bandwidth = f"{format_bytes(report['bandwidth_bytes_per_second'])}/s"
    if share := report["bandwidth_share"]:
        cached = " (some stay in the processor's cache)" if share > 1 else ""
        bandwidth += f"; decode reads weights at {share:.0%} of that{cached}"
    each = f", each reading {format_bytes(read)} of weights" if (read := report["weights_bytes_per_token"]) else ""
    lines = {
        "model": f"{report['source']}, {report['precision']}",
        "engine": f"{report['engine']}, {kernel}threads: {report['threads']}",
        "load": f"{report['load_seconds']:.2f} s, with imports",
        "first token": f"{report['first_token_seconds'] * 1000:.0f} ms after {report['prompt_tokens']} prompt tokens",
        "prefill": f"{report['prefill_tokens_per_second']:.1f} tokens/s",
        "decode": f"{report['decode_tokens_per_second']:.1f} tokens/s over {report['new_tokens']} tokens{each}",
        "memory": ", ".join(memory) or "not known on this system",
        "bandwidth": bandwidth,
    }
    return "\n".join(f"{label:<13}{text}" for label, text in lines.items())
