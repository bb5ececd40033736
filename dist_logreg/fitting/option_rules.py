"""Validation rules for the values of `fitting.options`, each independent of the other options.

NumPy and the solvers are imported on first use; see `_utils.options`.
"""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

from dist_logreg._utils.options import Rule, accept_choices, accept_if, is_integer, is_number

# scikit-learn's default for a parameter that it has deprecated, such as `penalty` or `C`.
UNSET = "deprecated"


def is_unset(value: Any) -> bool:
    return isinstance(value, str) and value == UNSET


def or_unset(rule: Rule) -> Rule:
    """Also accept `UNSET`, so that scikit-learn's `get_params()` can be passed on."""
    return lambda value: None if is_unset(value) else rule(value)


def or_none(rule: Rule) -> Rule:
    return lambda value: None if value is None else rule(value)


def is_boolean(value: Any) -> bool:
    import numpy as np

    return isinstance(value, bool | np.bool_)


def is_false(value: Any) -> bool:
    return is_boolean(value) and not value


def is_C(value: Any) -> bool:
    return is_number(value) and value > 0


def is_finite_non_negative(value: Any) -> bool:
    return is_number(value) and 0 <= value < math.inf


def is_fraction(value: Any) -> bool:
    return is_number(value) and 0 <= value <= 1


def accept_grid(is_valid: Callable[[Any], bool], expected: str) -> Rule:
    """Return a rule for a count of values, or a list of values that satisfy `is_valid`."""
    return accept_if(
        lambda value: is_integer(value, 1) or _is_list_of(is_valid, value),
        f"a whole number, or a list of {expected}",
    )


def check_solver(value: Any) -> str | None:
    from dist_logreg.optimize.solvers.registry import SOLVERS

    return accept_choices(*SOLVERS)(value)


def check_penalty(value: Any) -> str | None:
    from dist_logreg.optimize.penalties.registry import PENALTIES

    return accept_choices("l1", "l2", *PENALTIES, None)(value)


def check_cv(value: Any) -> str | None:
    from dist_logreg.model_selection.folds import MAX_FOLDS

    if is_number(value) or type(value) is str:
        is_valid = is_integer(value, 2, MAX_FOLDS)
    else:
        is_valid = value is None or hasattr(value, "split") or isinstance(value, Iterable)
    return (
        None if is_valid else f"from 2 to {MAX_FOLDS:,} folds, a splitter, or (train, test) pairs"
    )


def _is_list_of(is_valid: Callable[[Any], bool], values: Any) -> bool:
    import numpy as np

    is_list = isinstance(values, Collection) and np.ndim(np.array(values, object)) == 1
    return is_list and len(values) > 0 and all(map(is_valid, values))


def _accept_array(is_valid: Callable[[Any], Any], max_ndim: int, expected: str) -> Rule:
    """Return a rule for None, a number or an array. `is_valid` maps an array to a mask."""

    def check_values(value: Any) -> str | None:
        import numpy as np

        if value is None:
            return None
        try:
            array = np.asarray(value)
        except ValueError:  # rows of different lengths
            return expected
        is_numeric = array.dtype.kind in "biuf" and array.ndim <= max_ndim
        return None if is_numeric and is_valid(array).all() else expected

    return check_values


def _is_partition(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) == 2 and all(is_integer(count, 1) for count in value)
    return isinstance(value, str) and value in ("auto", "row", "column")


def _is_class_weight(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_finite_non_negative, value.values()))
    return isinstance(value, str | None) and value in (None, "balanced")


def _is_random_state(value: Any) -> bool:
    import numpy as np

    is_generator = value is np.random or isinstance(value, np.random.RandomState)
    return value is None or is_generator or is_integer(value, 0, 2**32 - 1)


check_boolean = accept_if(is_boolean, "True or False")
check_tolerance = accept_if(is_finite_non_negative, "a number, 0 or more")
check_verbose = accept_if(
    lambda value: is_boolean(value) or (is_number(value) and value >= 0), "a number, 0 or more"
)
check_standard_errors = accept_if(
    lambda value: is_boolean(value) or (isinstance(value, str) and value == "robust"),
    "True, False or 'robust'",
)
check_l1_ratios = accept_if(
    lambda value: _is_list_of(is_fraction, value), "a list of numbers from 0 (L2) to 1 (L1)"
)
check_lower_bounds = _accept_array(
    lambda values: values < math.inf, 2, "a number or an array of numbers, with -inf for no bound"
)
check_upper_bounds = _accept_array(
    lambda values: values > -math.inf, 2, "a number or an array of numbers, with inf for no bound"
)
check_penalty_factor = _accept_array(
    lambda values: (values >= 0) & (values < math.inf),
    1,
    "a finite number of 0 or more for each column",
)
check_partition = accept_if(
    _is_partition, "'auto', 'row', 'column' or a grid such as `partition=(2, 2)`"
)
check_class_weight = accept_if(
    _is_class_weight, "'balanced' or, in Python, a dict of weights of 0 or more"
)
check_random_state = accept_if(
    _is_random_state, "a whole number from 0 to 2**32 - 1 or, in Python, a RandomState"
)
