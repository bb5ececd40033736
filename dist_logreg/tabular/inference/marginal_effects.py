"""Average marginal effects of a table model: on new data, and on a sample of the training rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dist_logreg.distributed.backend import Backend, TaskFunction, WorkerFuture
from dist_logreg.distributed.retry import retry_on_worker_loss
from dist_logreg.evaluation.inference import (
    Covariance,
    Inference,
    MarginalEffects,
    require_covariance,
)
from dist_logreg.evaluation.marginal_effects import EffectSums, merge_effect_sums
from dist_logreg.fitting import marginal_effects as matrix_effects
from dist_logreg.io.options import ReadOptions
from dist_logreg.linalg.conversion import as_matrix
from dist_logreg.tabular.data_source import is_path_input
from dist_logreg.tabular.effects.sampling import SampleLayout
from dist_logreg.tabular.evaluation import find_weight_column
from dist_logreg.tabular.inference import effect_sums
from dist_logreg.tabular.inference.variables import Variable, iterate_variables
from dist_logreg.tabular.model_file import ModelState
from dist_logreg.tabular.model_input import ModelInput
from dist_logreg.tabular.predictor import TablePredictor


def compute_table_effects(
    state: ModelState, data: Any, weight: Any, scheduler: str | None, options: ReadOptions
) -> MarginalEffects:
    """Average over `data`, weighted by `weight` or else by the training weights, and by trials."""
    covariance = require_covariance(state.inference, "marginal_effects")
    schema, linear = state.predictor.schema, state.predictor.linear
    if schema.is_libsvm:
        if weight is not None:
            raise ValueError("`weight` does not apply to LIBSVM files")
        if is_path_input(data):
            model_input = ModelInput(state.predictor, data, options)
            sums = _run_pass(model_input, scheduler, [], effect_sums.sum_libsvm_effects)
        else:
            X = as_matrix(data)
            inputs = {"X": X, "y": matrix_effects.build_placeholder_labels(X)}
            sums = matrix_effects.sum_matrix_effects(linear, inputs, scheduler, None)
        names = schema.get_term_names().to_pylist()
        return matrix_effects.average_matrix_effects(sums, linear, covariance, names)
    # `ModelInput` would skip a feature whose coefficients are zero, but they have a variance.
    reader = TablePredictor(schema, replace(linear, coef=np.ones_like(linear.coef)))
    model_input = ModelInput(reader, data, options)
    header = model_input.source.headers[0]
    if weight is None:
        weight = find_weight_column(header, state.weight_column)
    else:
        weight = header.resolve_column(weight)
    trials = find_weight_column(header, state.metadata.get("trials_column"))
    columns = [name for name in (weight, trials) if name]
    sums = _run_pass(
        model_input, scheduler, columns, effect_sums.sum_split_effects, linear, columns
    )
    return _average_sums(sums, list(iterate_variables(schema.features)), covariance)


@retry_on_worker_loss
def _run_pass(
    model_input: ModelInput,
    scheduler: str | None,
    extra_columns: list[str],
    function: TaskFunction,
    *arguments: Any,
) -> EffectSums:
    use_client = not model_input.source.is_in_memory
    with model_input.open_stream(scheduler, extra_columns, use_client=use_client):
        return merge_effect_sums(sums for _, sums in model_input.run_pass(function, *arguments))


def add_sample_effects(
    predictor: TablePredictor,
    inference: Inference,
    backend: Backend,
    layout: SampleLayout,
    group_parts: list[list[WorkerFuture]],
) -> Inference:
    """Add the report's effects. The result of `draw_row_sample` stays on the workers."""
    if not (variables := effect_sums.select_sample_variables(predictor)):
        return inference
    future = backend.scatter_value(group_parts[0][0].worker, predictor)
    inputs = [future.build_input(layout, group_parts)]
    [sums] = backend.run_tasks(effect_sums.sum_sample_effects, inputs)
    assert inference.covariance
    return replace(inference, sample_effects=_average_sums(sums, variables, inference.covariance))


def _average_sums(
    sums: EffectSums, variables: Sequence[Variable], covariance: Covariance
) -> MarginalEffects:
    """Divide by the weight, and subtract each variable's reference level from its other levels."""
    values, errors, start = [sums.values[:0]], [sums.values[:0]], 0
    is_fixed = covariance.is_fixed
    for variable in variables:
        items = slice(start, start := start + (len(variable.levels) or 1))
        means, jacobian = sums.values[items] / sums.weight, sums.jacobian[items] / sums.weight
        if variable.levels:
            means, jacobian = means[1:] - means[0], jacobian[1:] - jacobian[0]
        values.append(means)
        errors.append(covariance.compute_delta_errors(jacobian))
        if is_fixed[:, variable.term_indices].all():
            errors[-1][:] = np.nan
    labels = [label for variable in variables for label in variable.list_effects()]
    columns, terms, references = ([label[index] for label in labels] for index in range(3))
    return MarginalEffects(columns, terms, references, np.vstack(values), np.vstack(errors))
