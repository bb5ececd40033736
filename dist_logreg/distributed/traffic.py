"""Counters for the communication of a fit."""

from operator import add, sub
from typing import Any, NamedTuple

import numpy as np

_NUMBER_TYPES, _SEQUENCE_TYPES = (float, int, np.number), (list, tuple)


class Traffic(NamedTuple):
    """The cost of some rounds. Byte counts cover the payloads, as `count_payload_bytes` does."""

    rounds: int = 0
    bytes: int = 0  # over all connections, including those between workers
    coordinator_bytes: int = 0  # sent or received by the coordinator
    busiest_worker_bytes: int = 0  # sent or received by each round's busiest worker
    seconds: float = 0.0  # for which the coordinator waited
    compute_seconds: float = 0.0  # the part of `seconds` in which the slowest worker computed

    @property
    def peer_bytes(self) -> int:
        """The bytes that workers sent to each other."""
        return self.bytes - self.coordinator_bytes

    def add_counts(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(add, self, other))

    def subtract_counts(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(sub, self, other))


def count_payload_bytes(value: Any) -> int:
    """Return the size of the numbers in `value`, without the overhead of serialization."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if value is None:
        return 0
    if isinstance(value, _NUMBER_TYPES):
        return 8
    if isinstance(value, _SEQUENCE_TYPES):
        return sum(map(count_payload_bytes, value))
    if isinstance(value, dict):
        return sum(map(count_payload_bytes, value.values()))
    if names := getattr(type(value), "__dataclass_fields__", None):
        return sum([count_payload_bytes(getattr(value, name)) for name in names])
    if hasattr(value, "indptr"):
        return count_payload_bytes([value.data, value.indices, value.indptr])
    return 0
