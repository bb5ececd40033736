"""Read files as `train` and the predictions do, without fitting a model."""

from dataclasses import replace

from dist_logreg.io.batches import read_splits
from dist_logreg.io.files import find_files
from dist_logreg.io.formats import inspect_file
from dist_logreg.io.options import ReadOptions, SchemaHints


def read_file_batches(inspected_file, selected_columns, split_bytes):
    byte_ranges = inspected_file.compute_scan_ranges(split_bytes)
    scans = [inspected_file.text_range.scan_range(*byte_range) for byte_range in byte_ranges]
    splits = replace(inspected_file, range_scans=scans).create_splits(selected_columns, split_bytes)
    return list(read_splits(split for split, _ in splits))


def read_rows(path, split_bytes=1 << 20, hints=None, **options):
    """Return a tuple for each row, in the order of the first file's columns."""
    rows, names = [], None
    for file in find_files([path], None):
        inspected_file = inspect_file(file, ReadOptions(**options), hints or SchemaHints())
        names = names or inspected_file.header.names
        for batch in read_file_batches(inspected_file, names, split_bytes):
            rows += zip(*batch.table.select(names).to_pydict().values(), strict=True)
    return rows
