"""Read the first rows of a file, without parsing a whole batch."""

from dataclasses import replace

from dist_logreg.io.batches import BYTES_PER_CELL, InputBatch
from dist_logreg.io.formats import InspectedFile
from dist_logreg.io.readers.columnar import ColumnarSplit
from dist_logreg.io.text.delimited import DelimitedSplit

_SAMPLE_BYTES = 1 << 20


def read_sample(inspected: InspectedFile, columns: list[str]) -> InputBatch | None:
    """Return `columns` of about the first `_SAMPLE_BYTES` of rows, or None if there are none."""
    for split, _ in inspected.create_splits(columns, _SAMPLE_BYTES):
        if isinstance(split, DelimitedSplit):
            split = replace(split, block_bytes=_SAMPLE_BYTES)
        elif isinstance(split, ColumnarSplit):
            row_bytes = BYTES_PER_CELL * len(inspected.header.names)
            split = split.limit_rows(1 + _SAMPLE_BYTES // row_bytes)
        for batch in split.read_batches():
            return batch if len(batch.locations) else None
    return None
