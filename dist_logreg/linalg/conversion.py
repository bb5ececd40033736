"""Conversion of chunks of user data to blocks, arrays and the metadata that a layout needs.

`BLOCK_TYPES` is the registry of the storage types from which a chunk's is selected.

Workers run this module, so pandas objects are recognized by their attributes, without an import.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dist_logreg.linalg.block import Block, Storage
from dist_logreg.linalg.coded import CODED, CodedBlock
from dist_logreg.linalg.dense import DENSE, DenseBlock
from dist_logreg.linalg.sparse import CSR, CsrBlock

BLOCK_TYPES: dict[Storage, type[Block]] = {DENSE: DenseBlock, CSR: CsrBlock, CODED: CodedBlock}

# The sampled labels, as fractions of the rows. Multiples of the golden ratio have no period.
_LABEL_POSITIONS = np.arange(256) * (5**0.5 - 1) / 2 % 1
_HASHED_VALUE_COUNT = 1024  # approximately, from each chunk


def register_block_type(block_type: type[Block]) -> None:
    """Add a storage type, which takes precedence over those registered before it."""
    BLOCK_TYPES[block_type.storage] = block_type


def get_block_type(chunk: Any) -> type[Block]:
    """Return the last registered type that accepts `chunk`. `DenseBlock` accepts any chunk."""
    for block_type in reversed(BLOCK_TYPES.values()):
        if block_type.accepts_chunk(chunk):
            break
    return block_type


def get_common_storage(storages: Iterable[Storage]) -> Storage:
    """Return the storage to which a mixture of `storages` is converted: the last registered."""
    return max(storages, key=list(BLOCK_TYPES).index)


def has_standard_storage(chunk: Any) -> bool:
    """Return whether `chunk` is held as a NumPy or SciPy matrix, which scikit-learn can check."""
    return get_block_type(chunk) in (DenseBlock, CsrBlock)


def validate_numeric_columns(frame: Any) -> None:
    """Raise `ValueError` if a column of the DataFrame `frame` cannot be converted to float64."""
    for column_index, (name, dtype) in enumerate(frame.dtypes.items()):
        if dtype.kind in "biufc":
            continue
        message = f"column {name!r} of X has non-numeric dtype {dtype}: encode or drop it"
        if dtype.kind in "mM":
            raise ValueError(message)
        try:
            frame.iloc[:, column_index].to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{message} ({error})") from None


def as_block(chunk: Any, storage: Storage | None = None) -> Block:
    """Return a chunk of X as a block, in `storage` if given. Data is copied only to convert it."""
    if hasattr(chunk, "iloc"):
        validate_numeric_columns(chunk)
        if not all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in chunk.dtypes):
            chunk = chunk.to_numpy(np.float64, na_value=np.nan)
    block = chunk if isinstance(chunk, Block) else get_block_type(chunk).from_chunk(chunk)
    if storage is None or storage == block.storage:
        return block
    return BLOCK_TYPES[storage].from_chunk(block.matrix)


def as_matrix(chunk: Any) -> Any:
    """Return a chunk of X as its storage type's matrix: `chunk` itself if it already is one."""
    return as_block(chunk).matrix


def is_array_wrapper(chunk: Any) -> bool:
    """Return whether `chunk` is a masked or PyData array, which only `as_matrix` unwraps."""
    return np.ma.isMaskedArray(chunk) or hasattr(chunk, "to_scipy_sparse")


def count_array_bytes(value: Any) -> float:
    """Return the bytes of a numeric array or a CSR matrix, and infinity for any other `value`."""
    if isinstance(value, np.ndarray):
        return np.inf if value.dtype.hasobject else value.nbytes
    return as_block(value).nbytes if get_block_type(value) is CsrBlock else np.inf


def as_column(chunk: Any, name: str) -> np.ndarray:
    """Return a chunk of labels, weights or offsets as an array. `name` is used in errors."""
    dtype = getattr(chunk, "dtype", None)
    is_nullable = hasattr(chunk, "isna") and not (
        isinstance(dtype, np.dtype) and dtype.kind in "biu"
    )
    if np.ma.is_masked(chunk) or (is_nullable and np.any(chunk.isna().to_numpy())):
        raise ValueError(f"Input {name} contains NaN or another missing value")
    return np.asarray(chunk)


def slice_matrix(chunk: Any, row_range: range, column_range: range) -> Any:
    """Return a submatrix of a chunk of X, as a view if its storage type allows one."""
    return as_block(chunk).get_submatrix(row_range, column_range).matrix


def split_matrix(chunk: Any, row_range: range, column_ranges: Sequence[range]) -> list[Any]:
    """Return `slice_matrix` for each of the sorted, disjoint `column_ranges`, in one read."""
    block = as_block(chunk)
    parts = block.get_submatrix(row_range, range(block.shape[1])).split_columns(column_ranges)
    return [part.matrix for part in parts]


def concatenate_blocks(blocks: Sequence[Block], axis: int) -> Block:
    """Join `blocks` along `axis`, in their common storage. A single block is not copied."""
    if len(blocks) == 1:
        return blocks[0]
    storage = get_common_storage(block.storage for block in blocks)
    return BLOCK_TYPES[storage].concatenate_matrices(
        [as_block(block, storage).matrix for block in blocks], axis
    )


@dataclass(frozen=True)
class ChunkMetadata:
    shape: tuple[int, ...]
    nnz: int
    storage: Storage
    itemsize: float
    # The result of `Block.sample_coordinates`, by which partitions are balanced.
    sampled_coordinates: np.ndarray = field(default_factory=lambda: np.empty((2, 0), np.intp))
    # Distinct values in a sample of a single column, to estimate the number of classes.
    sampled_labels: frozenset[str] = frozenset()


def describe_chunk(chunk: Any, sample_count: int) -> ChunkMetadata:
    """Summarize a chunk of any input, with the coordinates of at most `sample_count` entries."""
    if not _is_array_like(chunk):
        block = as_block(chunk)
        coordinates = block.sample_coordinates(sample_count)
        return ChunkMetadata(block.shape, block.nnz, block.storage, block.itemsize, coordinates)
    itemsize = 4 if getattr(getattr(chunk, "dtype", None), "type", None) is np.float32 else 8
    shape = np.shape(chunk)
    size, labels = math.prod(shape), list[Any]()
    if shape and size == shape[0]:
        row_indices = (_LABEL_POSITIONS[:size] * size).astype(np.intp)
        labels = np.asarray(getattr(chunk, "iloc", chunk)[row_indices]).ravel().tolist()
    return ChunkMetadata(
        shape, size, DENSE, itemsize, sampled_labels=frozenset(map(str, set(labels)))
    )


def describe_and_hash_chunk(chunk: Any, sample_count: int) -> tuple[ChunkMetadata, int]:
    """Return `describe_chunk` and a CRC-32 of sampled values, to detect a changed chunk."""
    if _is_array_like(chunk):
        metadata, arrays = describe_chunk(chunk, sample_count), []
        if metadata.shape:
            # At least 8 rows, so that a reordering is detected in a wide chunk too.
            row_step = max(1, min(metadata.nnz // _HASHED_VALUE_COUNT, metadata.shape[0] // 8))
            arrays = [np.asarray(getattr(chunk, "iloc", chunk)[::row_step])]
    else:
        block = as_block(chunk)
        metadata, arrays = describe_chunk(block.matrix, sample_count), list(block.get_arrays())
    samples = [array.flat[:: max(1, array.size // _HASHED_VALUE_COUNT)] for array in arrays]
    return metadata, zlib.crc32(ascii([sample.tolist() for sample in samples]).encode())


def _is_array_like(chunk: Any) -> bool:
    """Such a chunk is not converted to a block: that could copy it, and it may hold labels."""
    return get_block_type(chunk).storage == DENSE
