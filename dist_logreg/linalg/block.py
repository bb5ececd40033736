"""The protocol that every storage type of X implements.

To add a storage type, subclass `Block` in a new module and pass the class to
`conversion.register_block_type`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import scipy.sparse

from dist_logreg.linalg.hashing import as_hash_input, hash_dense
from dist_logreg.linalg.residual_kernel import ResidualKernel


@dataclass(frozen=True)
class Storage:
    """The costs and capabilities of a storage type, which is all that other packages know of it.

    Attributes
    ----------
    name : str
        Unique among the registered types.
    index_bytes : int
        Bytes that a stored entry occupies in addition to its value.
    entry_cost : float
        Time to process one stored entry in a product, relative to one dense entry.
    has_blas_gram : bool
        Whether Gram sums run as level-3 BLAS calls. They are then cheap relative to a pass and
        cheaper still in float32, and XXᵀ is affordable.
    supports_shift : bool
        Whether a constant can be subtracted from each column at no cost. If not, every `shift`
        argument is zero.
    has_rare_columns : bool
        Whether many columns are expected to be non-zero in few rows or none, as indicators and
        word counts are.
    max_working_set_fraction : float
        The largest fraction of the columns for which passes over a copy repay the copying.
    pair_cost : float
        Without `has_blas_gram`, the cost of a Gram sum for each ordered pair of a row's entries.
    supports_scaling : bool
        Whether `Block.mask_columns` multiplies by any factors, and columns can have a single entry.
    """

    name: str
    index_bytes: int
    entry_cost: float
    has_blas_gram: bool
    supports_shift: bool
    has_rare_columns: bool
    max_working_set_fraction: float
    pair_cost: float = 2.5
    supports_scaling: bool = False


class Tile(Protocol):
    """A view of part of a block. Each method accumulates into its last arguments.

    Below, the tile X is (m, d), and K is the number of outputs.
    """

    column_count: int

    def add_matvec(self, coef: np.ndarray, logits: np.ndarray) -> None:
        """Add X · `coef` (d, K) to `logits` (m, K)."""

    def add_rmatvec(self, residuals: np.ndarray, out: np.ndarray) -> None:
        """Add Xᵀ · `residuals` (m, K) to `out` (d, K)."""

    def add_moments(self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
        """Add Σ weight·(x − shift) and Σ weight·(x − shift)² to `out` (d, 2, K)."""

    def add_magnitudes(self, shift: np.ndarray, log_sums: np.ndarray, counts: np.ndarray) -> None:
        """For each entry x ≠ shift, add about log₂ |x − shift| and 1 to its column's sums (d,)."""

    def mark_nonempty_columns(self, mask: np.ndarray) -> None:
        """Set `mask` (d,) for each column that stores an entry."""


class FusedTile(Tile, Protocol):
    """A tile of complete rows that runs a fused pass in one call, without the GIL."""

    def run_fused_pass(
        self,
        theta: np.ndarray,
        logits: np.ndarray,
        compute_residuals: ResidualKernel,
        first_row: int,
        product: np.ndarray,
    ) -> float:
        """Add X · `theta`[:-1] to `logits`, and (X, 1)ᵀ · residuals to `product` (d + 1, K).

        Return the sum of `compute_residuals`, for which the tile's rows start at `first_row`.
        """


class IndicatorTile(Tile, Protocol):
    """A tile with columns of zeros and ones, whose two moments are equal if `shift` is zero."""

    def add_split_moments(
        self, weights: np.ndarray, shift: np.ndarray, out: np.ndarray, indicator_sums: np.ndarray
    ) -> None:
        """As `add_moments`, but add Σ weight·x for those columns to `indicator_sums` (d, K)."""


class Block(ABC):
    """A submatrix of X in one storage type. Constructing one copies nothing.

    The default methods rely on NumPy-style indexing and operators of `matrix`, or on `to_dense`.

    Attributes
    ----------
    storage : Storage
        The costs and capabilities of this storage type.
    interleaves_products : bool
        Whether a fused pass computes both products on each row panel before it reads the next.
        Otherwise each product runs over all of a thread's panels.
    has_unbounded_tiles : bool
        Whether `get_tiles` is efficient for any number of rows. A thread's whole range is then one
        tile, so no Python loop holds the GIL. Otherwise it is called for one row panel at a time.
    prefers_tall_panels : bool
        Whether a fused pass that interleaves its products takes a thread's whole range of the block
        as one panel. It requires `has_unbounded_tiles`.
    has_indicator_tiles : bool
        Whether `get_tiles` returns `IndicatorTile` objects.
    matrix : object
        The underlying matrix. It has `shape`, `dtype`, and `size`, the number of stored entries.
    """

    storage: ClassVar[Storage]
    interleaves_products = True
    has_unbounded_tiles = False
    prefers_tall_panels = False
    has_indicator_tiles = False

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape, self.nnz = matrix, matrix.shape, matrix.size

    # Conversion

    @staticmethod
    @abstractmethod
    def accepts_chunk(chunk: Any) -> bool:
        """Return whether `chunk`, a part of the user's X, belongs to this storage type."""

    @classmethod
    @abstractmethod
    def from_chunk(cls, chunk: Any) -> Self:
        """Wrap `chunk`, converting it only if necessary.

        If X mixes storage types, `chunk` may be the `matrix` of a type registered earlier.
        """

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], shape: tuple[int, int]) -> Self:
        """Rebuild a block, without copying, from the flattened result of `get_arrays`."""

    @abstractmethod
    def get_arrays(self) -> Sequence[np.ndarray]:
        """Return the arrays that hold the data."""

    @abstractmethod
    def to_dense(self) -> np.ndarray:
        """Return the entries as a two-dimensional array, which may be a view."""

    def to_csc(self) -> Any:
        return scipy.sparse.csc_array(self.to_dense())

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the data occupies, which is zero if it is backed by a file."""
        return sum(array.nbytes for array in self.get_arrays())

    @property
    def itemsize(self) -> float:
        """The mean bytes of a stored entry, without `storage.index_bytes`."""
        return self.matrix.dtype.itemsize

    # Row and column selection

    @classmethod
    @abstractmethod
    def concatenate_matrices(cls, matrices: Sequence[Any], axis: int) -> Self:
        """Join the `matrix` attributes of two or more blocks along `axis`."""

    def get_submatrix(self, row_range: range, column_range: range) -> Self:
        """Return contiguous rows and columns, as a view if the storage type allows one."""
        return type(self)(
            self.matrix[row_range.start : row_range.stop, column_range.start : column_range.stop]
        )

    def split_columns(self, column_ranges: Sequence[range]) -> list[Self]:
        """Return the submatrix for each of the sorted, disjoint `column_ranges`."""
        return [self.get_submatrix(range(self.shape[0]), columns) for columns in column_ranges]

    def take_rows(self, row_indices: np.ndarray) -> Self:
        """Return a copy of the rows at `row_indices`."""
        return type(self)(self.matrix[row_indices])

    @abstractmethod
    def take_columns(self, column_indices: np.ndarray) -> Self:
        """Return a copy of the columns at `column_indices`, which are distinct."""

    def densify_columns(self, column_indices: np.ndarray) -> np.ndarray:
        """Return the sorted `column_indices` of a few rows as an array, and compile no kernel."""
        return self.take_columns(column_indices).to_dense()

    @abstractmethod
    def mask_columns(self, mask: np.ndarray) -> None:
        """Set to zero, in place, the columns for which `mask` is false."""

    # Products and sums

    @abstractmethod
    def get_panel_boundaries(self, panel_width: int) -> list[int]:
        """Return the row indices, from 0 to the row count, that delimit cache-sized row panels.

        `panel_width` is the column count of this block plus those of the blocks beside it.
        """

    @abstractmethod
    def get_tiles(self, row_slice: slice) -> Sequence[Tile]:
        """Return the tiles that cover `row_slice`, from left to right."""

    @abstractmethod
    def add_gram(self, weights: np.ndarray, shift: np.ndarray, gram: np.ndarray) -> None:
        """Add Σ weight·uuᵀ, for u = (x − shift, 1), to the lower triangle of `gram`."""

    def add_selection_gram(
        self,
        row_indices: np.ndarray,
        column_indices: np.ndarray | None,
        weights: np.ndarray,
        shift: np.ndarray,
        gram: np.ndarray,
        batch_size: int,
    ) -> None:
        """As `add_gram` for some rows and columns, of which `batch_size` rows fit in cache."""
        for start in range(0, len(row_indices), batch_size):
            batch = self.take_rows(row_indices[start : start + batch_size])
            if column_indices is not None:
                batch = batch.take_columns(column_indices)
            batch.add_gram(weights[start : start + batch_size], shift, gram)

    def has_fused_tiles(self, output_count: int) -> bool:
        """Return whether `get_tiles` returns a single `FusedTile` for `output_count` outputs."""
        return False

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        """Return X · `coef` without tiling, for a block that is read only once."""
        return self.matrix @ coef

    def __abs__(self) -> Self:
        return type(self)(abs(self.matrix))

    def hash_entries(self, first_row: int, first_column: int) -> int:
        """Return the sum of `hashing.hash_entry` over the entries, given the block's position."""
        return int(hash_dense(as_hash_input(self.to_dense()), first_row, first_column))

    # Load balancing and memory

    def sample_coordinates(self, sample_count: int) -> np.ndarray:
        """Return the (2, ≤ sample_count) row and column indices of a uniform sample of entries.

        An empty sample means that the entries are evenly distributed.
        """
        return np.empty((2, 0), np.intp)

    def release_pages(self) -> None:  # noqa: B027
        """Free the memory that reading the block has occupied, if it is backed by a file."""


def as_floating(matrix: Any) -> Any:
    """Return `matrix` if its dtype is float32 or float64, and otherwise a float64 copy."""
    if matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    return matrix if matrix.dtype in (np.float32, np.float64) else matrix.astype(np.float64)
