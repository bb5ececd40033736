"""Blocks in a worker's scratch files, for X that does not fit in memory."""

import mmap
import os
import uuid
from typing import Any

import numpy as np

from dist_logreg.linalg.block import Block

_ALIGNMENT = 64


@Block.register
class DiskBlock:
    """A block of any storage type whose arrays are memory-mapped from a file.

    It forwards the `Block` methods to the mapped block, so selections return in-memory blocks.
    `array_specs` holds the dtype, length and byte offset of each array in the file.
    """

    interleaves_products = True  # so that a fused pass reads the file once
    has_unbounded_tiles = False  # so that pages are released after each panel
    nbytes = 0

    def __init__(
        self,
        path: str,
        block_type: type[Block],
        shape: tuple[int, int],
        array_specs: list[tuple[str, int, int]],
    ) -> None:
        self._arguments = path, block_type, shape, array_specs
        with open(path, "rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapped_block = block_type.from_arrays(
            [np.frombuffer(self._mapping, *spec) for spec in array_specs], shape
        )

    @staticmethod
    def from_block(block: Block, directory: str) -> "DiskBlock":
        """Write `block` to a new file in `directory`."""
        path, array_specs = os.path.join(directory, uuid.uuid4().hex), []
        try:
            with open(path, "xb") as file:
                for array in block.get_arrays():
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    array_specs.append((array.dtype.str, array.size, file.tell()))
                    file.write(np.ascontiguousarray(array).data)
        except OSError as error:
            raise OSError(
                f"X does not fit in the workers' memory, and writing it to {directory} failed: "
                f"{error.strerror}. Give the workers more memory or a larger local directory"
            ) from None
        return DiskBlock(path, type(block), block.shape, array_specs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mapped_block, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskBlock, self._arguments

    def release_pages(self) -> None:
        # Pages that were read count toward the worker's memory limit, which its nanny enforces.
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
