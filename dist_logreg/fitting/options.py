"""The options of a fit and of a search, which the estimators, `train` and the commands share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from dist_logreg._utils.options import (
    accept_choices,
    accept_if,
    declare_option,
    get_option_fields,
    is_integer,
    is_number,
)
from dist_logreg.fitting import option_rules as rules
from dist_logreg.fitting.option_rules import UNSET

if TYPE_CHECKING:
    from numpy.random import RandomState
    from numpy.typing import ArrayLike

# Compared by identity, so that an explicit C=1.0 contradicts alpha=2 while the default does not.
# scikit-learn's estimator checks allow no sentinel type here, and `clone` preserves identity.
DEFAULT_C = float("1")
DEFAULT_C_COUNT = 10
_TOL_DESCRIPTION = "Stop when the relative optimality gap is at most the square of this value."


# Unused methods are not generated, because that would slow the start of every command.
@dataclass(kw_only=True, init=False, repr=False, eq=False)
class PenaltyOptions:
    """The options that apply only to a single fit."""

    C: float = declare_option(
        DEFAULT_C,
        "Inverse strength of the penalty; inf for no penalty.",
        rules.or_unset(accept_if(rules.is_C, "a positive number, or inf for no penalty")),
        "X[,X...]",
    )
    alpha: float | None = declare_option(
        None,
        "Strength of the penalty, 1 / C; 0 for no penalty. If both are set, they must agree.",
        rules.or_none(
            accept_if(rules.is_finite_non_negative, "a finite positive number, or 0 for no penalty")
        ),
        "X[,X...]",
    )
    l1_ratio: float | None = declare_option(
        0.0,
        "Fraction of the penalty that is L1: 0 is L2, 1 is L1, and between them is elastic net.",
        rules.or_none(accept_if(rules.is_fraction, "from 0 (L2) to 1 (L1)")),
        "X[,X...]",
    )
    standard_errors: bool | str = declare_option(
        False,
        "Compute standard errors, p-values and intervals. It needs `C=inf`. "
        "`standard_errors='robust'` selects the sandwich estimator.",
        rules.check_standard_errors,
        "",
    )
    weight_type: str | None = declare_option(
        None,
        "What a weight means for `standard_errors`: a 'frequency' of identical rows, or a "
        "'sampling' weight, which forces robust errors. By default whole weights are frequencies.",
        accept_choices(None, "frequency", "sampling"),
        "frequency|sampling",
    )
    firth: bool = declare_option(
        False,
        "Maximize Firth's penalized likelihood, which has a finite optimum under separation. It "
        "needs two classes and `C=inf`.",
        rules.check_boolean,
        "",
    )
    warm_start: bool = declare_option(
        False,
        "Start from the estimator's previous fit, which needs the same classes and columns. "
        "`train` takes `init` instead.",
        rules.check_boolean,
    )


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class PathOptions:
    """The options that apply only to a search."""

    Cs: int | ArrayLike = declare_option(
        DEFAULT_C_COUNT,
        "Values of C to try, or how many to take from a grid that is derived from the data.",
        rules.or_unset(rules.accept_grid(rules.is_C, "positive numbers")),
    )
    alphas: int | ArrayLike | None = declare_option(
        None,
        "The same as `Cs`, for alpha = 1 / C. If both are set, they must agree.",
        rules.or_none(
            rules.accept_grid(rules.is_finite_non_negative, "finite numbers of 0 or more")
        ),
    )
    l1_ratios: ArrayLike | None = declare_option(
        (0.0,), "Values of `l1_ratio` to try.", rules.or_none(rules.check_l1_ratios)
    )
    cv: Any = declare_option(
        5,
        "A number of stratified, shuffled folds, a scikit-learn splitter, or (train, test) pairs "
        "of row indices.",
        rules.check_cv,
    )
    scoring: str | Callable[..., float] | None = declare_option(
        "neg_log_loss",
        "The metric that cross-validation maximizes, such as neg_log_loss, roc_auc or f1.",
        accept_if(
            lambda value: isinstance(value, str | None) or callable(value),
            "a metric's name or a scorer",
        ),
        "NAME",
    )
    refit: bool = declare_option(
        True,
        "Refit on all rows with the best penalty. If False, average each fold's best fit.",
        rules.check_boolean,
    )
    use_legacy_attributes: bool = declare_option(
        False,
        "For scikit-learn scripts. Only False is accepted.",
        rules.or_unset(accept_if(rules.is_false, "False")),
    )


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class CommonOptions:
    """The options that apply to both."""

    fit_intercept: bool = declare_option(
        True, "Fit an intercept. It is never penalized.", rules.check_boolean, ""
    )
    multi_class: str = declare_option(
        "multinomial",
        "For more than two classes: 'multinomial' is softmax, and 'ovr' is one-vs-rest.",
        accept_choices("multinomial", "ovr"),
        "multinomial|ovr",
    )
    class_weight: dict[Any, float] | str | None = declare_option(
        None,
        "'balanced' gives every class the same total weight. In Python, a dict maps labels to "
        "weights.",
        rules.check_class_weight,
        "balanced",
    )
    resample: str | None = declare_option(
        None,
        "Balance the training rows by 'under'- or 'over'-sampling. The intercept is corrected, so "
        "probabilities stay calibrated.",
        accept_choices(None, "under", "over"),
        "under|over",
    )
    resample_ratio: float = declare_option(
        1.0,
        "Weight of the smallest class divided by that of the largest, after `resample`.",
        accept_if(lambda value: rules.is_fraction(value) and value > 0, "above 0 and at most 1"),
        "X",
    )
    solver: str = declare_option(
        "auto",
        "The optimization method, such as 'lbfgs', 'newton-cg' or 'saga'. 'auto' selects the "
        "fastest for the problem; all reach the same optimum.",
        rules.check_solver,
        "NAME",
    )
    tol: float = declare_option(1e-3, _TOL_DESCRIPTION, rules.check_tolerance, "X")
    max_iter: int = declare_option(
        10_000,
        "Maximum number of iterations.",
        accept_if(lambda value: is_integer(value, 0), "a whole number, 0 or more"),
        "N",
    )
    learning_rate: float | None = declare_option(
        None,
        "Fixed step size on the mean loss, for `solver='gd'`. By default a stable one is computed.",
        rules.or_none(
            accept_if(lambda value: is_number(value) and 0 < value < math.inf, "a positive number")
        ),
        "X",
    )
    random_state: int | RandomState | None = declare_option(
        None,
        "Seed for test rows, folds, resampling and the solvers' samples. The default is a fixed "
        "seed, so fits are repeatable.",
        rules.check_random_state,
        "N",
    )
    partition: str | tuple[int, int] = declare_option(
        "auto",
        "How X is split over the workers: 'auto', 'row', 'column', or the shape of a grid, such "
        "as `partition=(2, 2)`.",
        rules.check_partition,
        "auto|row|column|RxC",
    )
    scheduler: str | None = declare_option(
        None,
        "Address of a Dask scheduler. In Python, the default is the current client or else "
        "this process's threads.",
        accept_if(
            lambda value: isinstance(value, str | None),
            "an address such as 'tcp://host:8786', or None for the current client or threads",
        ),
        "ADDRESS",
    )
    n_jobs: int | None = declare_option(
        None,
        "Maximum number of threads in this process and in each worker. The default is all.",
        rules.or_none(
            accept_if(
                lambda value: is_integer(value, -math.inf) and value != 0,
                "a whole number other than 0",
            )
        ),
        "N",
    )
    checkpoint: str | PathLike[str] | None = declare_option(
        None,
        "File or URL to save progress to. The same job resumes from it, and removes it at the end.",
        accept_if(lambda value: isinstance(value, str | PathLike | None) and value != "", "a path"),
        "FILE",
    )
    verbose: int = declare_option(
        0, "1 shows progress on standard error, and 2 shows every iteration.", rules.check_verbose
    )
    dual: bool = declare_option(
        False,
        "For scikit-learn scripts. Only False is accepted.",
        rules.or_unset(accept_if(rules.is_false, "False (there is no dual solver)")),
    )
    intercept_scaling: float = declare_option(
        1,
        "For scikit-learn scripts. Only 1 is accepted.",
        rules.or_unset(
            accept_if(
                lambda value: is_number(value) and value == 1,
                "1 (the intercept is never penalized, so it needs no scaling)",
            )
        ),
    )
    penalty: str | None = declare_option(
        UNSET,
        "scikit-learn's former spelling: 'l1', 'l2', 'elasticnet' or None. It sets `l1_ratio` or "
        "`C`, and must not contradict them.",
        rules.or_unset(rules.check_penalty),
        kw_only=False,
    )


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class ArrayOptions:
    """The options with a value for each column of X. `train` takes them by name instead."""

    lower_bounds: ArrayLike | None = declare_option(
        None,
        "Lower bounds of the coefficients: a number, one for each column, or an array of the shape "
        "of `coef_`. -inf is no bound. `train` takes `bounds` instead.",
        rules.check_lower_bounds,
    )
    upper_bounds: ArrayLike | None = declare_option(
        None, "Upper bounds, in the same form. inf is no bound.", rules.check_upper_bounds
    )
    penalty_factor: ArrayLike | None = declare_option(
        None,
        "A factor for each column's penalty; 0 leaves the column unpenalized.",
        rules.check_penalty_factor,
    )


@dataclass(kw_only=True, repr=False, eq=False)
class FitOptions(ArrayOptions, CommonOptions, PenaltyOptions):
    """The parameters of `LogisticRegression`."""


@dataclass(kw_only=True, repr=False, eq=False)
class SearchOptions(ArrayOptions, CommonOptions, PathOptions):
    """The parameters of `LogisticRegressionCV`."""

    # Tighter than for one fit, because a search compares close scores.
    tol: float = declare_option(1e-4, _TOL_DESCRIPTION, rules.check_tolerance, "X")


ESTIMATOR_OPTIONS = get_option_fields(SearchOptions, FitOptions)

# The estimators inherit only the constructor. Dask would rebuild and tokenize a dataclass without
# its fitted attributes.
if TYPE_CHECKING:
    FitParameters = FitOptions
    SearchParameters = SearchOptions
else:

    class FitParameters:
        __init__ = FitOptions.__init__
        __init__.__qualname__ = "LogisticRegression"  # for the TypeError of an unknown keyword

    class SearchParameters:
        __init__ = SearchOptions.__init__
        __init__.__qualname__ = "LogisticRegressionCV"
