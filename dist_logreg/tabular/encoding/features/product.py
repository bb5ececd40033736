"""A term of a formula: a product of factors, or one factor that is a function of a column."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_count, format_value
from dist_logreg._utils.sampling import hash_integers
from dist_logreg.io.string_index import StringIndex
from dist_logreg.tabular.encoding import combinations
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import TEXT_TYPE, ParsedBatch, prefix_strings
from dist_logreg.tabular.encoding.factors.base import (
    CategoricalFactor,
    FactorEncoding,
    NumericFactor,
)
from dist_logreg.tabular.encoding.factors.registry import deserialize_factor, serialize_factor
from dist_logreg.tabular.encoding.features.base import (
    CodedTerms,
    DataWarningCounts,
    Feature,
    TermGroup,
)
from dist_logreg.tabular.encoding.features.category import OTHER_LEVEL
from dist_logreg.tabular.encoding.features.product_sql import export_product
from dist_logreg.tabular.encoding.onnx_graph import OnnxGraph
from dist_logreg.tabular.encoding.sql.expressions import Expression
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs


@dataclass(frozen=True)
class ProductFeature(Feature):
    """Has a term for each column and each cell, with the cell varying fastest.

    The *columns* are the products of one column of each numeric factor. The *cells* are the
    combinations of the categorical factors' levels. With no factor of either kind, there is one.

    Attributes
    ----------
    keys : ndarray of int64
        The sorted keys (see `combinations`) of the combinations that have a cell of their own.
    has_other : bool
        Whether a last cell stands for the rare and the unseen combinations.
    bucket_count : int
        If positive, the keys are instead hashed into this many cells.
    multiplier : float
        A factor of every value in X.
    aliased : ndarray of int64
        The sorted indices of the terms that are left out, because other terms imply them.
    """

    factors: list[FactorEncoding]
    keys: np.ndarray
    has_other: bool = False
    bucket_count: int = 0
    multiplier: float = 1.0
    aliased: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def format_version(self) -> int:
        return max(factor.format_version for factor in self.factors)

    @property
    def numeric_factors(self) -> list[NumericFactor]:
        return [factor for factor in self.factors if isinstance(factor, NumericFactor)]

    @property
    def categorical_factors(self) -> list[CategoricalFactor]:
        return [factor for factor in self.factors if isinstance(factor, CategoricalFactor)]

    @property
    def level_counts(self) -> list[int]:
        return [factor.level_count for factor in self.categorical_factors]

    @property
    def column_count(self) -> int:
        return math.prod(len(factor.column_names) for factor in self.numeric_factors)

    @property
    def cell_count(self) -> int:
        return self.bucket_count or len(self.keys) + self.has_other

    @property
    def term_count(self) -> int:
        return self.column_count * self.cell_count - len(self.aliased)

    @property
    def entries_per_row(self) -> int:
        return min(self.column_count, self.term_count)

    @property
    def input_columns(self) -> list[str]:
        return list(dict.fromkeys(factor.source.name for factor in self.factors))

    @property
    def text_columns(self) -> list[str]:
        return [factor.source.name for factor in self.factors if factor.source.text_columns]

    @property
    def is_indicator(self) -> bool:  # type: ignore[override]
        return not self.numeric_factors and self.multiplier == 1

    @property
    def is_one_hot(self) -> bool:
        return not (self.numeric_factors or len(self.aliased))

    @property
    def one_hot_value(self) -> float:
        return self.multiplier

    @property
    def _scale(self) -> float:
        return math.prod(factor.scale for factor in self.numeric_factors) / self.multiplier

    @cached_property
    def _key_index(self) -> StringIndex:
        return StringIndex(combinations.view_as_strings(self.keys))

    def _get_kept_mask(self) -> np.ndarray:
        """Return for each column and cell whether it has a term."""
        is_kept = np.ones((self.column_count, self.cell_count), bool)
        is_kept.flat[self.aliased] = False
        return is_kept

    def get_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.term_count), np.full(self.term_count, self._scale)

    def get_term_names(self) -> pa.Array:
        digits = combinations.split_keys(self.keys, self.level_counts or [0])
        level_names = {
            factor.name: factor.get_level_names().take(levels)
            for factor, levels in zip(self.categorical_factors, digits, strict=False)
        }
        suffixes = pa.array([f"={OTHER_LEVEL}"] * self.has_other, TEXT_TYPE)
        if self.bucket_count:
            suffixes = prefix_strings("#", pa.array(np.arange(self.bucket_count)))
        names, numeric = [], self.numeric_factors
        for columns in itertools.product(*(factor.column_names for factor in numeric)):
            by_factor = {factor.name: name for factor, name in zip(numeric, columns, strict=True)}
            parts = [
                level_names[factor.name]
                if factor.name in level_names
                else pa.repeat(pa.scalar(by_factor[factor.name], TEXT_TYPE), len(self.keys))
                for factor in self.factors
            ]
            prefix = ":".join(by_factor.get(factor.name, factor.name) for factor in self.factors)
            names.append(pc.binary_join_element_wise(*parts, pa.scalar(":", TEXT_TYPE)))
            names.append(prefix_strings(prefix, suffixes))
        return pa.concat_arrays(names).filter(self._get_kept_mask().ravel())

    def with_centered_factors(self) -> Self:
        factors = [
            replace(factor, is_centered=True) if isinstance(factor, NumericFactor) else factor
            for factor in self.factors
        ]
        return replace(self, factors=factors)

    def list_margins(self) -> list[tuple[str, float]]:
        centers = {factor.name: factor.center for factor in self.numeric_factors if factor.center}
        return [
            (
                ":".join(factor.name for factor in self.factors if factor.name not in names),
                math.prod(-centers[name] for name in names),
            )
            for size in range(1, len(centers) + 1)
            for names in itertools.combinations(centers, size)
        ]

    def with_read_options(self, decimal: str | None, date_order: str | None) -> Self:
        factors = [factor.with_read_options(decimal, date_order) for factor in self.factors]
        return replace(self, factors=factors)

    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> list[TermGroup]:
        columns: Any = [float(self.multiplier)]
        if self.numeric_factors:
            columns = self._multiply_columns(batch, warning_counts, allow_missing)
        kept_masks = self._get_kept_mask()
        if not self.categorical_factors:
            return [
                column for column, [is_kept] in zip(columns, kept_masks, strict=True) if is_kept
            ]
        codes, cells = self._find_cells(batch, allow_missing)
        if (cells < 0).any() and (unseen_count := np.count_nonzero((cells < 0)[codes])):
            warning = self.name, "values not seen in training, which set no indicator"
            warning_counts[warning] += int(unseen_count)
        # The last element of the table, at index −1, serves the unseen combinations.
        tables = (np.append(np.where(mask, mask.cumsum() - 1, -1), -1) for mask in kept_masks)
        return [
            CodedTerms(term_count, codes, table[cells], values)
            for values, table in zip(columns, tables, strict=True)
            if (term_count := int(table.max()) + 1)
        ]

    def _multiply_columns(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> np.ndarray:
        factor_counts = DataWarningCounts()
        columns, *others = (
            factor.compute_columns(batch, factor_counts, allow_missing)
            for factor in self.numeric_factors
        )
        for (_, description), count in factor_counts.items():  # a factor can be in several terms
            warning_counts[self.name, description] += count
        for other in others:
            columns = (columns[:, None] * other).reshape(len(columns) * len(other), len(batch))
        if others:
            is_infinite = ~np.isfinite(columns).all(axis=0)
            problem = f"makes {format_value(self.name)} too large"
            batch.reject_rows(self.numeric_factors[0].source.name, is_infinite, problem)
        return columns if self._scale == 1 else columns / self._scale

    def _find_cells(self, batch: ParsedBatch, allow_missing: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's code, and each code's cell or −1."""
        levels = [
            factor.compute_levels(batch, allow_missing) for factor in self.categorical_factors
        ]
        codes, keys = combinations.encode_keys(
            combinations.combine_levels(levels, self.level_counts),
            combinations.count_keys(self.level_counts),
        )
        if self.bucket_count:
            return codes, (hash_integers(keys, 0) % np.uint64(self.bucket_count)).astype(np.int64)
        cells = self._key_index.find_codes(combinations.view_as_strings(keys))
        return codes, np.where(cells < 0, len(self.keys), cells) if self.has_other else cells

    def describe_encoding(self) -> tuple[str, str]:
        kind = "interaction" if len(self.factors) > 1 else self.factors[0].kind
        if self.bucket_count:
            return kind, f"hashed: {self.bucket_count:,} buckets"
        other = ", with one for rare combinations" * self.has_other
        return kind, f"formula: {format_count(self.term_count, 'term')}{other}"

    def serialize_fields(self) -> dict[str, Any]:
        return {
            "kind": "product",
            "name": self.name,
            "factors": list(map(serialize_factor, self.factors)),
            "keys": self.keys,
            "has_other": self.has_other,
            "buckets": self.bucket_count,
            "multiplier": self.multiplier,
            "is_centred": any(factor.center for factor in self.numeric_factors),
            "aliased": self.aliased,
        }

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> Self:
        factors = [
            deserialize_factor(rules.FieldReader(fields, f"{reader.path}.factors[{index}]"))
            for index, fields in enumerate(
                reader.read_field("factors", rules.match_list(rules.OBJECT))
            )
        ]
        names = {factor.name for factor in factors}
        reader.require_field(0 < len(factors) == len(names), "factors", "distinct")
        feature = cls(
            name=reader.read_field("name", rules.STRING),
            factors=factors,
            keys=reader.read_field("keys", rules.INDICES),
            has_other=reader.read_field("has_other", rules.BOOLEAN),
            bucket_count=reader.read_field("buckets", rules.COUNT),
            multiplier=reader.read_field("multiplier", rules.POSITIVE),
            aliased=reader.read_field("aliased", rules.INDICES),
        )
        counts, keys = feature.level_counts, feature.keys
        is_valid = (keys < combinations.count_keys(counts)).all() and all(
            (levels < count).all()
            for levels, count in zip(
                combinations.split_keys(keys, counts or [0]), counts, strict=False
            )
        )
        reader.require_field(is_valid, "keys", "combinations of the factors' levels")
        has_one_kind_of_cell = not (feature.bucket_count and (len(keys) or feature.has_other))
        reader.require_field(has_one_kind_of_cell, "buckets", "0 if there are keys")
        is_numeric = len(keys) == feature.cell_count == 1
        reader.require_field(counts or is_numeric, "keys", "[0] if all factors are numeric")
        in_range = (feature.aliased < feature.column_count * feature.cell_count).all()
        reader.require_field(in_range, "aliased", "indices of terms")
        is_centered = reader.read_field("is_centred", rules.BOOLEAN)
        return feature.with_centered_factors() if is_centered else feature

    @staticmethod
    def export_onnx(
        graph: OnnxGraph, features: list[tuple["ProductFeature", np.ndarray]], allow_missing: bool
    ) -> list[str]:
        return [feature._add_product(graph, coef, allow_missing) for feature, coef in features]

    def _expand_coefficients(self, coef: np.ndarray) -> np.ndarray:
        """Index unscaled `coef` by column, cell and output. An extra last cell holds zeros."""
        table = np.zeros((self.column_count, self.cell_count + 1, coef.shape[1]))
        table[:, :-1][self._get_kept_mask()] = coef / self._scale
        return table

    def _add_product(self, graph: OnnxGraph, coef: np.ndarray, allow_missing: bool) -> str:
        add_node, table = graph.add_node, self._expand_coefficients(coef)
        matrices: Any = table[:, 0]
        if self.categorical_factors:
            cells, zero_or_nan = self._add_cells(graph, allow_missing)
            matrices = add_node("Gather", table.transpose(1, 0, 2), cells)
            matrices = add_node("Add", matrices, add_node("Reshape", zero_or_nan, [-1, 1, 1]))
        columns: Any = np.ones((1, 1, 1))  # (rows, 1, columns)
        width = 1
        for factor in self.numeric_factors:
            values = add_node("Unsqueeze", factor.export_onnx(graph, allow_missing), [1])
            outer = add_node("Mul", add_node("Transpose", columns, perm=[0, 2, 1]), values)
            width *= len(factor.column_names)
            columns = add_node("Reshape", outer, [-1, 1, width])
        products = add_node("MatMul", columns, matrices)
        return add_node("Squeeze", products, [1])

    def _add_cells(self, graph: OnnxGraph, allow_missing: bool) -> tuple[str, str]:
        """Add nodes for each row's cell, and for a value that is NaN if the row is invalid."""
        if self.bucket_count:
            raise ValueError(
                f"{format_value(self.name)} is hashed, which ONNX cannot express. "
                "Train with `min_count` instead of `hash_buckets`"
            )
        keys: Any = 0
        zero_or_nan: Any = 0.0
        for factor in self.categorical_factors:
            levels, base = factor.export_onnx(graph, allow_missing), factor.level_count + 1
            keys = graph.add_node("Add", graph.add_node("Mul", keys, base), levels)
            is_invalid = graph.add_node("Equal", levels, base)
            zero_or_nan = graph.add_node("Where", is_invalid, np.nan, zero_or_nan)
        cells = graph.add_node(
            "LabelEncoder",
            keys,
            domain="ai.onnx.ml",
            keys_int64s=[*self.keys.tolist(), -1],  # the list must not be empty
            values_int64s=list(range(len(self.keys) + 1)),
            default_int64=len(self.keys),
        )
        return cells, zero_or_nan

    def export_sql(self, inputs: SqlInputs, coef: np.ndarray) -> list[Expression]:
        return export_product(self, inputs, self._expand_coefficients(coef))
