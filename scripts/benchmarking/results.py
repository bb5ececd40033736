"""Format benchmark records as a Markdown table, a summary and a chart."""

import statistics
from typing import Any

from benchmarking.cells import HEADLINE
from benchmarking.peer_timing import Measurement
from matplotlib.figure import Figure

BenchmarkRecords = dict[str, dict[str, Any]]
FastestPeer = tuple[str, float, bool]  # name, seconds, is_lower_bound

_SMALL_SECONDS = 1.0


def find_fastest_peer(results: dict[str, Measurement]) -> FastestPeer:
    name = min(results, key=lambda name: (results[name].is_lower_bound, results[name].seconds))
    return name, results[name].seconds, results[name].is_lower_bound


def format_table(records: BenchmarkRecords) -> str:
    lines = [_format_row(name, record) for name, record in records.items()]
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    body = [[line.get(heading, "") for heading in headings] for line in lines]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [headings, ["---"] * len(headings), *body]
    )


def _format_row(name: str, record: dict[str, Any]) -> dict[str, str]:
    seconds = record["seconds"]
    cells = {"cell": name, "shape": "{:,} × {:,}".format(*record["shape"])}
    cells |= {mode: f"{duration:.3g}" for mode, duration in seconds.items()}
    cells |= {
        "reads": f"{seconds['threads'] / record['read']:,.0f}",
        "memory": f"{record['memory']:.2f}",
    }
    for kind, (peer, peer_seconds, is_lower_bound) in record["peers"].items():
        trainer_seconds = seconds["threads" if kind == "local" else "resident 2"]
        bound_prefix = "> " * is_lower_bound
        peer_label = "all stopped" if is_lower_bound else peer
        cells[kind] = f"{bound_prefix}{peer_seconds:.3g}, {peer_label}"
        cells[f"ratio to {kind}"] = f"{bound_prefix}{peer_seconds / trainer_seconds:.1f}×"
    return cells


def format_summary(records: BenchmarkRecords) -> str:
    ratios, excess_ms, lines = {}, {}, []
    for name, record in records.items():
        if "local" in record["peers"]:
            trainer_seconds = record["seconds"]["threads"]
            peer_seconds = record["peers"]["local"][1]
            if peer_seconds > _SMALL_SECONDS:
                ratios[name] = peer_seconds / trainer_seconds
            else:
                excess_ms[name] = 1000 * (trainer_seconds - peer_seconds)
    if ratios:
        mean, min_cell = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
        lines.append(
            f"{len(ratios)} cells where the fastest peer needs over a second: a geometric mean of "
            f"{mean:.1f}×, and a minimum of {ratios[min_cell]:.1f}× ({min_cell})."
        )
    if excess_ms:
        max_cell = max(excess_ms, key=excess_ms.get)
        slower_count = sum(milliseconds > 0 for milliseconds in excess_ms.values())
        lines.append(
            f"{len(excess_ms)} smaller cells, of which {slower_count} are slower than the peer. "
            f"The largest time difference is {excess_ms[max_cell]:.1f} ms ({max_cell})."
        )
    return "\n".join(lines)


def draw_chart(records: BenchmarkRecords) -> Figure:
    headline_records = {name: records[name] for name in HEADLINE if name in records}
    figure = Figure((7.5, 0.3 + 0.95 * len(headline_records)), layout="constrained")
    axes = figure.subplots(len(headline_records), squeeze=False).ravel()
    for ax, (name, record) in zip(axes, headline_records.items(), strict=True):
        trainer_seconds = record["seconds"]["threads"]
        (peer, peer_seconds, is_lower_bound) = record["peers"]["local"]
        bars = ax.barh([peer, "dist-logreg"], [peer_seconds, trainer_seconds], color=["0.7", "C0"])
        prefix = "> " * is_lower_bound
        labels = [
            f"{prefix}{peer_seconds:.3g} s",
            f"{trainer_seconds:.3g} s, {prefix}{peer_seconds / trainer_seconds:.1f}× as fast",
        ]
        ax.bar_label(bars, labels, padding=4)
        ax.set_title("{}: {:,} × {:,}".format(name, *record["shape"]), loc="left", fontsize=10)
        ax.set(xlim=(0, 1.12 * max(trainer_seconds, peer_seconds)), xticks=[])
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
