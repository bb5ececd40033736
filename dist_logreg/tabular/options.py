"""The options of `train`: those of the table, of the job, of the fit and of the files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from dist_logreg._utils.options import (
    Rule,
    accept_choices,
    accept_if,
    declare_option,
    get_option_fields,
    is_integer,
    is_number,
    validate_options,
)
from dist_logreg.fitting.options import FitOptions, PathOptions
from dist_logreg.io.options import ReadOptions

if TYPE_CHECKING:
    from dist_logreg.tabular.model import Model

Columns = str | int | Sequence[str | int] | None

MAX_LEVELS = 50_000_000

_check_level_count = accept_if(
    lambda value: value is None or is_integer(value, 1, MAX_LEVELS),
    f"a whole number from 1 to {MAX_LEVELS:,}",
)
_check_one_column = accept_if(
    lambda value: isinstance(value, str) or not isinstance(value, Sized) or len(value) <= 1,
    "the name or position of one column",
)


def _accept_mapping(items: str) -> Rule:
    return accept_if(lambda value: isinstance(value, Mapping | None), f"a dict of {items}")


@dataclass(frozen=True, repr=False, eq=False)
class TableOptions:
    """The role of each column, its encoding, and the split of the rows."""

    label: str | int | None = declare_option(
        None,
        "The column to predict, by name or by position (0 is the first, -1 the last). "
        "LIBSVM files need none.",
        metavar="COL",
    )
    formula: str | None = declare_option(
        None,
        "The terms of the model in R's notation, such as 'late ~ . + bs(distance, df=5) + "
        "hour(departure):origin'. Its left side replaces `label`.",
        accept_if(lambda value: isinstance(value, str | None), "a string"),
        "TEXT",
    )
    features: str | None = declare_option(
        None,
        "With 'auto', shapes of numbers, parts of dates, pairwise interactions and the penalty are "
        "chosen on held-out training rows. `formula_` is the choice.",
        accept_choices("auto", None),
        "auto",
    )
    categorical: Columns = declare_option(
        None,
        "Columns to one-hot encode although they look like numbers, dates or free text.",
        metavar="A,B",
    )
    drop: Columns = declare_option(None, "Columns to exclude from the model.", metavar="A,B")
    weight: str | int | None = declare_option(
        None, "The column of row weights.", _check_one_column, "COL"
    )
    offset: Columns = declare_option(
        None,
        "A column that is added to the logit. With more than two classes, one for each class.",
        metavar="A,B",
    )
    group: str | int | None = declare_option(
        None,
        "A column whose groups of rows are never divided by `test_size`, `cv` or `threshold`.",
        _check_one_column,
        "COL",
    )
    trials: str | int | None = declare_option(
        None,
        "The column of each row's number of trials. The label then counts the successes, or is "
        "their proportion.",
        _check_one_column,
        "COL",
    )
    cluster_by: str | int | None = declare_option(
        None,
        "A column that identifies clusters of dependent rows, for cluster-robust "
        "`standard_errors`. It is a feature only if `formula` or `categorical` names it.",
        _check_one_column,
        "COL",
    )
    time: str | int | None = declare_option(
        None,
        "A column of dates or numbers that orders the rows: `test_size` holds out the latest, and "
        "each fold trains only on earlier rows. It is a feature only if `formula` names it.",
        _check_one_column,
        "COL",
    )
    reference: Mapping[Any, Any] | None = declare_option(
        None,
        "For each of these columns, the level that gets no term.",
        _accept_mapping("column: level"),
        "COL=LEVEL",
    )
    positive: Any = declare_option(
        None, "The positive class of two. The default is the last in sorted order.", metavar="VALUE"
    )
    exact_labels: bool = declare_option(
        False,
        "Treat every distinct text label as a class, including variants such as Yes and yes.",
        accept_choices(True, False),
        "",
    )
    missing: str = declare_option(
        "impute",
        "How to treat a missing value: 'impute' it, 'drop' its row, or raise an 'error'.",
        accept_choices("impute", "drop", "error"),
        "impute|drop|error",
    )
    scale: str | None = declare_option(
        None,
        "Scaling of a table's numeric columns: 'standard' (the default), 'minmax' or 'none'.",
        accept_choices("standard", "minmax", "none", None),
        "standard|minmax|none",
    )
    min_count: int = declare_option(
        1,
        "Levels that occur in fewer rows than this share one term, and such words get none.",
        _check_level_count,
        "N",
    )
    hash_buckets: int | None = declare_option(
        None,
        "A column with more levels than this is hashed into this many terms, as is free text.",
        _check_level_count,
        "N",
    )
    test_size: float | None = declare_option(
        None,
        "Fraction of the rows to hold out from training and evaluate.",
        accept_if(
            lambda value: value is None or (is_number(value) and 0 < value < 1),
            "a number between 0 and 1",
        ),
        "X",
    )

    def __post_init__(self) -> None:
        validate_options(get_option_fields(self), vars(self))


@dataclass(frozen=True, repr=False, eq=False)
class ConstraintOptions:
    """Restrictions on the coefficients, by the name of a column or a term."""

    bounds: Mapping[Any, tuple[float | None, float | None]] | None = declare_option(
        None,
        "The lowest and highest coefficient of each of these columns, in the column's own units. "
        "Either may be left open.",
        _accept_mapping("column: (low, high)"),
        "COL=LOW:HIGH",
    )
    monotone: Mapping[Any, str] | None = declare_option(
        None,
        "For each of these numbers or dates, whether its effect is 'increasing' or 'decreasing'.",
        _accept_mapping("column: 'increasing' or 'decreasing'"),
        "COL=increasing|decreasing",
    )
    penalty_factor: Mapping[Any, float] | None = declare_option(
        None,
        "A factor for the penalty of each of these columns; 0 leaves the column unpenalized.",
        _accept_mapping("column: factor"),
        "COL=X",
    )

    def __post_init__(self) -> None:
        validate_options(get_option_fields(self), vars(self))


@dataclass(init=False, repr=False, eq=False)
class JobOptions:
    """The steps before and after the fit. `TrainingJob` validates these together."""

    test: Any = declare_option(
        None,
        "A separate table of labeled rows to evaluate, in place of `test_size`.",
        metavar="DATA",
    )
    cv: int | None = declare_option(
        None,
        "Number of cross-validation folds, to choose the penalty. `C`, `alpha` and `l1_ratio` may "
        "then be lists, and `tol` defaults to 1e-4.",
        metavar="N",
    )
    threshold: float | str | None = declare_option(
        None,
        "The probability above which the positive class is predicted, or a rule that chooses it on "
        "held-out training rows: 'f1', or such as 'recall=0.9' or 'precision=0.9'.",
        metavar="P|f1|recall=R|precision=P",
    )
    init: Model | str | PathLike[str] | None = declare_option(
        None,
        "A model, or its path or URL, whose coefficients start the solver.",
        metavar="MODEL",
    )
    prior: Model | str | PathLike[str] | None = declare_option(
        None,
        "A model, or its path or URL, to update with the new rows alone. Its encoding and terms "
        "are kept, and new levels are added.",
        metavar="MODEL",
    )
    prior_weight: float = declare_option(
        1.0,
        "The weight of the rows that `prior` was trained on. A value below 1 forgets them.",
        accept_if(lambda value: is_number(value) and 0 < value <= 1, "above 0 and at most 1"),
        "X",
    )
    report: str | PathLike[str] | None = declare_option(
        None,
        "HTML file or URL to write a report to, on the test rows or else the training rows.",
        metavar="FILE.html",
    )


# The second `JobOptions` overrides `cv`; the first sets the order of the options.
TRAIN_OPTIONS = get_option_fields(
    TableOptions, JobOptions, FitOptions, ConstraintOptions, ReadOptions, PathOptions, JobOptions
)
