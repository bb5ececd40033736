"""Plot the fastest layout by d/n and worker count, and compare it with the choice of `auto`.

python scripts/run.py scripts/crossover.py [--workers 2,4,8] [--out DIR]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from benchmarking.workloads import make_factor_data, make_sparse_data
from matplotlib.figure import Figure

import dist_logreg
from dist_logreg.comparison.chart import LAYOUT_COLORS

RATIOS = 1e-3, 1e-2, 0.1, 0.3, 1, 3, 10, 100, 1e3
_DRAWS_PER_ROW = 30


def generate_problems(size: float, seed: int) -> Iterator[tuple[str, float, Any, np.ndarray]]:
    """Yield (kind, d/n, X, y) with constant n × d: `size` if dense, 500 × `size` if sparse."""
    rng = np.random.default_rng(seed)
    for ratio in RATIOS:
        row_count = round((size / ratio) ** 0.5)
        yield "dense", ratio, *make_factor_data(row_count, round(row_count * ratio), 8, 0.2, rng)
    for ratio in RATIOS:
        row_count = round((500 * size / ratio) ** 0.5)
        yield (
            "sparse",
            ratio,
            *make_sparse_data(row_count, round(row_count * ratio), _DRAWS_PER_ROW, rng),
        )


def measure_layouts(X: Any, y: np.ndarray, repeats: int) -> dict[str, Any]:
    comparisons = [dist_logreg.compare(X, y, methods=[]) for _ in range(repeats)]
    table = (
        pd.concat(comparison.table for comparison in comparisons)
        .groupby(["grid", "layout"])
        .seconds.median()
    )
    chosen = table["{}x{}".format(*comparisons[0].auto_partition)]
    return {
        **table.droplevel("grid"),
        "best": table.idxmin()[1],
        "auto": chosen.index[0],
        "auto_over_best": chosen.iloc[0] / table.min(),
    }


def draw_sweep(results: pd.DataFrame) -> Figure:
    worker_counts = results.workers.unique()
    figure = Figure((3.8 * len(worker_counts), 6), layout="constrained")
    axes = figure.subplots(2, len(worker_counts), sharex=True, sharey="row", squeeze=False)
    for ax, ((kind, worker_count), group) in zip(
        axes.flat, results.groupby(["kind", "workers"]), strict=True
    ):
        log_ratios = np.log(group.ratio.to_numpy())
        edges = np.exp(
            [log_ratios[0] - 0.5, *(log_ratios[1:] + log_ratios[:-1]) / 2, log_ratios[-1] + 0.5]
        )
        for left, right, best in zip(edges, edges[1:], group.best, strict=False):
            ax.axvspan(left, right, color=LAYOUT_COLORS[best], alpha=0.12, linewidth=0)
        for layout, colour in LAYOUT_COLORS.items():
            ax.loglog(group.ratio, group[layout], ".-", color=colour, label=layout)
        chosen = [row[row["auto"]] for _, row in group.iterrows()]
        ax.plot(group.ratio, chosen, "ko", fillstyle="none", markersize=9, label="auto's choice")
        ax.set(title=f"{kind}, {worker_count} workers", xlabel="columns / rows", ylabel="seconds")
        ax.set_xlim(edges[0], edges[-1])
        ax.label_outer()
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", default="2,4,8", help="worker counts of the local clusters")
    parser.add_argument("--size", type=float, default=3e6, help="n × d of a dense problem")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    records = []
    for worker_count in sorted(set(map(int, arguments.workers.split(",")))):
        with dist_logreg.local_cluster(worker_count):
            for kind, ratio, X, y in generate_problems(arguments.size, arguments.seed):
                records.append({"kind": kind, "workers": worker_count, "ratio": ratio})
                records[-1] |= measure_layouts(X, y, arguments.repeats)
                print(
                    *(
                        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
                        for name, value in records[-1].items()
                    ),
                    flush=True,
                )
    results = pd.DataFrame(records)
    results.to_csv(arguments.out / "crossover.csv", index=False)
    draw_sweep(results).savefig(arguments.out / "crossover.png", dpi=90)
    mean_ratio, max_ratio = results.auto_over_best.agg(["mean", "max"])
    print(
        f"auto takes {mean_ratio:.3f}× the best layout's time on average, "
        f"and at most {max_ratio:.2f}×"
    )


if __name__ == "__main__":
    main()
