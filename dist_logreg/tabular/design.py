"""Build the schema of a distributed table.

The workers compute the statistics. Only the features reach the client.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from operator import attrgetter
from typing import Any

import numpy as np

from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.tabular.constraints import monotone
from dist_logreg.tabular.constraints.coefficients import find_bounded_features
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.encoding.schema import LibsvmSchema
from dist_logreg.tabular.encoding.statistics import (
    LevelSums,
    build_category_feature,
    build_number_feature,
    choose_reference,
    find_level_label_pairs,
    merge_level_sums,
    sum_by_level,
    summarize_values,
)
from dist_logreg.tabular.formula.aliasing import remove_aliased_terms
from dist_logreg.tabular.formula.centering import center_products, copy_aliased
from dist_logreg.tabular.formula.products import ProductBuilder, create_missing_indicators
from dist_logreg.tabular.formula.terms import Factor, Term, declare_booleans
from dist_logreg.tabular.formula.text_terms import TextBuilder
from dist_logreg.tabular.options import TableOptions
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import ColumnGroup, DistributedTable, LabeledBatch

# Every LIBSVM index gets a term, used or not, if the last is at most max(this, nnz).
_MAX_CONTIGUOUS_INDEX = 1 << 22
_MAX_MERGED_BATCHES = 10
_ALIASED = "other terms imply it"


@dataclass(frozen=True)
class FeatureBuilder:
    """Fits features to the training rows in `table`, and remembers them for later calls.

    A string in place of a feature is the reason why it is left out.
    """

    backend: Backend
    table: DistributedTable
    roles: ColumnRoles
    options: TableOptions
    fit_intercept: bool
    is_penalized: bool

    def build_features(
        self, terms: Sequence[Term] | None = None
    ) -> tuple[list[Feature], dict[str, str]]:
        """Return the features of `terms`, and the reason for each term that is left out.

        By default, each feature column is a term.
        """
        terms = [Term((Factor(name),)) for name in self.roles.features] if terms is None else terms
        monotone_columns, booleans = self.roles.constraints.monotone, self.table.boolean_columns
        if self.roles.terms:
            terms = declare_booleans(terms, booleans, self.fit_intercept)
            terms = monotone.declare_interacting_booleans(terms, booleans, monotone_columns)
        simplified = map(self._simplify_term, self.text_builder.resolve_terms(terms))
        terms = list({frozenset(term.factors): term for term in simplified}.values())
        columns = dict(self.column_features)
        plain_names = [term.factors[0].column for term in terms if term.is_plain]
        if not self.is_penalized:
            columns |= self._choose_references(plain_names)
        other_terms = [term for term in terms if not term.has_text]
        products = self._product_builder.build_products(other_terms, columns)
        fitted = {**products, **self.text_builder.build_features(terms)}
        results = [
            (str(term), fitted[term] if term in fitted else columns[str(term)]) for term in terms
        ]
        features = [result for _, result in results if isinstance(result, Feature)]
        excluded = {name: result for name, result in results if isinstance(result, str)}
        if monotone_columns and not self.is_penalized:
            implied = monotone.find_implied_features(features, monotone_columns, self.fit_intercept)
            excluded |= {feature.name: _ALIASED for feature in features if feature.name in implied}
            features = [feature for feature in features if feature.name not in implied]
        if monotone_columns:
            features = monotone.add_constant_columns(features, self.fit_intercept)
        features += create_missing_indicators(features)
        if products and self.is_penalized:
            bounded_names = find_bounded_features(self.roles.constraints, features, excluded)
            features = center_products(features, must_convert=True, bounded_names=bounded_names)
        elif products:
            features = self._remove_aliased(features)
        for feature in features:
            if not feature.term_count:
                is_product = isinstance(feature, ProductFeature)
                excluded[feature.name] = _ALIASED if is_product else "it has only one level"
        return _order_features(features, excluded), excluded

    @cached_property
    def column_features(self) -> dict[str, Feature | str]:
        """The feature of each plain column, with no reference level but the user's."""
        results: dict[str, Feature | str] = dict.fromkeys(self.table.empty_columns, "it is empty")
        results |= self.text_builder.excluded_columns
        for group in self.table.column_groups:
            results |= self._build_numbers(group) | self._build_categories(group)
        return results

    @cached_property
    def text_builder(self) -> TextBuilder:
        return TextBuilder(self.backend, self.table, self.roles, self.options, self.is_penalized)

    @cached_property
    def _product_builder(self) -> ProductBuilder:
        batches = self.table.column_groups[0].batches
        monotone_columns = self.roles.constraints.monotone
        return ProductBuilder(
            self.backend, batches, self.options, self.fit_intercept, monotone_columns
        )

    def _remove_aliased(self, features: list[Feature]) -> list[Feature]:
        """The products stay uncentered, so that the standard errors need no conversion."""
        centered = center_products(features, must_convert=False)
        checked = remove_aliased_terms(
            self.backend, self.table, centered, self.roles.weight, self.fit_intercept
        )
        features = copy_aliased(checked, features)
        return monotone.restore_increments(features, self.roles.constraints.monotone)

    def _simplify_term(self, term: Term) -> Term:
        """Replace C(x) with x if the column is a category in any case."""
        factors = (
            Factor(factor.column)
            if factor.function == "C" and factor.column not in self.table.numeric_parsers
            else factor
            for factor in term.factors
        )
        return replace(term, factors=tuple(dict.fromkeys(factors)))

    def _build_numbers(self, group: ColumnGroup) -> dict[str, Feature | str]:
        parsers, row_count = self.table.numeric_parsers, int(self.table.class_counts.sum())
        # Dask would search a list for references, which is slow for a wide table.
        names = np.array([name for name in group.features if name in parsers], object)
        inputs = [batch.build_input(names) for batch in group.batches]
        summaries = np.array(self.backend.run_tasks(_summarize_columns, inputs))
        return {
            name: build_number_feature(
                name,
                summaries[:, index],
                row_count,
                parsers[name],
                self.options.scale or "standard",
                # Centering would add an implicit intercept to a model that has none.
                self.fit_intercept,
            )
            for index, name in enumerate(names)
        }

    def _build_categories(self, group: ColumnGroup) -> dict[str, Feature | str]:
        """Merge each column's levels on one worker, so that no rare level reaches the client."""
        backend, options = self.backend, self.options
        other_names = {*self.table.numeric_parsers, *self.text_builder.excluded_columns}
        names = [name for name in group.features if name not in other_names]
        factors = (factor for term in self.roles.terms or () for factor in term.factors)
        declared = self.roles.categorical | {
            item.column for item in factors if item.function == "C"
        }
        roles = replace(self.roles, categorical=declared, terms=None)
        task_count, merge_inputs = min(len(names), backend.thread_count), []
        for worker, task_index in zip(cycle(backend.workers), range(task_count)):
            task_names = names[task_index::task_count]
            sums = backend.map_tasks(
                _sum_levels, [batch.build_input(task_names) for batch in group.batches]
            )
            # A worker cannot spill the inputs of a running task, so their number is bounded.
            while backend.is_remote and len(sums) > _MAX_MERGED_BATCHES:
                sums.sort(key=attrgetter("worker"))
                parts = split_evenly(len(sums), math.ceil(len(sums) / _MAX_MERGED_BATCHES))
                inputs = [(sums[part.start].worker, (sums[part],)) for part in parts]
                sums = backend.map_tasks(_merge_levels, inputs)
            merge_inputs.append(
                (worker, (task_names, sums, roles, options.min_count, options.hash_buckets))
            )
        return {
            name: feature
            for result in backend.run_tasks(_merge_categories, merge_inputs)
            for name, feature in result.items()
        }

    def _choose_references(self, plain_names: list[str]) -> dict[str, Feature]:
        """Remove one level of each category, which is collinear with the intercept."""
        results: dict[str, Any] = self.column_features
        names = [
            name
            for name in plain_names
            if isinstance(results[name], Feature) and results[name].supports_reference
        ]
        if not self.fit_intercept:
            del names[:1]  # the first category's indicators take the place of the intercept
        groups = {name: group for group in self.table.column_groups for name in group.features}
        workers, choice_inputs = cycle(self.backend.workers), []
        for name in names:
            if len(results[name].levels):
                pairs = self.backend.map_tasks(
                    find_level_label_pairs,
                    [batch.build_input(name, self.roles.weight) for batch in groups[name].batches],
                )
                choice_inputs.append((next(workers), (results[name], pairs)))
        return {
            feature.name: feature
            for feature in self.backend.run_tasks(choose_reference, choice_inputs)
        }


def _order_features(features: list[Feature], excluded: dict[str, str]) -> list[Feature]:
    """Return the features that have terms, with the indicators last."""
    if not (features := [feature for feature in features if feature.term_count]):
        name, reason = next(iter(excluded.items()))
        raise ValueError(f"no feature column remains: {name!r} is excluded because {reason}")
    [(name, count)] = Counter(feature.name for feature in features).most_common(1)
    if count > 1:
        raise ValueError(
            f"`formula`: a column and a term are both named {name!r}. Rename the column"
        )
    return sorted(features, key=lambda feature: feature.is_indicator)


def _summarize_columns(batch: LabeledBatch, names: np.ndarray) -> np.ndarray:
    return np.array([summarize_values(batch.parsed.get_values(name)) for name in names])


def _sum_levels(batch: LabeledBatch, names: list[str]) -> list[LevelSums]:
    weights = [] if batch.trials is None else [batch.trials]
    return [sum_by_level(batch.parsed.get_text_column(name), *weights) for name in names]


def _merge_levels(batch_sums: list[list[LevelSums]]) -> list[LevelSums]:
    return [merge_level_sums(level_sums) for level_sums in zip(*batch_sums, strict=True)]


def _merge_categories(
    names: list[str],
    batch_sums: list[list[LevelSums]],
    roles: ColumnRoles,
    min_count: int,
    bucket_count: int | None,
) -> dict[str, Feature | str]:
    return {
        name: build_category_feature(name, level_sums, roles, min_count, bucket_count)
        for name, *level_sums in zip(names, *batch_sums, strict=True)
    }


def build_libsvm_schema(backend: Backend, batches: list[WorkerFuture]) -> LibsvmSchema:
    """Find the range of the feature indices, which start at 1 unless some row uses 0."""
    inputs = [batch.build_input() for batch in batches]
    first_indices, last_indices, nnz = np.transpose(backend.run_tasks(_summarize_indices, inputs))
    if not nnz.any():
        raise ValueError("the files hold no index:value pairs")
    used_indices = (
        np.unique(np.concatenate(backend.run_tasks(_find_used_indices, inputs)))
        if last_indices.max() > max(_MAX_CONTIGUOUS_INDEX, nnz.sum())
        else None
    )
    return LibsvmSchema(int(first_indices.min()), int(last_indices.max()), used_indices)


def _summarize_indices(batch: LabeledBatch) -> list[int]:
    """Return the index base (0 or 1), the largest index and nnz."""
    indices = batch.parsed.matrix.indices
    return [int(indices.all()), int(indices.max(initial=0)), len(indices)]


def _find_used_indices(batch: LabeledBatch) -> np.ndarray:
    return np.unique(batch.parsed.matrix.indices)
