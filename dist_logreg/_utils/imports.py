"""Avoid importing Dask and pandas, which would be a quarter of a short command's time."""

import sys
from typing import Any


def is_dask_collection(value: Any) -> bool:
    """As `dask.is_dask_collection`."""
    if not hasattr(type(value), "__dask_graph__"):
        return False
    import dask

    return dask.is_dask_collection(value)


class _PandasBlocker:
    def find_spec(self, name: str, *arguments: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def defer_pandas_import() -> None:
    """Stop pyarrow from importing pandas to test whether each list or scalar is a pandas object.

    pyarrow tries that import once, and repeats it only for a call that requires pandas. A process
    that calls this must not pass pandas objects to `pyarrow.array`.
    """
    import pyarrow

    sys.meta_path.insert(0, finder := _PandasBlocker())
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)
