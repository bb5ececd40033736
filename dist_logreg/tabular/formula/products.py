"""Build the `ProductFeature` of each term, with a cell for each combination that occurs."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np

from dist_logreg._utils.messages import format_value
from dist_logreg.distributed.backend import Backend, WorkerFuture
from dist_logreg.tabular.constraints.monotone import convert_to_cumulative
from dist_logreg.tabular.encoding import combinations
from dist_logreg.tabular.encoding.factors.numeric import MissingIndicator
from dist_logreg.tabular.encoding.features.base import MISSING_LEVEL, Feature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.formula.factor_fitting import FactorFitter, FittedFactor
from dist_logreg.tabular.formula.terms import Factor, Term
from dist_logreg.tabular.options import MAX_LEVELS, TableOptions
from dist_logreg.tabular.table import LabeledBatch

MAX_PRODUCT_COLUMNS = 20_000  # values that the products of one formula give each row

# Distinct keys, and the number of rows that have each.
type _KeyCounts = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, repr=False)
class _CellCounter:
    """The tasks for some of the features. Dask would search a list argument for futures."""

    features: list[ProductFeature]
    min_count: int
    bucket_count: int | None

    def count_keys(self, batch: LabeledBatch) -> list[_KeyCounts]:
        factors = {
            factor.name: factor for item in self.features for factor in item.categorical_factors
        }
        levels = {name: item.compute_levels(batch.parsed, True) for name, item in factors.items()}
        results = []
        for feature in self.features:
            digits = [levels[factor.name] for factor in feature.categorical_factors]
            keys = combinations.combine_levels(digits, feature.level_counts)
            results.append(_sum_by_key(keys, None, feature))
        return results

    def merge_counts(self, batch_counts: list[list[_KeyCounts]]) -> list[dict[str, object]]:
        """Return for each feature the fields that define its cells."""
        results = []
        for feature, *parts in zip(self.features, *batch_counts, strict=True):
            keys, counts = map(np.concatenate, zip(*parts, strict=True))
            results.append(self._choose_cells(feature, *_sum_by_key(keys, counts, feature)))
        return results

    def _choose_cells(
        self, feature: ProductFeature, keys: np.ndarray, counts: np.ndarray
    ) -> dict[str, object]:
        is_common, level_counts = counts >= self.min_count, feature.level_counts
        digits = combinations.split_keys(keys, level_counts)
        for levels, level_count in zip(digits, level_counts, strict=True):
            is_common &= levels < level_count  # a level that `min_count` excluded is unknown
        # The bins and date parts of one column are few, and stay readable.
        is_hashable = len(level_counts) > 1 or feature.text_columns
        if self.bucket_count and is_hashable and np.count_nonzero(is_common) > self.bucket_count:
            return {"keys": keys[:0], "bucket_count": int(self.bucket_count)}
        if np.count_nonzero(is_common) > MAX_LEVELS:
            raise ValueError(
                f"{format_value(feature.name)} has more than {MAX_LEVELS:,} combinations, the "
                "limit. Use `hash_buckets` or `min_count`"
            )
        return {"keys": np.sort(keys[is_common]), "has_other": not is_common.all()}


@dataclass(frozen=True, repr=False)
class ProductBuilder:
    """Fits terms to `batches`, and remembers every factor and product for later calls."""

    backend: Backend
    batches: list[WorkerFuture]
    options: TableOptions
    has_intercept: bool
    monotone_columns: Container[str] = ()
    _factors: dict[Factor, FittedFactor] = field(default_factory=dict)
    _products: dict[tuple[Factor, ...], ProductFeature | str] = field(default_factory=dict)

    def build_products(
        self, terms: Sequence[Term], columns: Mapping[str, Feature | str]
    ) -> dict[Term, ProductFeature | str]:
        """Return for each term that is not plain its feature, or why it is left out.

        `columns` has the same for each plain column.
        """
        terms = [term for term in terms if not term.is_plain]
        new_products = [term.factors for term in terms if term.factors not in self._products]
        self._fit_factors({factor for factors in new_products for factor in factors}, columns)
        products = {factors: self._create_product(factors) for factors in new_products}
        _validate_column_count(
            [products.get(term.factors) or self._products[term.factors] for term in terms]
        )
        with_cells = {
            factors: feature
            for factors, feature in products.items()
            if isinstance(feature, ProductFeature) and feature.categorical_factors
        }
        fitted = self._fit_cells(list(with_cells.values()))
        self._products.update(products | dict(zip(with_cells, fitted, strict=True)))
        return {
            term: replace(feature, multiplier=float(term.multiplier))
            if isinstance(feature := self._products[term.factors], ProductFeature)
            else feature
            for term in terms
        }

    def _fit_factors(self, factors: set[Factor], columns: Mapping[str, Feature | str]) -> None:
        sources = {}
        for factor in sorted(factors - self._factors.keys(), key=str):
            if isinstance(source := columns[factor.column], str):
                self._factors[factor] = source
            else:
                sources[factor] = source
        fitter = FactorFitter(
            self.backend, self.batches, self.options.scale or "standard", self.has_intercept
        )
        for factor, encoding in fitter.fit_factors(sources).items():
            if factor.column in self.monotone_columns and not isinstance(encoding, str):
                encoding = convert_to_cumulative(encoding)
            self._factors[factor] = encoding

    def _create_product(self, factors: tuple[Factor, ...]) -> ProductFeature | str:
        """Return the feature with one cell, which is final if all of `factors` are numeric."""
        encodings = []
        for factor in factors:
            if isinstance(encoding := self._factors[factor], str):
                subject = f"{format_value(str(factor))} is left out, as " * (len(factors) > 1)
                return subject + encoding
            encodings.append(encoding)
        feature = ProductFeature(":".join(map(str, factors)), encodings, np.zeros(1, np.int64))
        if combinations.count_keys(feature.level_counts) > combinations.MAX_KEY_COUNT:
            raise ValueError(
                f"`formula`: {format_value(feature.name)} has more than "
                f"{combinations.MAX_KEY_COUNT:.2g} possible combinations, the limit"
            )
        return feature

    def _fit_cells(self, features: list[ProductFeature]) -> list[ProductFeature]:
        """Return `features` with their cells. Each is merged on one worker, as a category is."""
        backend, options = self.backend, self.options
        task_count, merge_inputs = min(len(features), backend.thread_count), []
        for worker, index in zip(cycle(backend.workers), range(task_count)):
            counter = _CellCounter(
                features[index::task_count], options.min_count, options.hash_buckets
            )
            counters = backend.broadcast_value(counter)  # it holds the factors' levels
            inputs = [(batch.worker, (counters[batch.worker], batch)) for batch in self.batches]
            counts = backend.map_tasks(_CellCounter.count_keys, inputs)
            merge_inputs.append((worker, (counters[worker], counts)))
        results = backend.run_tasks(_CellCounter.merge_counts, merge_inputs) if features else []
        return [
            replace(feature, **results[index % task_count][index // task_count])
            for index, feature in enumerate(features)
        ]


def create_missing_indicators(features: Sequence[Feature]) -> list[Feature]:
    """Return an indicator for each number that products impute, unless a term already has one."""
    imputed, indicated = dict[str, Feature](), set[str]()
    for feature in features:
        if not isinstance(feature, ProductFeature):
            indicated.add(feature.name)
            continue
        if len(feature.factors) == 1 and feature.categorical_factors:
            indicated.add(feature.input_columns[0])
        sources = [factor.source for factor in feature.numeric_factors]
        imputed |= {source.name: source for source in sources if source.has_missing_indicator}
    factors = [
        MissingIndicator(f"{name}={MISSING_LEVEL}", source)
        for name, source in imputed.items()
        if name not in indicated
    ]
    return [ProductFeature(factor.name, [factor], np.zeros(1, np.int64)) for factor in factors]


def _validate_column_count(features: Sequence[ProductFeature | str]) -> None:
    count = sum(item.column_count for item in features if isinstance(item, ProductFeature))
    if count > MAX_PRODUCT_COLUMNS:
        raise ValueError(
            f"`formula` gives each row {count:,} values of splines and interactions; "
            f"the limit is {MAX_PRODUCT_COLUMNS:,}"
        )


def _sum_by_key(keys: np.ndarray, counts: np.ndarray | None, feature: ProductFeature) -> _KeyCounts:
    codes, values = combinations.encode_keys(keys, combinations.count_keys(feature.level_counts))
    sums = np.bincount(codes, counts, len(values))
    return values[sums > 0], sums[sums > 0]
