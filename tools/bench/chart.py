"""Draws a run's gains as bars."""

from pathlib import Path

from tools.bench.report import Row

LABELS = {
    "lower": "lower",
    "pass": "the pass, with live weights",
    "compile": "torch.compile",
    "loaded": "the pass, loaded",
}


def draw(rows: list[Row], engines: list[str], path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    suites = list(dict.fromkeys(row.suite for row in rows))
    figure = Figure(figsize=(5.5 * len(suites), 4.5), layout="constrained")
    height = 0.8 / len(engines)
    for axes, suite in zip(figure.subplots(1, len(suites), squeeze=False)[0], suites, strict=True):
        shown = [row for row in rows if row.suite == suite]
        for number, engine in enumerate(engines):
            places = [place + (number + 0.5) * height - 0.4 for place in range(len(shown))]
            gains = [row.speedup(engine) or 0 for row in shown]
            bars = axes.barh(places, gains, height, label=LABELS[engine], zorder=2)
            axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(shown)), [row.workload for row in shown])
        axes.invert_yaxis()
        axes.set(title=suite, xlabel="Speed over the fastest peer")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
