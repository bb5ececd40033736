"""The interface between a file format and the code that plans the tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from dist_logreg.io.batches import Constant, InputSplit
from dist_logreg.io.nested import Leaf
from dist_logreg.io.text.records import RangeScan, TextRange

type SizedSplit = tuple[InputSplit, int]  # with its size as text, including unselected columns


@dataclass(frozen=True)
class SplitRequest:
    """The columns to read from a file, and how finely to divide its rows."""

    indices: dict[str, int]  # of each column, in the reader's `column_names` + `index_names`
    constants: dict[str, Constant]
    split_bytes: int
    max_group_parts: int  # the most splits for a row group, each of which decodes it from its start
    range_scans: Sequence[RangeScan]  # of the reader's `text_range`


class TableReader(ABC):
    """The metadata of one file. It is picklable, and creates the splits that read the rows."""

    is_libsvm = False
    is_columnar = False  # a column can be read without the others
    is_in_memory = False  # the reader holds the rows, so its splits are too large to be tasks

    @property
    @abstractmethod
    def column_names(self) -> list[str]:
        """The stored columns, with nested ones expanded, and without a pandas index."""

    @property
    @abstractmethod
    def text_bytes(self) -> int:
        """The estimated size of the data as uncompressed text."""

    @abstractmethod
    def create_splits(self, request: SplitRequest) -> Iterable[SizedSplit]:
        """Return splits in row order. Their rows must not depend on the selected columns."""

    @property
    def index_names(self) -> list[str]:
        """The named levels of a pandas index."""
        return []

    @property
    def leaves(self) -> list[Leaf]:
        """The structure of the columns, if the format can nest them."""
        return []

    @property
    def row_count(self) -> int | None:
        """The number of rows, if inspecting the file determines it."""
        return None

    @property
    def text_range(self) -> TextRange | None:
        """The range of all records, if it must be scanned to find where splits can start."""
        return None

    @property
    def has_header(self) -> bool:
        return True

    @property
    def notices(self) -> list[str]:
        return []

    @property
    def detected_decimal(self) -> str | None:
        """The decimal mark, if it is known and is not merely implied by the format."""
        return None

    def with_default_decimal(self, decimal: str | None) -> Self:
        """Return a reader that uses `decimal` if no decimal mark was detected in this file."""
        return self

    def with_table_leaves(self, leaves: list[Leaf]) -> Self:
        """Return a reader whose columns are completed from `leaves`, those of all the files."""
        return self
