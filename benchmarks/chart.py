"""The headline as one picture: a row of panels for each prompt, decode on the left and prefill on the right."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.models import LARGE_MODEL
from benchmarks.report import ByPrecision, best_of_each_runtime
from benchmarks.timing import lead

OURS, PEER, INK = "#0b6e99", "#b4bcc2", "#30363b"


def draw(headline: ByPrecision, path: Path) -> None:
    ((kind, result),) = headline.items()
    races = result["races"]
    heights = [len(best_of_each_runtime(race["rows"], "decode")) for race in races.values()]
    figure = Figure(figsize=(10, 1.2 + 0.36 * sum(heights)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.07)
    panels = figure.subplots(len(races), 2, squeeze=False, sharex="col", height_ratios=heights)
    for pair, (name, race) in zip(panels, races.items(), strict=True):
        rows = race["rows"]
        for panel, speed in zip(pair, ("decode", "prefill"), strict=True):
            best = best_of_each_runtime(rows, speed)
            best.sort(key=lambda row: median(row[speed]))
            speeds = [median(row[speed]) for row in best]
            colours = [OURS if row is rows[0] else PEER for row in best]
            bars = panel.barh([row["runtime"] for row in best], speeds, color=colours, height=0.7)
            ratio = f"  ({lead(rows, speed)[0]:.2f} x)" if len(rows) > 1 else ""
            labels = [
                f"{median(row[speed]):.{int(speed == 'decode')}f}{ratio if row is rows[0] else ''}" for row in best
            ]
            panel.bar_label(bars, labels, padding=4, color=INK)
            panel.set_title(f"{speed.capitalize()}: {name}", loc="left", fontsize=11, weight="bold", color=INK)
            panel.margins(x=0.4)
            panel.set_xticks([])
            panel.tick_params(length=0, labelcolor=INK)
            panel.spines[:].set_visible(False)
    caption = f"Tokens a second from {LARGE_MODEL.split('/')[-1]}'s {kind} file. Ratios are to the fastest peer."
    figure.supxlabel(f"{caption}\n{result['threads']} threads of {result['cpu']}", fontsize=9, color=INK)
    figure.savefig(path, dpi=130, facecolor="white", metadata={"Software": None})
