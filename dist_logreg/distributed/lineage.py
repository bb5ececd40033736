"""How each value on the workers was computed, so that a lost one can be computed again.

Dask's own lineage cannot do this: the tasks are pinned to the lost worker, and the values that
the client sent are gone. A lineage holds no future of a backend, and so no memory on a worker.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class RecordedChecksum(NamedTuple):
    """The result of a task whose only dependency was the value that this describes."""

    function: Callable[..., Any]
    template: Any
    expected: Any


@dataclass(frozen=True, eq=False, repr=False)
class Lineage:
    worker: str  # where the value was first computed
    checksums: list[RecordedChecksum] = field(default_factory=list, kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class TaskLineage(Lineage):
    function: Callable[..., Any]
    template: Any  # the arguments, with a placeholder for each dependency
    dependencies: Sequence[Lineage | None]


@dataclass(frozen=True, eq=False, repr=False)
class ClientLineage(Lineage):
    load_value: Callable[[], Any]  # runs on the client, which sends the result


@dataclass(frozen=True, eq=False, repr=False)
class DelayedLineage(Lineage):
    delayed: Any  # an argument of `Backend.compute_delayed`


class IteratorReplay:
    """Reads items of an iterator again, in a single pass if they are requested in order."""

    def __init__(self, create_iterator: Callable[[], Iterable[Any]]) -> None:
        self._create_iterator = create_iterator
        self._items: Iterator[tuple[int, Any]] = iter(())
        self._last_index: int | None = None

    def read_item(self, index: int) -> Any:
        if self._last_index is None or index <= self._last_index:
            self._items = enumerate(self._create_iterator())
        self._last_index = index
        for item_index, item in self._items:
            if item_index == index:
                return item
        raise ValueError(f"the data changed: batch {index} no longer exists")
