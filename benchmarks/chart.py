"""The headline as one picture: a row of panels for each precision, decode on the left and prefill on the right."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.models import HEADLINE_MODEL
from benchmarks.timing import Result, fastest, lead

OURS, PEER, INK = "#0b6e99", "#b4bcc2", "#30363b"


def draw(headline: dict[str, Result], path: Path) -> None:
    runtimes = {
        precision: list(dict.fromkeys(row["runtime"] for row in result["rows"]))
        for precision, result in headline.items()
    }
    heights = [len(names) for names in runtimes.values()]
    figure = Figure(figsize=(10, 0.9 + 0.42 * sum(heights)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.07)
    panels = figure.subplots(len(headline), 2, squeeze=False, sharex="col", height_ratios=heights)
    for pair, (precision, result) in zip(panels, headline.items(), strict=True):
        rows = result["rows"]
        for panel, speed in zip(pair, ("decode", "prefill"), strict=True):
            # A runtime that ran with several settings is drawn at its best for this speed.
            best = [fastest([row for row in rows if row["runtime"] == name], speed) for name in runtimes[precision]]
            best.sort(key=lambda row: median(row[speed]))
            speeds = [median(row[speed]) for row in best]
            colours = [OURS if row is rows[0] else PEER for row in best]
            bars = panel.barh([row["runtime"] for row in best], speeds, color=colours, height=0.7)
            ratio = f"  ({lead(rows, speed)[0]:.2f} x)" if len(rows) > 1 else ""
            labels = [f"{median(row[speed]):.0f}{ratio if row is rows[0] else ''}" for row in best]
            panel.bar_label(bars, labels, padding=4, color=INK)
            panel.set_title(f"{precision} {speed}, tokens a second", loc="left", fontsize=11, weight="bold", color=INK)
            panel.margins(x=0.4)
            panel.set_xticks([])
            panel.tick_params(length=0, labelcolor=INK)
            panel.spines[:].set_visible(False)
    first = next(iter(headline.values()))
    tokens = f"{first['workload']['prompt_tokens']} + {first['workload']['new_tokens']} tokens"
    caption = f"{HEADLINE_MODEL.split('/')[-1]}, {tokens}, {first['threads']} threads of {first['cpu']}"
    figure.supxlabel(f"{caption}. Ratios are to the fastest peer.", fontsize=9, color=INK)
    figure.savefig(path, dpi=130, facecolor="white", metadata={"Software": None})
