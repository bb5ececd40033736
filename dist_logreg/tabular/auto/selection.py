"""`select_terms`: run the stages on the workers, and keep the one that held-out rows favor.

Every fold runs the whole search on its own rows, so its held-out loss is free of selection bias.
One more search on all rows supplies the terms of the chosen stage.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from dist_logreg._utils.messages import format_count
from dist_logreg._utils.progress import print_progress, track_progress
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.fitting.config import FitConfig
from dist_logreg.io.labels import get_output_count
from dist_logreg.linalg.panels import build_slices
from dist_logreg.tabular.auto.options import compute_entry_budget
from dist_logreg.tabular.auto.sample import Factors
from dist_logreg.tabular.auto.sampling import Sampler, choose_draw_counts, draw_sample
from dist_logreg.tabular.auto.screening import Budget
from dist_logreg.tabular.auto.stages import SearchSettings, Stage, create_state, run_stage
from dist_logreg.tabular.auto.surrogate import get_max_dense_width
from dist_logreg.tabular.constraints import coefficients
from dist_logreg.tabular.constraints.names import Constraints
from dist_logreg.tabular.design import FeatureBuilder
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.number import NumberFeature
from dist_logreg.tabular.encoding.features.text import TextFeature
from dist_logreg.tabular.formula.terms import Factor, Term

_LINEAR_VARIANCES = [mantissa * 10.0**exponent for exponent in range(-4, 3) for mantissa in (1, 3)]
_VARIANCE_SCALES = 2.0, 1.0, 0.4, 0.1, 0.02
_PAIR_ROUND_COUNT = 3
# A stage must lower the held-out loss by this fraction, and by this many standard errors.
_MIN_RELATIVE_GAIN, _MIN_STANDARD_ERRORS = 0.001, 1.0
_MAX_MULTIPLIER = 1e6


class Selection(NamedTuple):
    terms: list[Term]
    C: float


class _Candidate(NamedTuple):
    variances: dict[Factors, float]  # from the search on all rows
    scale: float  # the best factor on `variances`
    losses: np.ndarray  # of each block of held-out rows

    def is_better_than(self, other: "_Candidate") -> bool:
        gains = other.losses - self.losses
        error = gains.std() * math.sqrt(len(gains))
        threshold = max(_MIN_STANDARD_ERRORS * error, _MIN_RELATIVE_GAIN * other.losses.sum())
        return bool(gains.sum() > threshold)


@dataclass(repr=False)
class _Search:
    """The models of the folds and of all rows, which advance together."""

    backend: Backend
    sample: WorkerFuture
    settings: SearchSettings
    fold_count: int
    states: Sequence[Any] = ()

    def reset_states(self, variance: float) -> None:
        self.states = [create_state(self.settings, variance)] * (self.fold_count + 1)

    def advance_stage(self, stage: Stage, scales: Sequence[float]) -> _Candidate:
        folds = [*range(self.fold_count), None]
        inputs = [
            (worker, (self.sample, state, self.settings, fold, stage, scales))
            for worker, state, fold in zip(cycle(self.backend.workers), self.states, folds)
        ]
        self.states, results = self.backend.map_pairs(run_stage, inputs)
        losses = np.hstack([result.losses for result in results])
        index = int(losses.sum(axis=1).argmin())
        return _Candidate(results[-1].variances, scales[index], losses[index])


def select_terms(
    builder: FeatureBuilder,
    plain_features: list[Feature],
    config: FitConfig,
    class_weight: dict[int, float] | None,
    C: float | None,
) -> Selection:
    """Choose the terms for the training rows of `builder`, and their C unless it is given."""
    by_column = {feature.input_columns[0]: feature for feature in plain_features}
    features = {name: by_column[name] for name in builder.roles.features if name in by_column}
    class_sizes = builder.table.class_counts.sum(axis=0)
    output_count = get_output_count(len(class_sizes))
    settings = _build_settings(builder, features, output_count)
    # Drawing rows by whether they have a success would bias more than the intercept.
    can_balance = config.fit_intercept and not builder.roles.trials
    draw_counts = choose_draw_counts(class_sizes, len(features) * output_count, can_balance)
    sampler = Sampler(features, builder.roles, class_sizes, draw_counts, config.solver.seed)
    with track_progress("choosing features", config.verbose):
        sample, fold_count, weight_scale = draw_sample(
            builder.backend,
            builder.table,
            sampler,
            class_weight or config.class_weight,
            config.one_vs_rest,
        )
        if config.verbose:
            rows, folds = format_count(draw_counts.sum(), "row"), format_count(fold_count, "fold")
            print_progress(f"choosing features on {rows}, with {folds}")
        if C:  # a multiplier above 1 would cancel the caller's penalty
            settings = replace(settings, max_variance=C / weight_scale)
        search = _Search(builder.backend, sample, settings, fold_count)
        variance, best = _run_stages(search, C and C / weight_scale, config.verbose)
    order = {name: index for index, name in enumerate(features)}
    variances = best.variances | {(Factor(name),): variance for name in settings.fixed_columns}
    terms = [
        Term(factors, _round_multiplier(math.sqrt(term_variance / variance)))
        for factors, term_variance in variances.items()
        if factors
    ]
    terms.sort(
        key=lambda term: (
            len(term.factors),
            *((order[item.column], item.function or "") for item in term.factors),
        )
    )
    return Selection(terms, C or float(f"{variance * best.scale * weight_scale:.2g}"))


def _build_settings(
    builder: FeatureBuilder, features: dict[str, Feature], output_count: int
) -> SearchSettings:
    # The estimate of a variance is noisy for one coefficient, and biased for more words than rows.
    # A multiplier would undo a reference level.
    tied_columns = {
        name for name in features if isinstance(features[name], NumberFeature | TextFeature)
    }
    dense_width = get_max_dense_width(output_count)
    plain_width = sum(min(feature.term_count, dense_width // 12) for feature in features.values())
    entry_count = compute_entry_budget(builder.table.class_counts.sum())
    fixed_columns = _find_fixed_columns(builder, list(features.values()))
    return SearchSettings(
        list(features),
        frozenset(tied_columns.union(builder.roles.references, fixed_columns)),
        builder.fit_intercept,
        Budget(dense_width - min(plain_width, dense_width // 3), entry_count),
        builder.options.hash_buckets,
        fixed_columns,
        frozenset(builder.roles.constraints.monotone),
    )


def _find_fixed_columns(builder: FeatureBuilder, features: list[Feature]) -> dict[str, float]:
    """Return the mean penalty factor of each column that has one, or that has bounds.

    Another term of such a column would evade them. Invalid names raise here, before the search.
    """
    if (constraints := builder.roles.constraints) == Constraints():
        return {}
    excluded = {name: why for name, why in builder.column_features.items() if isinstance(why, str)}
    schema = coefficients.create_draft_schema(features, excluded)
    options, _ = coefficients.build_coefficient_options(
        constraints, schema, len(builder.table.classes.values)
    )
    factors = np.ones(schema.term_count)
    if options and options.factors is not None:
        factors = options.factors
    bounded_names = coefficients.find_bounded_features(constraints, features, excluded)
    slices = build_slices(feature.term_count for feature in features)
    return {
        feature.input_columns[0]: float(factors[span].mean())
        for feature, span in zip(features, slices, strict=True)
        if feature.name in bounded_names or (factors[span] != 1).any()
    }


def _run_stages(search: _Search, variance: float | None, verbose: int) -> tuple[float, _Candidate]:
    """Return the variance of a term whose multiplier is 1, and the best candidate."""
    scales = (1.0,) if variance else _VARIANCE_SCALES
    search.reset_states(variance or _LINEAR_VARIANCES[0])
    path = [1.0] if variance else [value / _LINEAR_VARIANCES[0] for value in _LINEAR_VARIANCES]
    linear = search.advance_stage(Stage.LINEAR, path)
    variance = variance or _LINEAR_VARIANCES[0] * linear.scale
    search.reset_states(variance)
    best = linear = _Candidate(search.states[0].variances, 1.0, linear.losses)
    for stage in Stage.PENALTIES, Stage.SHAPES, *[Stage.PAIRS] * _PAIR_ROUND_COUNT:
        candidate = search.advance_stage(stage, scales)
        if is_better := candidate.is_better_than(best):
            best = candidate
        if verbose:
            change = candidate.losses.sum() / (linear.losses.sum() or 1) - 1
            terms = format_count(sum(map(bool, candidate.variances)), "term")
            print_progress(
                f"  {stage.value}: {terms}, held-out loss {change:+.1%} against the linear model"
                f"{'' if is_better else ', not chosen'}"
            )
        if stage is Stage.PAIRS and not is_better:
            break
    return variance, best


def _round_multiplier(multiplier: float) -> float:
    """One significant digit keeps the formula short, and costs no measurable accuracy."""
    return float(f"{min(max(multiplier, 1 / _MAX_MULTIPLIER), _MAX_MULTIPLIER):.1g}")
