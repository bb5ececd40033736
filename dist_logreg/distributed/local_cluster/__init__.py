"""A Dask cluster of worker processes on this machine."""
