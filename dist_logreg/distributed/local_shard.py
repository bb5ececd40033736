"""The rounds of a grid whose only shard is in the coordinator's process.

Nothing needs to be sent, split or reduced, so the queued calls run without being turned into
instructions. The rounds and their traffic are the same as with that shard on a worker.
"""

import time
from typing import Any

from dist_logreg.distributed.queued_calls import DistributedValue, QueuedCall
from dist_logreg.distributed.shard import BLOCK_KEY, SAMPLE_ARRAYS_KEY, Shard, ensure_aligned
from dist_logreg.distributed.slicing import Slices
from dist_logreg.distributed.traffic import Traffic, count_payload_bytes


class LocalShard:
    """Takes the place of a `RoundRunner`, and stores the values of `shard` by key."""

    def __init__(self, shard: Shard) -> None:
        self._values = {key: shard.get_value(key) for key in (BLOCK_KEY, SAMPLE_ARRAYS_KEY)}

    def run_round(self, queue: list[QueuedCall], released_keys: list[int]) -> Traffic:
        """Remove the calls that are ready from `queue`, and run them.

        `released_keys` grows as those calls are dropped, and is emptied before each one runs.
        """
        start_time, stack = time.perf_counter(), queue[::-1]
        call_count, byte_count = len(queue), 0
        replies: list[tuple[DistributedValue, Any]] = []
        queue.clear()
        while stack:
            call = stack.pop()
            while released_keys:
                self._values.pop(released_keys.pop(), None)
            if call.is_ready_for_shards():
                byte_count += self._run_call(call, replies)
            else:
                queue.append(call)
        assert len(queue) < call_count, "no queued call computes the requested value"
        for output, result in replies:
            output.partitions = [result]
            byte_count += count_payload_bytes(result)
        seconds = time.perf_counter() - start_time
        return Traffic(1, byte_count, byte_count, byte_count, seconds, seconds)

    def _run_call(self, call: QueuedCall, replies: list[tuple[DistributedValue, Any]]) -> int:
        """Append the outputs for the coordinator to `replies`. Return the bytes of the request."""
        values, arguments, byte_count = self._values, [], 0
        for argument in call.arguments:
            if not isinstance(argument, DistributedValue):
                byte_count += count_payload_bytes(argument)
                arguments.append(argument)
                continue
            if not argument.on_shards:
                assert argument.partitions
                values[argument.key] = ensure_aligned(argument.partitions[0])
                argument.on_shards = True
                byte_count += count_payload_bytes(argument.partitions[0])
            arguments.append(values[argument.key])
        results = call.function(*arguments)
        outputs = call.outputs
        pairs = (
            ((outputs[0], results),) if len(outputs) == 1 else zip(outputs, results, strict=True)
        )
        for output, result in pairs:
            if output.is_local or output.axis is not call.domain:  # a reduction of one term
                result = ensure_aligned(result.items[0] if isinstance(result, Slices) else result)
                result = result if call.combiner else [result]
            if output.is_local:
                replies.append((output, result))
            else:
                values[output.key], output.on_shards = result, True
        return byte_count
