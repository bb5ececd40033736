"""Estimate the size of input files without reading them."""

import zlib
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from fsspec.utils import infer_compression

from dist_logreg.io.formats import InspectedFile
from dist_logreg.tabular.file_source import FileSource

_SAMPLE_BYTES = 1 << 18


class TableSize(NamedTuple):
    row_count: float
    cell_count: float
    text_bytes: float  # uncompressed


def estimate_table_size(source: FileSource, compression_margin: float = 1) -> TableSize | None:
    """Extrapolate from the largest file of each extension. Return None if a file has no size."""
    sizes_by_suffix = defaultdict[str, dict[int, int]](dict)
    for index, file in enumerate(source.files):
        if file.size is None:
            return None
        sizes_by_suffix[PurePosixPath(file.inner_path).suffix][index] = file.size
    total = np.zeros(len(TableSize._fields))
    for sizes in sizes_by_suffix.values():
        index = max(sizes, key=sizes.__getitem__)
        largest = _estimate_file_size(source.inspect_file(index), compression_margin)
        total += np.multiply(largest, sum(sizes.values()) / sizes[index])
    return TableSize(*total.tolist())


def _estimate_file_size(inspected: InspectedFile, compression_margin: float) -> TableSize:
    file, column_count = inspected.file, len(inspected.header.names)
    if (row_count := inspected.reader.row_count) is not None:
        return TableSize(row_count, row_count * column_count, inspected.text_bytes)
    with file.open_stream() as stream:
        sample = stream.read(_SAMPLE_BYTES)
    text_bytes = file.size or 0
    if len(sample) < _SAMPLE_BYTES:
        text_bytes = len(sample)
    elif infer_compression(file.inner_path):
        text_bytes = int(text_bytes * compression_margin * len(sample) / len(zlib.compress(sample)))
    line_count = max(1, sample.count(b"\n"), sample.count(b"\r"))
    is_libsvm = inspected.reader.is_libsvm
    cell_count = sample.count(b":") if is_libsvm else line_count * column_count
    scale = text_bytes / max(1, len(sample))
    return TableSize(line_count * scale, cell_count * scale, text_bytes)
