"""The estimators' `lower_bounds`, `upper_bounds` and `penalty_factor`, as `CoefficientOptions`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_logreg.optimize.coefficient_options import CoefficientOptions

ARRAY_OPTION_NAMES = "lower_bounds", "upper_bounds", "penalty_factor"


def validate_bound_order(lower_bounds: Any, upper_bounds: Any) -> None:
    """Raise `ValueError` if a lower bound exceeds its upper bound."""
    if lower_bounds is None or upper_bounds is None:
        return
    try:
        lower, upper = np.broadcast_arrays(lower_bounds, upper_bounds)
    except ValueError:
        raise ValueError(
            f"`lower_bounds` has shape {np.shape(lower_bounds)}, "
            f"but `upper_bounds` has shape {np.shape(upper_bounds)}"
        ) from None
    if len(crossed := np.argwhere(lower > upper)):
        index = tuple(crossed[0])
        location = f" for column {index[-1]}" if index else ""
        raise ValueError(
            f"`lower_bounds` is {lower[index]:g}{location}, "
            f"which is above the {upper[index]:g} of `upper_bounds`"
        )


def build_coefficient_options(
    options: Mapping[str, Any], shape: tuple[int, int], feature_names: Any
) -> CoefficientOptions | None:
    """Broadcast the arrays in `options` to `shape`, that of `coef_`. Return None if none is set."""
    lower, upper, factors = (
        _broadcast_option(name, options[name], option_shape, feature_names)
        for name, option_shape in zip(ARRAY_OPTION_NAMES, (shape, shape, shape[1:]), strict=True)
    )
    if lower is None and upper is None and factors is None:
        return None
    return CoefficientOptions(lower, upper, factors)


def _broadcast_option(
    name: str, value: Any, shape: tuple[int, ...], feature_names: Any
) -> np.ndarray | None:
    """Return `value` with the columns of X on its first axis."""
    if value is None:
        return None
    array = np.asarray(value, float)
    if array.shape not in ((), shape[-1:], shape):
        expected = f" or {shape}" if len(shape) > 1 and shape[0] > 1 else ""
        raise ValueError(
            f"`{name}` has shape {array.shape}; expected a number, or one for each column of X: "
            f"shape {shape[-1:]}{expected}"
        )
    # Values are paired with the columns by position, which labels in another order contradict.
    labels = list(value.axes[-1]) if hasattr(value, "axes") and feature_names is not None else []
    if labels and isinstance(labels[0], str) and labels != list(feature_names):
        raise ValueError(f"the labels of `{name}` must be the columns of X, in the same order")
    return np.ascontiguousarray(np.broadcast_to(array, shape).T)
