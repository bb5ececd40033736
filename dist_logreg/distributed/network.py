"""The measured properties of a cluster, and a model of the time that a collective takes on it."""

import math
from dataclasses import dataclass

# The time that a process takes to send one message and receive another, whatever their size.
_MESSAGE_SECONDS = 4e-4


@dataclass(frozen=True)
class Network:
    worker_count: int
    threads_per_worker: int
    latency: float  # seconds for an empty round with all workers
    hop_latency: float  # seconds for an empty round with one worker
    bandwidth: float  # bytes per second between the coordinator and a worker
    worker_memory: float = math.inf  # bytes; the lowest memory limit of any worker
    coordinator_memory: float = math.inf

    def estimate_direct_seconds(self, byte_count: float, worker_count: int) -> float:
        """Estimate the transfer of `byte_count` between one process and each of the workers."""
        return byte_count * worker_count / self.bandwidth

    def estimate_collective_seconds(
        self, byte_count: float, group_size: int, slice_count: int
    ) -> float:
        """Estimate an all-gather or reduce-scatter of `byte_count`, in `slice_count` slices."""
        if group_size == 1:
            return 0.0
        # An owner exchanges its slice with every peer, and every other slice with its owner.
        transfer_count = group_size - 1 + slice_count - 1
        transfer_seconds = self.estimate_direct_seconds(byte_count / slice_count, transfer_count)
        # A message crosses the links of two workers, as a round trip crosses one twice.
        return self.hop_latency + (group_size - 1) * _MESSAGE_SECONDS + transfer_seconds
