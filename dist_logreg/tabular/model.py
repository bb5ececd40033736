"""`Model`, the fitted model that `train` returns and `load` reads from a file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dist_logreg._utils.atomic import open_atomic
from dist_logreg.evaluation.inference import get_fit_statistics
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.fitting.strength import get_fitted_alphas
from dist_logreg.tabular import model_file
from dist_logreg.tabular.constraints.term_bounds import round_to_bounds
from dist_logreg.tabular.model_predictions import PredictionMixin
from dist_logreg.tabular.model_summaries import SummaryMixin

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd


class Model(PredictionMixin, SummaryMixin):
    """A fitted logistic regression model, together with the encoding of its input columns.

    Obtain a model from `train` or `load`; the constructor is not public. Its methods take raw
    tables, and apply the parsing, imputation, scaling and one-hot encoding learned in training.

    A term is one column of the encoded matrix, such as a number or one level of a category.
    In the shapes below, `n_outputs` is 1 for two classes, and `n_classes` otherwise.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels. With two classes, the second is the positive class.
    terms_ : list of str
        The name of each term, such as "age" or "plan=basic", in the order of `coef_`.
    coef_ : ndarray of shape (n_outputs, n_terms)
        The coefficients, in the units of the input columns and not of the scaled ones.
    intercept_ : ndarray of shape (n_outputs,)
        The intercepts that go with `coef_`.
    formula_ : str or None
        The terms as a formula with no dot or power, which can be passed to `train` as `formula`.
        None if the model has one term for each plain column.
    threshold_ : float or None
        The probability above which `predict` returns the positive class. None with more than
        two classes.
    threshold_choice_ : dict or None
        If `threshold` was a rule such as "f1", its "rule" and the "precision", "recall" and "f1"
        that it reached on held-out rows.
    C_ : float
        The inverse regularization strength, as passed to `train` or as chosen by `cv`.
    alpha_ : float
        The regularization strength, 1 / `C_`.
    l1_ratio_ : float
        The L1 fraction of the penalty, as passed to `train` or as chosen by `cv`.
    converged_ : bool
        Whether the solver met its convergence criterion.
    solver_ : str
        The name of the solver that ran.
    partition_ : tuple of (int, int)
        The number of row blocks and of column blocks that the data was divided into.
    partition_reason_ : str or None
        Why `partition="auto"` chose `partition_`.
    n_iter_ : ndarray of shape (1,)
        The number of iterations of the final fit.
    history_ : pandas.DataFrame
        One row per iteration, with the columns "iteration", "objective", "gradient_norm",
        "seconds", "rounds", "bytes" and "coordinator_bytes".
    rows_ : dict
        Row counts: "training", "test", "unlabelled" (dropped for a missing label) and
        "incomplete" (dropped by `missing="drop"`).
    test_scores_ : dict or None
        The metrics of the rows held out by `test_size`, or of `test`, by name.
    test_evaluation_ : Evaluation or None
        The full evaluation of those rows, including curves. It is not saved, so it is None
        after `load`.
    deviance_ : float or None
        The deviance of the fit. None unless the model was trained with `standard_errors`, as
        are the next three attributes.
    null_deviance_ : float or None
        The deviance of the model with no terms.
    aic_ : float or None
        The Akaike information criterion.
    robust_errors_ : bool or None
        Whether the standard errors are robust (sandwich) estimates.
    Cs_ : ndarray of shape (n_Cs,) or None
        The values of C that cross-validation tried. None unless the model was trained with
        `cv`, as are the next three attributes.
    alphas_ : ndarray of shape (n_Cs,) or None
        The reciprocals of `Cs_`.
    l1_ratios_ : ndarray of shape (n_l1_ratios,) or None
        The values of `l1_ratio` that cross-validation tried.
    scores_ : ndarray of shape (n_folds, n_l1_ratios, n_Cs) or None
        The validation score of each candidate on each fold.
    settings_ : dict
        The options of `train` that define the model, including defaults.
    """

    def __init__(
        self, state: model_file.ModelState, test_evaluation: Evaluation | None = None
    ) -> None:
        self.state, metadata, linear = state, state.metadata, state.predictor.linear
        self.classes_, self.threshold_ = linear.classes, linear.threshold
        coef, self.intercept_ = state.predictor.get_unscaled_coefficients()
        self.coef_ = round_to_bounds(coef, metadata)
        self.C_, self.l1_ratio_ = float(metadata["C"]), metadata["l1_ratio"]
        self.converged_, self.solver_ = metadata["converged"], metadata["solver"]
        self.partition_ = tuple(metadata["partition"])
        self.partition_reason_ = metadata.get("partition_reason")
        self.n_iter_ = np.array([len(state.history)], np.int32)
        self.rows_, self.test_scores_ = metadata["rows"], metadata["test_scores"]
        self.Cs_, self.l1_ratios_, self.scores_ = (
            metadata["search"] and np.array(metadata["search"][name], float)
            for name in ("Cs", "l1_ratios", "scores")
        )
        self.alpha_, self.alphas_ = get_fitted_alphas(self.C_, self.Cs_, state.settings)
        self.settings_, self.test_evaluation_ = state.settings, test_evaluation
        self.formula_ = metadata.get("formula")
        self.threshold_choice_ = metadata.get("threshold_choice")
        self.deviance_, self.null_deviance_, self.aic_, self.robust_errors_ = get_fit_statistics(
            state.inference
        )

    def __repr__(self) -> str:
        return f"<dist_logreg.Model: {len(self.classes_)} classes, {self.coef_.shape[1]:,} terms>"

    @cached_property
    def history_(self) -> pd.DataFrame:
        """One row for each iteration."""
        import pandas as pd

        return pd.DataFrame(self.state.history)

    def report(
        self,
        path: str | os.PathLike[str],
        evaluation: Evaluation | None = None,
        rows: str | None = None,
        *,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        """Write a self-contained HTML report on the model and an evaluation.

        Parameters
        ----------
        path : str or path-like
            The output file or URL.
        evaluation : Evaluation, optional
            A result of `evaluate`. The default is `test_evaluation_`.
        rows : str, optional
            A description of the evaluated rows, for a heading, such as "the 2026 customers".
        storage_options : dict, optional
            Options of the fsspec file system of a URL, such as credentials.
        """
        from dist_logreg.report import page  # matplotlib is slow to import

        if evaluation is None:
            evaluation, rows = self.test_evaluation_, rows or "the test rows"
        details = page.ReportDetails.from_table_model(self)
        page.write_report(self, details, path, evaluation, rows, storage_options)

    def to_onnx(
        self, path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Export the model and its encoding as an ONNX graph. Requires the `onnx` package.

        The graph has one input per column, or "features" for a model of LIBSVM files. Its outputs
        include "prediction" and "probabilities".

        Parameters
        ----------
        path : str or path-like
            The output file or URL.
        storage_options : dict, optional
            Options of the fsspec file system of a URL, such as credentials.
        """
        from dist_logreg.tabular.onnx_export import write_onnx

        write_onnx(self.state.predictor, path, storage_options)

    def to_sql(
        self,
        table: str,
        *,
        dialect: str | None = None,
        id: str | Sequence[str] | None = None,
    ) -> str:
        """Return one SQL query that applies the model and its encoding to a database table.

        It selects the `id` columns, "prediction", and a probability "p_<class>" for each class.
        They are NULL in a row for which `predict` would raise an error.

        Parameters
        ----------
        table : str
            The table or view that has the input columns, such as "loans" or "risk.loans".
        dialect : str, optional
            "duckdb", "postgres" or "sqlite"; the default runs unchanged on all three. Also
            "athena", "bigquery", "databricks", "mysql", "redshift", "snowflake", "spark" or
            "trino", which the tests do not run.
        id : str or list of str, optional
            Columns of `table` to copy to the result.

        Returns
        -------
        str
            A SELECT statement with no final semicolon.

        Raises
        ------
        ValueError
            If the model has a hashed column or free text, or was trained on LIBSVM files.
        """
        from dist_logreg.tabular.sql_export import build_sql  # SQLGlot is slow to import

        return build_sql(self.state.predictor, table, dialect, id)

    def save(
        self, path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Write the model to a file that `load` reads. An existing file is replaced atomically.

        Parameters
        ----------
        path : str or path-like
            The output file or URL.
        storage_options : dict, optional
            Options of the fsspec file system of a URL, such as credentials.
        """
        with open_atomic(path, storage_options) as file:
            model_file.write_model(file, self.state)


def load(path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None) -> Model:
    """Read a model file. This needs no cluster, and executes no code from the file.

    Parameters
    ----------
    path : str or path-like
        A file or URL written by `Model.save` or by `dist-logreg train`.
    storage_options : dict, optional
        Options of the fsspec file system of a URL, such as credentials.

    Returns
    -------
    Model
        The saved model. Its `test_evaluation_` is None.

    Raises
    ------
    ValueError
        If the file is not a model file, is damaged, or has a newer format version.
    """
    return model_file.read_model(path, Model, storage_options)
