"""The comparison chart: one row of plots for each problem and method."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

LAYOUT_COLORS = {"row": "C0", "column": "C1", "grid": "C2"}
# (style, width). They differ so that coinciding lines, as on the iteration axis, stay visible.
_LINE_STYLES = {"row": ("-", 3.5), "column": ("--", 2), "grid": (":", 2)}
_COST_COLUMNS = "iteration", "rounds", "seconds", "bytes"
_TIME_COLORS = {"compute": "0.25", "communication": "C3", "coordinator": "0.7"}
_MIN_OPTIMALITY_GAP = 1e-10


def draw_comparisons(comparisons: Mapping[str, Any]) -> Figure:
    """Plot the optimality gap against each cost, and the time breakdown, of each `Comparison`."""
    panels = [
        (name, comparison, method)
        for name, comparison in comparisons.items()
        for method in comparison.table["method"].unique()
    ]
    figure = Figure((15, 0.5 + 2.3 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), len(_COST_COLUMNS) + 1, squeeze=False)
    for (name, comparison, method), (*cost_axes, time_ax) in zip(panels, axes, strict=True):
        history, table = (f[f["method"] == method] for f in (comparison.history, comparison.table))
        for ax, cost in zip(cost_axes, _COST_COLUMNS, strict=True):
            _plot_optimality_gaps(ax, history, cost)
        title = f"{f'{name}, ' * bool(name)}{comparison.title}: {method}"
        cost_axes[0].set_title(title, loc="left", fontweight="bold", fontsize=10, parse_math=False)
        cost_axes[0].title.set_in_layout(False)
        cost_axes[0].set_ylabel("gap to the optimum")
        _plot_time_breakdown(time_ax, table)
    handles = axes[0, 0].get_legend_handles_labels()[0] + axes[0, -1].get_legend_handles_labels()[0]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    return figure


def _plot_optimality_gaps(ax: Any, history: Any, cost: str) -> None:
    for layout, records in history.groupby("layout", sort=False):
        (line_style, line_width), color = _LINE_STYLES[layout], LAYOUT_COLORS[layout]
        ax.semilogy(
            records[cost],
            np.maximum(records["gap"], _MIN_OPTIMALITY_GAP),
            line_style,
            color=color,
            label=layout,
            linewidth=line_width,
            marker="o",
            markersize=2 * line_width + 1,
            markevery=[-1],
        )
    ax.set(xlabel=cost, xscale="log" if cost == "bytes" else "linear")
    if cost != "bytes":
        ax.set_xlim(left=0)
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=cost != "seconds"))


def _plot_time_breakdown(ax: Any, table: Any) -> None:
    offsets = np.zeros(len(table))
    for component, color in _TIME_COLORS.items():
        ax.barh(table["layout"], table[component], left=offsets, color=color, label=component)
        offsets += table[component].to_numpy()
    ax.set_xlabel("seconds")
    ax.invert_yaxis()
