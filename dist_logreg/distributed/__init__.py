"""Distributed execution: X as an R × C grid of shards, driven by one coordinator.

`scatter` builds the shards on a `backend`, according to a `layout`. Solvers then queue calls on
the `coordinator`, which sends them to each `shard` in rounds. `threads` and `dask` are the two
backends.
"""
