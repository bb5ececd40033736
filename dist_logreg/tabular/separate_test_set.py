"""The table of the option `test`, which is loaded and validated before the fit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.io.frames import buffer_stream
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.tabular import scoring
from dist_logreg.tabular.data_source import DataSource, create_source, is_path_input
from dist_logreg.tabular.encoding.schema import Schema
from dist_logreg.tabular.evaluation import find_weight_column
from dist_logreg.tabular.model_input import ModelInput
from dist_logreg.tabular.predictor import TablePredictor
from dist_logreg.tabular.roles import ColumnRoles


class SeparateTestSet:
    """Labeled rows that are read as `Model.evaluate` would read them.

    The constructor needs no cluster. It checks the format, and the columns that any model needs.

    Attributes
    ----------
    source : DataSource
    weight : str or None
        The column of weights, if the test table has it.
    """

    def __init__(
        self,
        data: Any,
        options: ReadOptions,
        training_source: DataSource,
        roles: ColumnRoles,
        exact_labels: bool,
    ) -> None:
        if isinstance(data, Real):
            raise ValueError(
                f"`test` must be a table or its path. Did you mean `test_size={data}`?"
            )
        self._data, is_libsvm = buffer_stream(data), training_source.is_libsvm
        if not is_path_input(self._data):  # the options for files apply to the training files
            options = ReadOptions(
                decimal=options.decimal, date_order=options.date_order, na_values=options.na_values
            )
        elif not re.search(r"\.(xls[xmb]?|ods)\b", str(self._data), re.IGNORECASE):
            options = replace(options, sheet=None)  # it applies to the training workbook
        if is_libsvm and is_path_input(self._data):
            options = replace(options, format="libsvm")
        hints = SchemaHints()
        if not is_libsvm:
            names = (roles.label,) if training_source.has_header else ()
            columns = (tuple(training_source.columns),)
            hints = SchemaHints(names, columns, names, training_source.has_header)
        with _name_option_in_errors():
            self.source = create_source(self._data, options, hints, is_model_input=True)
            if self.source.is_libsvm != is_libsvm:
                raise ValueError("it must be LIBSVM files if and only if the training data is")
            if not is_libsvm:
                self.source.headers[0].get_indices(
                    list(filter(None, [roles.label, *roles.offset, roles.trials]))
                )
        self.weight = find_weight_column(self.source.headers[0], roles.weight)
        self._targets = scoring.TargetColumns(roles.label, self.weight, exact_labels, roles.trials)
        self._options = options

    def load_batches(
        self,
        backend: Backend,
        schema: Schema,
        classes: np.ndarray,
        has_proportions: bool,
        verbose: int,
    ) -> tuple[list[list[WorkerFuture]], int]:
        """Return the batches, in the form that `split_table` gives them, and their row count.

        Raises `ValueError` for any row that a model with `schema` and `classes` could not score.
        """
        # `ModelInput` would skip a column whose coefficients are all zero.
        placeholder = LinearPredictor(classes, np.ones((1, schema.term_count)), np.zeros(1))
        targets = replace(self._targets, has_proportions=has_proportions)
        columns = targets.names
        with _name_option_in_errors():
            model_input = ModelInput(
                TablePredictor(schema, placeholder), self._data, self._options, columns
            )
            self.source = model_input.source
            with model_input.open_on_backend(backend, columns, "reading the test rows", verbose):
                batches = [
                    backend.select_items([task_batches], index)
                    for task_batches, batch_count in model_input.run_pass(
                        scoring.load_labeled_batches, targets
                    )
                    for index in range(batch_count)
                ]
            if not model_input.row_count:
                raise ValueError("there is no row with a label to evaluate")
        return batches, model_input.row_count


@contextmanager
def _name_option_in_errors() -> Iterator[None]:
    """A message about "the frame" or `data` could otherwise refer to either table."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"`test`: {error}") from None
