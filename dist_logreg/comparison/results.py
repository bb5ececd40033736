"""`Comparison`: the costs of each benchmarked fit, the recommendation, and the output files."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dist_logreg._utils.atomic import create_directory, open_atomic
from dist_logreg._utils.messages import format_bytes
from dist_logreg._utils.urls import (
    StorageOptions,
)
from dist_logreg.distributed.layout import Shape
from dist_logreg.distributed.traffic import Traffic
from dist_logreg.fitting.result import FitResult, serialize_history

AUTO_METHOD = "auto"
FILE_NAMES = "comparison.csv", "comparison.md", "comparison.png"
_TIMING_NOISE_FACTOR = 1.1  # the time of a single run varies by about this factor


@dataclass(frozen=True)
class BenchmarkResult:
    """One timed fit: one solver in one layout."""

    layout: str  # "row", "column" or "grid"
    method: str
    fit: FitResult
    seconds: float
    traffic: Traffic
    scatter_seconds: float

    @property
    def partition(self) -> Shape | str:
        """The value of the `partition` option that selects this layout."""
        return self.fit.partition if self.layout == "grid" else self.layout

    @property
    def key_columns(self) -> dict[str, str]:
        shape = "{}x{}".format(*self.fit.partition)
        return {"layout": self.layout, "grid": shape, "method": self.method}

    @property
    def cost_columns(self) -> dict[str, float]:
        return {
            "rounds": self.traffic.rounds,
            "bytes": self.traffic.bytes,
            "coordinator_bytes": self.traffic.coordinator_bytes,
            "peer_bytes": self.traffic.peer_bytes,
            "seconds": self.seconds,
        }


class Comparison:
    """The costs of fitting one problem in the row, column and grid layouts.

    `compare` returns instances; do not construct one directly. `print(comparison)` shows the table
    and the recommendation. Costs are measured from the time the data is on the workers until the
    coefficients are returned, including the solver's setup.

    Attributes
    ----------
    table : DataFrame
        One row per layout and method, with these columns:

        - `layout`, `grid`, `method`: "row", "column" or "grid"; its shape, such as "2x2"; and the
          solver.
        - `converged`, `gap`, `iterations`: the outcome. `gap` is the objective's relative distance
          from the optimum.
        - `rounds`, `bytes`, `coordinator_bytes`: the number of requests to the workers, the total
          traffic, and the traffic through the coordinator.
        - `peer_bytes`: the rest of `bytes`, which the workers send directly to each other.
        - `seconds`: the sum of `compute` (the slowest worker of each round), `communication` (the
          remaining wait) and `coordinator` (the time between rounds).
        - `placing`: the seconds spent distributing the data, which `seconds` excludes.
    history : DataFrame
        One row per iteration of each fit, with `layout`, `grid`, `method`, `iteration`,
        `objective`, `gap`, `gradient_norm`, and the cumulative `seconds`, `rounds`, `bytes`,
        `coordinator_bytes` and `peer_bytes`.
    best : {"row", "column"} or tuple of (int, int)
        The `partition` in which `solver="auto"` was fastest. Converged fits take precedence.
    auto_partition : tuple of (int, int)
        The grid shape that `partition="auto"` would select.
    recommendation : str
        `best` and `auto_partition` as text, with the reasons.
    title : str
        The shape of X and the number of workers.
    """

    def __init__(
        self,
        results: list[BenchmarkResult],
        optimum: float,
        title: str,
        auto_selection: tuple[Shape, str],
    ) -> None:
        objectives = [record.objective for result in results for record in result.fit.history]
        optimum = min(optimum, *objectives)
        self.title, (self.auto_partition, auto_reason) = title, auto_selection
        histories = (_build_history(result, optimum) for result in results)
        self.history = pd.concat(histories, ignore_index=True)
        methods = [result.method for result in results]
        by_method = sorted(results, key=lambda result: methods.index(result.method))
        self.table = pd.DataFrame([_build_table_row(result, optimum) for result in by_method])
        best, runner_up, *_ = sorted(
            (result for result in results if result.method == AUTO_METHOD),
            key=lambda result: (bool(result.fit.convergence_warning), result.seconds),
        )
        self.best = best.partition
        self.recommendation = (
            f"{_format_recommendation(best, runner_up)}\nWith the default partition, {auto_reason}."
        )

    def __str__(self) -> str:
        formatters = {
            "gap": "{:.1e}".format,
            "converged": lambda value: "yes" if value else "no",
            **dict.fromkeys(["bytes", "coordinator_bytes", "peer_bytes"], format_bytes),
            **dict.fromkeys(self.table.select_dtypes(float).columns.drop("gap"), "{:.3f}".format),
        }
        table = self.table.to_string(index=False, formatters=formatters)
        return f"{self.title}\n\n{table}\n\n{self.recommendation}"

    def write(
        self,
        output_directory: str | os.PathLike[str],
        *,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write the results as three files, replacing any of the same names.

        `comparison.csv` holds `history`, `comparison.md` the table and the recommendation, and
        `comparison.png` a chart of the gap against each cost.

        Parameters
        ----------
        output_directory : str or path-like
            A directory or its URL. It is created if it does not exist.
        storage_options : dict, optional
            Options of the fsspec file system of a URL, such as credentials.
        """
        write_comparisons({"": self}, output_directory, storage_options)


def write_comparisons(
    comparisons: Mapping[str, Comparison],
    output_directory: str | os.PathLike[str],
    storage_options: StorageOptions = None,
) -> None:
    """Write several comparisons, keyed by the name of the problem, to one set of files."""
    from dist_logreg.comparison.chart import draw_comparisons  # matplotlib is slow to import

    histories = {name: comparison.history for name, comparison in comparisons.items()}
    history = pd.concat(histories, names=["problem"]).droplevel(1)
    markdown = "\n".join(
        f"```text\n{f'{name}: ' * bool(name)}{comparison}\n```\n"
        for name, comparison in comparisons.items()
    )
    with ExitStack() as stack:
        csv_file, markdown_file, chart_file = (
            stack.enter_context(open_atomic(path, storage_options))
            for path in prepare_output_paths(output_directory, storage_options)
        )
        history.to_csv(csv_file, index=any(comparisons))
        markdown_file.write(markdown.encode())
        draw_comparisons(comparisons).savefig(chart_file, format="png", dpi=100)


def prepare_output_paths(
    output_directory: str | os.PathLike[str], storage_options: StorageOptions = None
) -> list[str]:
    """Create `output_directory` if it does not exist, and return the paths of the three files."""
    create_directory(output_directory, storage_options)
    return [os.path.join(output_directory, name) for name in FILE_NAMES]


def _build_history(result: BenchmarkResult, optimum: float) -> pd.DataFrame:
    history = pd.DataFrame(serialize_history(result.fit.history))
    history["peer_bytes"] = history["bytes"] - history["coordinator_bytes"]
    # The records exclude the setup cost. Add it as if it all preceded the first iteration.
    for name, final_cost in result.cost_columns.items():
        history[name] += final_cost - history[name].iloc[-1]
    history.insert(2, "gap", history["objective"] / optimum - 1)
    return pd.DataFrame(result.key_columns, history.index).join(history)


def _build_table_row(result: BenchmarkResult, optimum: float) -> dict[str, object]:
    traffic, last_record = result.traffic, result.fit.history[-1]
    return {
        **result.key_columns,
        "converged": not result.fit.convergence_warning,
        "gap": last_record.objective / optimum - 1,
        "iterations": last_record.iteration,
        **result.cost_columns,
        "compute": traffic.compute_seconds,
        "communication": traffic.seconds - traffic.compute_seconds,
        "coordinator": result.seconds - traffic.seconds,
        "placing": result.scatter_seconds,
    }


def _format_recommendation(best: BenchmarkResult, runner_up: BenchmarkResult) -> str:
    if best.fit.convergence_warning:
        return f"Recommendation: none, as no layout converged. {best.fit.convergence_warning}."
    best_cost, runner_up_cost = (
        f"{result.seconds:.3g} s and {format_bytes(result.traffic.bytes)}"
        for result in (best, runner_up)
    )
    text = f"Recommendation: `partition={best.partition!r}`. The method 'auto' took {best_cost}"
    if runner_up.fit.convergence_warning:
        return f"{text}, and the other layouts did not converge."
    is_tie = runner_up.seconds < _TIMING_NOISE_FACTOR * best.seconds
    caveat = " The difference is within the timing noise of one run." if is_tie else ""
    return f"{text}, against {runner_up_cost} for `partition={runner_up.partition!r}`.{caveat}"
