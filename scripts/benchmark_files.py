"""Time whole commands on files, against a process that only reads them, and against peers.

python scripts/run.py --group peers scripts/benchmark_files.py [BENCHMARK ...] [--directory DIR]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarking import file_benchmarks, file_peers, table_shapes

BENCHMARKS = {
    **{name: partial(file_benchmarks.benchmark_table, shape=name) for name in table_shapes.SHAPES},
    "ten-times": file_benchmarks.benchmark_row_scaling,
    "heart": file_benchmarks.benchmark_heart,
    "libsvm": file_benchmarks.benchmark_libsvm,
    **{name: partial(file_peers.benchmark_peer, name=name) for name in file_peers.PEERS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_argument = parser.add_argument
    add_argument("benchmarks", nargs="*", choices=list(BENCHMARKS), help="default: clicks")
    add_argument("--formats", nargs="+", choices=["csv", "parquet"], default=["csv", "parquet"])
    add_argument("--rows", type=int, default=2_500_000, help="other shapes scale with this")
    add_argument("--seed", type=int, default=0)
    add_argument("--repeats", type=int, default=3, help="timed runs of each process")
    add_argument("--timeout", type=float, default=600, help="seconds for one run of a peer")
    add_argument("--directory", type=Path, help="keeps the generated files, and reuses them")
    add_argument("--data", type=Path, help="the directory with heart/heart_kaggle_1025.csv")
    add_argument("--baseline", type=Path, help="another checkout, whose `train` is also measured")
    settings = parser.parse_args()
    if "heart" in settings.benchmarks and not settings.data:
        parser.error("heart needs --data")
    with tempfile.TemporaryDirectory() as output_directory:
        settings.output_directory = Path(output_directory)
        settings.directory = (settings.directory or settings.output_directory).resolve()
        settings.directory.mkdir(parents=True, exist_ok=True)
        for name in settings.benchmarks or ["clicks"]:
            BENCHMARKS[name](settings)


if __name__ == "__main__":
    main()
