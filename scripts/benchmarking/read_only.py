"""The unit of the file benchmarks: read a table with pyarrow, and dictionary-encode its text.

python -m benchmarking.read_only PATH
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet


def read_table(path: Path) -> list[pa.ChunkedArray]:
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        if path.suffix == ".parquet":
            table = parquet.read_table(path)
        else:
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            table = pa.concat_tables(pool.map(csv.read_csv, files), promote_options="permissive")
        text_columns = [column for column in table.columns if pa.types.is_string(column.type)]
        return list(pool.map(pc.dictionary_encode, text_columns))


if __name__ == "__main__":
    read_table(Path(sys.argv[1]))
