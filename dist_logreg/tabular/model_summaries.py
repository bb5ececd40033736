"""The methods of `Model` that describe its coefficients and columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dist_logreg.evaluation.inference import flag_active_bounds, require_covariance
from dist_logreg.io.options import ReadOptions
from dist_logreg.report import inference_tables
from dist_logreg.report.coefficient_table import (
    build_coefficient_table,
    build_largest_table,
    build_path_table,
    validate_confidence,
)
from dist_logreg.tabular.constraints.term_bounds import TermBounds
from dist_logreg.tabular.effects.explorer import EffectExplorer
from dist_logreg.tabular.inference.marginal_effects import compute_table_effects
from dist_logreg.tabular.inference.term_groups import group_tested_terms, order_summary_terms
from dist_logreg.tabular.model_file import ModelState

if TYPE_CHECKING:  # the commands start faster without it
    import pandas as pd


class SummaryMixin:
    state: ModelState
    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray
    settings_: dict[str, Any]

    @property
    def terms_(self) -> list[str]:
        """The name of each term, in the order of `coef_`."""
        return self.state.predictor.schema.get_term_names().to_pylist()

    def summary(self, confidence: float = 0.95) -> pd.DataFrame:
        """Return the coefficients as a table, in the units of the input columns.

        Parameters
        ----------
        confidence : float, default=0.95
            The coverage of the confidence intervals, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            One row per output and term, with the columns "class", "term", "coef" and
            "odds_ratio". With `standard_errors`, also "std_error", "z", "p_value", "ci_low" and
            "ci_high"; the coefficients of more than two classes are then relative to the first.
            `attrs` names the kinds of errors and of weights, and sampling weights also add the
            column "weight_type". `bounds` and `monotone` add "bound", which is "lower" or "upper"
            for a coefficient that is at one.
            The last two are the term's input "column" and that column's "importance", as in
            `importances`, and the terms of a column are adjacent. A model of LIBSVM files, or
            from a file that predates importances, lacks these two.
        """
        intercept = self.intercept_ if self.settings_["fit_intercept"] else None
        table = build_coefficient_table(
            self.classes_,
            self.terms_,
            self.coef_,
            intercept,
            self.state.inference,
            confidence,
            self._flag_active_bounds(),
        )
        if self.state.effects is None:
            return table
        return self.effect_explorer.group_summary(table, intercept is not None)

    def _flag_active_bounds(self) -> np.ndarray | None:
        bounds = TermBounds.from_metadata(self.state.metadata, self.coef_.shape[1])
        return flag_active_bounds(self.coef_, (bounds.lower, bounds.upper)) if bounds else None

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the coefficients, in the units of the input columns.

        Returns
        -------
        pandas.DataFrame
            Its rows and columns are those of `summary`, labeled by term, or by class and term for
            more than two classes. Those of a coefficient with no standard error are NaN.

        Raises
        ------
        ValueError
            If the model was not trained with `standard_errors`, or its file has no covariance.
        """
        schema = self.state.predictor.schema
        order = np.append(-1, order_summary_terms(schema))[not self.settings_["fit_intercept"] :]
        return inference_tables.build_covariance_table(
            self.state.inference, self.classes_, self.terms_, order, schema.get_scaling()
        )

    def wald_tests(self) -> pd.DataFrame:
        """Test, for each input column, that all of its coefficients are zero.

        A column's test covers its levels or spline terms, every class, and its interactions. Each
        interaction also has a row of its own, which covers the interactions that contain it.

        Returns
        -------
        pandas.DataFrame
            One row per "column", with the chi-squared "statistic", its degrees of freedom "df" and
            its "p_value".

        Raises
        ------
        ValueError
            As for `cov_params`.
        """
        predictor = self.state.predictor
        require_covariance(self.state.inference, "wald_tests")
        return inference_tables.build_wald_table(
            self.state.inference, predictor.linear.coef, *group_tested_terms(predictor.schema)
        )

    def marginal_effects(
        self,
        data: Any,
        *,
        weight: str | int | None = None,
        confidence: float = 0.95,
        scheduler: str | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Average each input column's effect on the probability, in bounded memory.

        The effect of a number is the derivative through all of its terms, including splines and
        interactions. That of a level, a bin or a date part is the change from the reference level.
        Free text and hashed columns have no effect of this kind, and are left out.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to average over, as for `predict`. They need no label.
        weight : str or int, optional
            The column that weights the average. The default is that of training, if `data` has it.
            A row also counts once for each of its `trials`.
        confidence : float, default=0.95
            The coverage of the confidence intervals, between 0 and 1.
        scheduler : str, optional
            The address of a Dask scheduler, as for `predict`.
        **options
            The options for reading files, as for `predict`.

        Returns
        -------
        pandas.DataFrame
            One row per "class" and "term"; of two classes, only the second. A term is a number, or
            a level of a "column" with its "reference". The other columns are the "effect", and by
            the delta method "std_error", "z", "p_value", "ci_low" and "ci_high".

        Raises
        ------
        ValueError
            As for `cov_params`.
        """
        validate_confidence(confidence)
        read_options = ReadOptions.from_keywords(options)
        effects = compute_table_effects(self.state, data, weight, scheduler, read_options)
        return inference_tables.build_effect_table(self.classes_, effects, confidence)

    @property
    def effect_explorer(self) -> EffectExplorer:
        """What `plots` and the report draw from. Like `state`, it is not public."""
        return EffectExplorer.from_state(self.state)

    def importances(self) -> pd.DataFrame:
        """Return how much each input column or interaction moves the logit.

        All terms of the same input columns form a group. Its importance is the standard deviation
        of its contribution to the logit, over a sample of up to 20,000 training rows and weighted
        by `weight`. With more than two classes, it is the root mean square over the classes.

        Returns
        -------
        pandas.DataFrame
            One row per group, by decreasing importance, with its name ("column", such as "age" or
            "age:plan"), its "importance" and its number of "terms".

        Raises
        ------
        ValueError
            If the model was trained on LIBSVM files, or its file predates importances.
        """
        return self.effect_explorer.build_importance_table()

    def effect(self, column: str | Sequence[str]) -> pd.DataFrame:
        """Return the contribution of a column or an interaction to the logit, on a grid.

        Parameters
        ----------
        column : str or list of str
            A column such as "age", a date part such as "hour(start)", or an interaction such as
            "age:plan" or ["age", "plan"].

        Returns
        -------
        pandas.DataFrame
            One column per output, relative to its mean over the training rows. The index has
            numbers from the 1st to the 99th percentile, or the 24 most frequent levels. For free
            text, hashed columns and interactions of three or more columns, it instead has the
            strongest terms, and the values are their scaled coefficients.

        Raises
        ------
        ValueError
            If the model has no such effect, or as for `importances`.
        """
        return self.effect_explorer.compute_effect(column).to_frame()

    def largest_coefficients(self, count: int = 15) -> pd.DataFrame:
        """Return the rows of `summary` whose terms have the largest effect.

        Parameters
        ----------
        count : int, default=15
            The maximum number of rows.

        Returns
        -------
        pandas.DataFrame
            The columns of `summary`, and "effect": the coefficient of the scaled term. Sorted by
            decreasing absolute effect, and without the intercept.
        """
        scales = self.state.predictor.schema.get_scaling()[1]
        return build_largest_table(
            self,
            self._get_term_names,
            scales,
            self.state.inference,
            count,
            self._flag_active_bounds(),
        )

    def leading_path(self) -> pd.DataFrame:
        """Return the regularization path of the ten terms with the largest effect.

        Returns
        -------
        pandas.DataFrame
            The coefficients of the scaled terms at `l1_ratio_`, averaged over the folds. The index
            is `Cs_`, and the columns are (class, term) pairs.

        Raises
        ------
        ValueError
            If the model was not trained with `cv`.
        """
        if not (path := (self.state.metadata["search"] or {}).get("path")):
            raise ValueError("the model has no regularization path; train it with `cv`")
        return build_path_table(self, self._get_term_names, path)

    def _get_term_names(self, indices: np.ndarray) -> list[str]:
        return self.state.predictor.schema.get_term_names().take(indices).to_pylist()

    def columns(self) -> pd.DataFrame:
        """Return how each input column is encoded.

        Returns
        -------
        pandas.DataFrame
            One row per column, with its name ("column"), its type ("kind": "number", "date",
            "category" or "left out") and a description of its encoding ("treatment").
        """
        import pandas as pd

        return pd.DataFrame(
            self.state.predictor.schema.describe_columns(), columns=["column", "kind", "treatment"]
        )
