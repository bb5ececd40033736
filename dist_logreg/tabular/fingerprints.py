"""A table's digest, for checkpoints and retries.

It covers the values as they were read: the rounding of scaled values depends on the batches.
"""

import numpy as np

from dist_logreg.distributed.backend import Backend
from dist_logreg.fitting.recovery.fingerprints import Checksum, Fingerprint, hash_text, hash_values
from dist_logreg.tabular.encoding.columns import TextColumn, hash_strings
from dist_logreg.tabular.table import DistributedTable, LabeledBatch


def fingerprint_table(backend: Backend, table: DistributedTable) -> str:
    row_counts = table.class_counts.sum(axis=1)
    first_rows = (row_counts.cumsum() - row_counts).tolist()
    task_inputs = [
        batch.build_input(first_row, group.features if index else None)
        for index, group in enumerate(table.column_groups)
        for batch, first_row in zip(group.batches, first_rows, strict=True)
    ]
    names = [name for group in table.column_groups for name in group.features]
    checksums = backend.gather_checksums(backend.map_tasks(_hash_batch, task_inputs))
    return Fingerprint.from_checksums(checksums, int(row_counts.sum()), names, table.classes.values)


def _hash_batch(batch: LabeledBatch, first_row: int, features: list[str] | None) -> Checksum:
    """Hash only `features`, or with None all the columns and the labels.

    Every column group repeats the labels, weights and offsets, so only the first passes None.
    """
    parsed, extra = batch.parsed, 0
    base = hash_values(batch.labels, "", first_row) if features is None else 0
    if parsed.matrix is not None:
        base += hash_values(parsed.matrix, "X", first_row)
    for name in parsed.columns if features is None else features:
        if isinstance(column := parsed.columns[name], TextColumn):
            values = (hash_strings(column.levels) >> np.uint64(11))[column.codes]
        else:
            values = column.values
        base += (column_sum := hash_values(values, name, first_row))
        extra += column_sum * hash_text(name)  # `hash_values` uses only the CRC-32 of `name`
    return Checksum(base, extra)
