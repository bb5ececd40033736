"""Digests of a fit's data, which are independent of its chunks and of the workers that hold it.

Each nonzero value is hashed with its row and column index, and the hashes are summed. Stored
checkpoints depend on every detail of this.
"""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from dist_logreg._utils.thread_pool import get_thread_slices, parallel_map
from dist_logreg.distributed.backend import Backend
from dist_logreg.distributed.chunked_array import ChunkedArray
from dist_logreg.io.clusters import compute_cluster_keys
from dist_logreg.io.labels import factorize_labels
from dist_logreg.linalg.conversion import as_block, as_column, as_matrix

_MAX_BATCH_SIZE = 1 << 17  # entries that are copied and hashed at a time


class Checksum(NamedTuple):
    """The sums of the hashes of one chunk."""

    base: int  # as release 0.1.0 computes it: numbers as float64, and text by its CRC-32
    extra: int = 0  # distinguishes the values that collide in `base`


class Fingerprint(str):
    """A digest that also equals release 0.1.0's digest of the same data, whose checkpoints resume.

    The string itself covers `Checksum.extra`, and is what a new checkpoint stores.
    """

    base_digest: str

    @classmethod
    def from_checksums(cls, checksums: list[Checksum], *metadata: Any) -> Self:
        base_digest = compute_digest((checksum.base for checksum in checksums), *metadata)
        fingerprint = cls(compute_digest((checksum.extra for checksum in checksums), base_digest))
        fingerprint.base_digest = base_digest
        return fingerprint

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Fingerprint):
            return str(self) == str(other)
        return other in (str(self), self.base_digest)

    def __ne__(self, other: object) -> bool:
        return not self == other


def compute_digest(sums: Iterable[int], *metadata: Any) -> str:
    return hashlib.sha256(repr((sum(sums) % 2**64, metadata)).encode()).hexdigest()


def hash_text(text: str) -> int:
    """Return an odd 53-bit hash: exact as a float64, and invertible as a factor modulo 2⁶⁴."""
    return int.from_bytes(hashlib.sha256(ascii(text).encode()).digest()[:8]) >> 11 | 1


def fingerprint_arrays(backend: Backend, arrays: dict[str, ChunkedArray]) -> str:
    """Hash each chunk in the process that holds it."""
    checksums, futures = [], []
    with backend.batch_tasks():
        for name, array in arrays.items():
            for row_range, chunk_row in zip(array.get_ranges(0), array.chunks, strict=True):
                for column_range, chunk in zip(array.get_ranges(1), chunk_row, strict=True):
                    arguments = chunk.value, name, row_range.start, column_range.start
                    if chunk.owner is None:
                        checksums.append(_hash_chunk(*arguments))
                    else:
                        futures.append(backend.submit_task(chunk.owner, _hash_chunk, *arguments))
    shapes = [(name, (array.get_length(0), array.get_length(1))) for name, array in arrays.items()]
    return Fingerprint.from_checksums(checksums + backend.gather_checksums(futures), sorted(shapes))


def fingerprint_splits(splits: list[tuple[np.ndarray, np.ndarray]]) -> str:
    """Hash each fold's training and test indices as columns, plus 1 since zeros are not hashed."""
    columns = [row_indices + 1 for split in splits for row_indices in split]
    hashes = (hash_values(column, "", 0, index) for index, column in enumerate(columns))
    return compute_digest(hashes, len(columns))


def _hash_chunk(chunk: Any, name: str, first_row: int, first_column: int) -> Checksum:
    values = as_matrix(chunk) if name == "X" else as_column(chunk, name)
    if name == "clusters":
        values = compute_cluster_keys(values.ravel())
    # A fit also rounds every other input to float64.
    if name not in ("y", "clusters") or not values.size:
        return Checksum(hash_values(values, name, first_row, first_column))
    if values.dtype.kind in "biuf":
        components = values, _compute_rounding_errors(values)
    else:
        classes, codes = factorize_labels(values.ravel())
        texts = [str(label) for label in classes.tolist()]
        crc_values = np.array([zlib.crc32(text.encode()) for text in texts])
        components = crc_values[codes], np.array([hash_text(text) for text in texts])[codes]
    return Checksum(*(hash_values(array, name, first_row, first_column) for array in components))


def _compute_rounding_errors(labels: np.ndarray) -> np.ndarray:
    """Return exactly what each label loses as a float64, which is 0 up to 2⁵³."""
    rounded = labels.astype(np.float64)
    if labels.dtype.kind in "iu" and labels.itemsize == 8:
        low_bits = labels & 0x7FF  # the other 53 bits convert exactly
        return (labels - low_bits).astype(np.float64) - rounded + low_bits
    with np.errstate(invalid="ignore"):  # the fit reports infinite labels
        return labels - rounded


def hash_values(values: Any, name: str, first_row: int, first_column: int = 0) -> int:
    """Return the sum of the hashes of `values`, a vector or a submatrix of the input `name`."""
    if not values.size:
        return 0
    block = as_block(values[:, None] if len(values.shape) == 1 else values)
    row_count, column_count = block.shape
    first_column += zlib.crc32(name.encode()) << 30
    batch_rows = max(1, _MAX_BATCH_SIZE * row_count // values.size)

    def hash_rows(row_slice: slice) -> int:
        batches = (
            range(start, min(start + batch_rows, row_slice.stop))
            for start in range(row_slice.start, row_slice.stop, batch_rows)
        )
        return sum(
            block.get_submatrix(batch, range(column_count)).hash_entries(
                first_row + batch.start, first_column
            )
            for batch in batches
        )

    return sum(parallel_map(hash_rows, get_thread_slices(row_count, values.size)))
