"""One panel a scenario: its headline figure as bars, with the range over the rounds."""

from pathlib import Path

from matplotlib.figure import Figure

from .figures import Outcome
from .options import LLAMA_CPP, TRANSFORMERS, URL, VLLM

_PEER_COLOUR, _OUR_COLOUR = "#a3a9b1", "#d9581e"
_PEERS = (TRANSFORMERS, LLAMA_CPP, URL, VLLM)


def write_plot(outcomes: list[Outcome], path: Path) -> None:
    panels = [(outcome, rows) for outcome in outcomes if (rows := list(outcome.best_rows().values()))]
    if not panels:
        path.unlink(missing_ok=True)
        return
    heights = [0.8 + 0.3 * len(rows) for _, rows in panels]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(panels), 1, height_ratios=[len(rows) for _, rows in panels])
    for index, (outcome, rows) in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        for row in rows:
            median, values = row.medians()[outcome.headline], row.values(outcome.headline)
            colour = _PEER_COLOUR if row.group.startswith(_PEERS) else _OUR_COLOUR
            spread = [[median - min(values)], [max(values) - median]]
            bars = axes.barh(row.label, median, xerr=spread, color=colour)
            axes.bar_label(bars, [f"{median:,.0f}" if median >= 100 else f"{median:.3g}"], padding=4)
        axes.set_title(f"{outcome.name}: {outcome.headline}", loc="left", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
