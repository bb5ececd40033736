"""Convert a click table to Vowpal Wabbit's text format, with vectorized Arrow kernels.

python -m benchmarking.vowpal_wabbit_input CSV OUTPUT

Each category has its own namespace. The numbers are not scaled, since Vowpal Wabbit's updates are
normalized. A missing number sets an indicator, as it does in dist-logreg.
"""

import sys

import pyarrow as pa
import pyarrow.compute as pc
from benchmarking.clicks import CATEGORICAL_COLUMNS, LABEL, NUMERIC_COLUMNS
from pyarrow import csv


def convert_table(path: str, output_path: str) -> None:
    types = dict.fromkeys([LABEL, *NUMERIC_COLUMNS, *CATEGORICAL_COLUMNS], pa.string())
    options = csv.ConvertOptions(column_types=types, strings_can_be_null=True)
    with open(output_path, "wb") as file:
        for batch in csv.open_csv(path, convert_options=options):
            parts = [pc.if_else(pc.equal(batch[LABEL], "1"), "1 |n", "-1 |n")]
            for name in NUMERIC_COLUMNS:
                pairs = pc.binary_join_element_wise(f" {name}:", batch[name], "")
                parts.append(pairs.fill_null(f" {name}_missing"))
            for name in CATEGORICAL_COLUMNS:
                parts += f" |{name} ", batch[name]
            lines = pc.binary_join_element_wise(*parts, "\n", "")
            file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])


if __name__ == "__main__":
    convert_table(*sys.argv[1:])
