"""The tables of the file benchmarks, which are generated once into a directory."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from benchmarking import clicks
from pyarrow import csv, parquet

_BATCH_CELLS = 8_000_000
_CSV_OPTIONS = csv.WriteOptions(quoting_style="none")
_STRING_LEVEL_COUNTS = 10, 1_000, 20_000, 100_000


def generate_numbers(row_count: int, seed: int, column_count: int) -> Iterator[pa.Table]:
    rng, batch_size = np.random.default_rng(seed), _BATCH_CELLS // column_count
    coefficients = rng.normal(0, 3 / np.sqrt(column_count), column_count)
    for start in range(0, row_count, batch_size):
        X = rng.standard_normal((column_count, min(batch_size, row_count - start))).round(4)
        columns = {f"x{index}": values for index, values in enumerate(X)}
        yield pa.table({clicks.LABEL: clicks.draw_labels(rng, coefficients @ X), **columns})


def generate_long_strings(row_count: int, seed: int) -> Iterator[pa.Table]:
    """Yield categorical columns of URLs with 60 to 260 characters."""
    rng, batch_size = np.random.default_rng(seed), 100_000
    level_names = [
        pa.array(f"https://example.org/{rng.bytes(n).hex()}" for n in rng.integers(20, 120, count))
        for count in _STRING_LEVEL_COUNTS
    ]
    effects = [rng.normal(0, 1, count) for count in _STRING_LEVEL_COUNTS]
    for start in range(0, row_count, batch_size):
        logits, columns = np.zeros(min(batch_size, row_count - start)), {}
        for index, (levels, effect) in enumerate(zip(level_names, effects, strict=True)):
            codes = (len(levels) * rng.random(len(logits)) ** 3).astype(int)
            columns[f"url{index}"] = levels.take(codes)
            logits += effect[codes]
        yield pa.table({clicks.LABEL: clicks.draw_labels(rng, logits), **columns})


@dataclass(frozen=True)
class Shape:
    generate_batches: Callable[[int, int], Iterator[pa.Table]]
    row_fraction: float = 1  # of the click table's rows, for files of similar sizes
    file_rows: int | None = None  # if set, the table is a directory of files with this many rows
    has_one_row_group: bool = False


SHAPES = {
    "clicks": Shape(clicks.generate_batches),
    "numbers": Shape(partial(generate_numbers, column_count=31)),
    "wide": Shape(partial(generate_numbers, column_count=2000), row_fraction=0.016),
    "long-strings": Shape(generate_long_strings, row_fraction=0.4),
    "small-files": Shape(clicks.generate_batches, file_rows=2500),
    "one-row-group": Shape(clicks.generate_batches, has_one_row_group=True),
}
_HELD_OUT = {"held-out": Shape(partial(clicks.generate_batches, is_held_out=True), 0.1)}


def get_table(directory: Path, name: str, file_format: str, click_rows: int, seed: int) -> Path:
    """Return the path of the table `name`, and generate it if `directory` lacks it."""
    shape = (SHAPES | _HELD_OUT)[name]
    row_count = round(click_rows * shape.row_fraction)
    path = directory / f"{name}-{row_count}-{seed}.{file_format}"
    if not path.exists():
        # An interrupted run must not leave a short table under the final name.
        partial_path = path.with_name(f"partial-{path.name}")
        _write_table(partial_path, shape, shape.generate_batches(row_count, seed))
        partial_path.rename(path)
    return path


def _write_table(path: Path, shape: Shape, batches: Iterator[pa.Table]) -> None:
    if shape.file_rows:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        parts = (part for table in batches for part in table.to_batches(shape.file_rows))
        for index, part in enumerate(parts):
            with _open_writer(path / f"part-{index:05}{path.suffix}", part.schema) as writer:
                writer.write(part)
    elif shape.has_one_row_group:
        table = pa.concat_tables(batches)
        parquet.write_table(table, path, row_group_size=len(table))
    else:
        with ExitStack() as stack:
            writer = None
            for table in batches:
                writer = writer or stack.enter_context(_open_writer(path, table.schema))
                writer.write_table(table)


def _open_writer(path: Path, schema: pa.Schema) -> csv.CSVWriter | parquet.ParquetWriter:
    if path.suffix == ".csv":
        return csv.CSVWriter(path, schema, write_options=_CSV_OPTIONS)
    return parquet.ParquetWriter(path, schema)
