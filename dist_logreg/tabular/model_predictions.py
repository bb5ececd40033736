"""The methods of `Model` that read new data."""

from __future__ import annotations

import os
from typing import Any

from dist_logreg.evaluation.results import Evaluation
from dist_logreg.io.frames import buffer_stream
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular import prediction
from dist_logreg.tabular.evaluation import EvaluationJob
from dist_logreg.tabular.explanation import Explainer
from dist_logreg.tabular.model_file import ModelState
from dist_logreg.tabular.options import Columns


class PredictionMixin:
    state: ModelState

    def predict(self, data: Any, **options: Any) -> Any:
        """Predict the class of each row.

        Columns are matched by name, and additional columns are ignored. A column whose
        coefficients are all zero may be absent. The counts of unseen category levels and of
        unexpected missing values are logged as warnings.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to predict. A path may be a file, a directory, a glob or a URL. A model
            trained on LIBSVM files also accepts a matrix of shape (n_rows, n_terms).
        **options
            `scheduler`, the address of a Dask scheduler; by default, files are read by the
            current Dask client if there is one, and otherwise by threads. Also the options of
            `train` for reading files: `format`, `header`, `separator`, `encoding`, `decimal`,
            `date_order` and `storage_options`.

        Returns
        -------
        ndarray of shape (n_rows,)
            Values of `classes_`, in input order. For a Dask DataFrame, this and the other
            prediction methods return a lazy Dask array.
        """
        return self._predict(data, "predict", **options)

    def predict_proba(self, data: Any, **options: Any) -> Any:
        """Predict the probability of each class for each row.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to predict, as for `predict`.
        **options
            `scheduler` and the options for reading files, as for `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, with columns in the order of `classes_`.
        """
        return self._predict(data, "predict_proba", **options)

    def predict_log_proba(self, data: Any, **options: Any) -> Any:
        """Predict the natural logarithm of each class's probability for each row.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to predict, as for `predict`.
        **options
            `scheduler` and the options for reading files, as for `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The log-probabilities, with columns in the order of `classes_`.
        """
        return self._predict(data, "predict_log_proba", **options)

    def decision_function(self, data: Any, **options: Any) -> Any:
        """Compute the logits of each row, including the intercept and any offset.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to predict, as for `predict`.
        **options
            `scheduler` and the options for reading files, as for `predict`.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            With two classes, the log-odds of the positive class. Otherwise, one logit per class.
        """
        return self._predict(data, "decision_function", **options)

    def _predict(self, data: Any, method: str, scheduler: str | None = None, **options: Any) -> Any:
        if not self.state.predictor.schema.is_libsvm:
            data = buffer_stream(data)  # here, because a retry reads it again
        return prediction.predict_table(
            self.state.predictor, data, method, scheduler, ReadOptions.from_keywords(options)
        )

    def explain(self, data: Any, *, scheduler: str | None = None, **options: Any) -> Any:
        """Split each row's logit into the contributions of the input columns.

        A contribution is relative to its mean over the training rows, as in `effect`, so
        "Intercept" is the mean logit in training. An offset is reported as it is.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to explain, as for `predict`.
        scheduler : str, optional
            The address of a Dask scheduler, as for `predict`.
        **options
            The options for reading files, as for `predict`.

        Returns
        -------
        pandas.DataFrame
            A column for each input column, interaction (such as "age:plan") and offset, then
            "Intercept". Each row sums to `decision_function`. With more than two classes, there is
            a row for each input row and class, indexed by both. A pandas input keeps its index,
            and a Dask DataFrame gives a lazy Dask DataFrame.

        Raises
        ------
        ValueError
            If the model was trained on LIBSVM files.
        """
        explainer, read_options = (
            Explainer.from_state(self.state),
            ReadOptions.from_keywords(options),
        )
        return prediction.explain_table(
            self.state.predictor, explainer, buffer_stream(data), scheduler, read_options
        )

    def write_predictions(
        self,
        data: Any,
        out: str | os.PathLike[str],
        *,
        id: Columns = None,
        out_format: str | None = None,
        reasons: int | None = None,
        scheduler: str | None = None,
        verbose: int = 0,
        **options: Any,
    ) -> int:
        """Stream predictions to a file or a directory, in input order and in bounded memory.

        The output has the `id` columns, "prediction", and a probability "p_<class>" for each
        class. It is written atomically, and never overwrites the input.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to predict.
        out : str or path-like
            The output file or URL, whose extension gives the format. If it ends in "/" or is an
            existing directory, it must be new or empty, and receives one file per task.
        id : str, int or list of these, optional
            Input columns to copy to the output, by name or position.
        out_format : {"csv", "csv.gz", "tsv", "tsv.gz", "parquet"}, optional
            The format, if `out` has no such extension. The default for a directory is "csv".
        reasons : int, optional
            Add this many of each row's contributions in `explain`, by decreasing magnitude and
            without offsets: "reason_1" names a column, "contribution_1" has its value, and so on.
            With more than two classes, they are the contributions to the predicted class.
        scheduler : str, optional
            The address of a Dask scheduler. The default is the current client, or else threads.
        verbose : int, default=0
            If positive, show progress on standard error.
        **options
            The options for reading files, as for `predict`. `storage_options` also covers `out`.

        Returns
        -------
        int
            The number of rows written.
        """
        read_options = ReadOptions.from_keywords(options)
        job = prediction.PredictionJob(self.state, data, out, id, out_format, read_options, reasons)
        return job.run(scheduler, verbose)

    def score(self, data: Any, y: Any = None, sample_weight: Any = None, **options: Any) -> float:
        """Compute the accuracy, as scikit-learn's `score` does.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to score.
        y : array-like of shape (n_rows,), optional
            The classes of the rows. By default, they are read from `data` as `evaluate` does.
        sample_weight : array-like of shape (n_rows,), optional
            Row weights, which need `y`.
        **options
            Those of `evaluate` or, with `y`, those of `predict`.

        Returns
        -------
        float
            The weighted fraction of the rows whose class is predicted.
        """
        if y is not None:
            from sklearn.metrics import accuracy_score  # the commands start faster without it

            predictions = self.predict(data, **options)
            return float(accuracy_score(y, predictions, sample_weight=sample_weight))
        if sample_weight is not None:
            raise ValueError("sample_weight needs y. To name a column of weights, set `weight`")
        return float(self.evaluate(data, **options).accuracy)

    def evaluate(
        self,
        data: Any,
        *,
        label: str | int | None = None,
        weight: str | int | None = None,
        scheduler: str | None = None,
        verbose: int = 0,
        **options: Any,
    ) -> Evaluation:
        """Compute the metrics and curves of the model on labeled rows.

        Parameters
        ----------
        data : path, list of paths, or any table that `train` accepts
            The rows to evaluate. Rows with no label are excluded.
        label : str or int, optional
            The label column, by name or position. The default is that of training.
        weight : str or int, optional
            The sample weight column. The default is that of training, if `data` has it.
        scheduler : str, optional
            The address of a Dask scheduler, as for `predict`.
        verbose : int, default=0
            If positive, show progress on standard error.
        **options
            The options for reading files, as for `predict`.

        Returns
        -------
        Evaluation
            The metrics, the confusion matrix and the curves.
        """
        job = EvaluationJob(self.state, data, label, weight, ReadOptions.from_keywords(options))
        return job.run(scheduler, verbose)
