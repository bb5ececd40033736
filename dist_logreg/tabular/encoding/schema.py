"""A model's schema, which encodes any batch of rows as the matrix X that the model was fitted to.

`TableSchema` concatenates its features, and knows nothing of their kinds. `LibsvmSchema` has the
same interface, for rows that are already sparse vectors.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import scipy.sparse

from dist_logreg._utils.messages import format_list, format_value
from dist_logreg.io.options import ReadOptions, SchemaHints
from dist_logreg.linalg.coded_matrix import CodedMatrix, stack_dense_terms
from dist_logreg.linalg.panels import build_slices
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import ParsedBatch, prefix_strings
from dist_logreg.tabular.encoding.features.base import DataWarningCounts, Feature, TermGroup
from dist_logreg.tabular.encoding.features.number import NumberFeature
from dist_logreg.tabular.encoding.features.product import ProductFeature
from dist_logreg.tabular.encoding.features.registry import deserialize_features, serialize_features
from dist_logreg.tabular.encoding.kinds import NumericParser, parse_required_column
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE, OnnxGraph
from dist_logreg.tabular.encoding.sql.expressions import Expression
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs

# X is dense up to this many terms for each entry; from about 2, codes are at least as fast.
# A narrow X has a higher limit: its passes are cheap anyway, and it then loads fewer kernels.
_MAX_DENSE_TERMS_PER_ENTRY, _MAX_NARROW_TERMS_PER_ENTRY, _MAX_NARROW_TERM_COUNT = 1.5, 3, 64
_MAX_UNGROUPED_COLUMNS = 60  # in the progress output


@dataclass(frozen=True)
class TableSchema:
    """The features of a model trained on a table, and the layout of that table."""

    features: list[Feature]
    label: str
    columns: list[str]  # all columns of the training table, in its order
    has_header: bool
    decimal: str | None
    offset_columns: list[str]
    missing_policy: str  # the option `missing`
    excluded_columns: dict[str, str] = field(default_factory=dict)  # the reason for each
    na_values: tuple[str, ...] = ()  # the user's own notations of a missing value

    is_libsvm: ClassVar[Literal[False]] = False

    @property
    def term_count(self) -> int:
        return sum(feature.term_count for feature in self.features)

    @property
    def input_columns(self) -> list[str]:
        """The columns that a prediction reads."""
        names = [name for feature in self.features for name in feature.input_columns]
        return list(dict.fromkeys(names + self.offset_columns))

    @property
    def text_columns(self) -> set[str]:
        """The input columns that must be read as text."""
        return {name for feature in self.features for name in feature.text_columns}

    @property
    def numeric_parsers(self) -> dict[str, NumericParser]:
        """The parser of each input column that is read as numbers or dates."""
        products = (item for item in self.features if isinstance(item, ProductFeature))
        sources = (factor.source for product in products for factor in product.factors)
        features = *self.features, *sources
        return {item.name: item.parser for item in features if isinstance(item, NumberFeature)}

    @property
    def allows_missing(self) -> bool:
        return self.missing_policy != "error"

    @property
    def is_dense(self) -> bool:
        is_narrow = (term_count := self.term_count) <= _MAX_NARROW_TERM_COUNT
        limit = _MAX_NARROW_TERMS_PER_ENTRY if is_narrow else _MAX_DENSE_TERMS_PER_ENTRY
        return term_count <= limit * _count_entries(self.features)

    @property
    def format_version(self) -> int:
        """The earliest version of the model file that can store this schema."""
        versions = [feature.format_version for feature in self.features]
        return max(*versions, 2 if self.na_values else 1)

    def get_term_names(self) -> pa.Array:
        return pa.concat_arrays([feature.get_term_names() for feature in self.features])

    def get_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each term's center and scale."""
        centers, scales = zip(*(feature.get_scaling() for feature in self.features), strict=True)
        return np.concatenate(centers), np.concatenate(scales)

    def get_one_hot_ranges(self) -> dict[range, float]:
        """Return the ranges of terms whose sum is equal in all training rows, with that sum."""
        ends = accumulate(feature.term_count for feature in self.features)
        return {
            range(end - feature.term_count, end): feature.one_hot_value
            for feature, end in zip(self.features, ends, strict=True)
            if feature.is_one_hot
        }

    def get_schema_hints(self) -> SchemaHints:
        """Return what a reader may assume about new data, which can lack the label column."""
        orders = tuple(self.columns), tuple(name for name in self.columns if name != self.label)
        names = tuple(set(self.input_columns) & set(self.columns) if self.has_header else ())
        return SchemaHints(names, orders, names, self.has_header, self.decimal)

    def with_read_options(self, options: ReadOptions) -> Self:
        """Return a schema in which `decimal` and `date_order`, if set, override training's.

        The option `na_values` extends that of training.
        """
        if not (options.decimal or options.date_order or options.na_strings):
            return self
        return replace(
            self,
            na_values=tuple(sorted({*self.na_values, *options.na_strings})),
            features=[
                feature.with_read_options(options.decimal, options.date_order)
                for feature in self.features
            ],
        )

    def describe_columns(self) -> list[tuple[str, str, str]]:
        """Return the name, kind and treatment of each column, in the training table's order."""
        descriptions: dict[str, tuple[str, str]] = (
            {feature.name: feature.describe_encoding() for feature in self.features}
            | dict.fromkeys(self.offset_columns, ("offset", "added to the logit"))
            | {name: ("left out", reason) for name, reason in self.excluded_columns.items()}
        )
        return [
            (name, *descriptions[name])
            for name in dict.fromkeys([*self.columns, *descriptions])
            if name in descriptions
        ]

    def parse_offsets(self, batch: ParsedBatch) -> np.ndarray | None:
        """Return the offsets, of shape (rows, K), or None if the model has none."""
        offsets = [parse_required_column(batch, name) for name in self.offset_columns]
        return np.column_stack(offsets) if offsets else None

    def encode_batch(
        self,
        batch: ParsedBatch,
        warning_counts: DataWarningCounts,
        feature_slice: slice = slice(None),
    ) -> Any:
        """Return the terms of `features[feature_slice]`: an array if `is_dense`, else codes."""
        feature_terms = self.encode_features(batch, warning_counts, feature_slice)
        return self.stack_terms(len(batch), feature_terms)

    def encode_features(
        self,
        batch: ParsedBatch,
        warning_counts: DataWarningCounts,
        feature_slice: slice = slice(None),
    ) -> list[list[TermGroup]]:
        return [
            feature.encode_batch(batch, warning_counts, self.allows_missing)
            for feature in self.features[feature_slice]
        ]

    def stack_terms(self, row_count: int, feature_terms: list[list[TermGroup]]) -> Any:
        groups = [group for groups in feature_terms for group in groups]
        return (stack_dense_terms if self.is_dense else CodedMatrix.from_groups)(row_count, groups)

    def serialize_members(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the JSON fields and the arrays for the model file."""
        features, arrays = serialize_features(self.features)
        return {
            "kind": "table",
            "features": features,
            "label": self.label,
            "columns": self.columns,
            "has_header": self.has_header,
            "decimal": self.decimal,
            "offset": self.offset_columns,
            "missing": self.missing_policy,
            "left_out": self.excluded_columns,
            # Readers of earlier versions reject unknown keys, so this one is written only if set.
            **({"na_values": list(self.na_values)} if self.na_values else {}),
        }, arrays

    @classmethod
    def deserialize_members(cls, reader: rules.FieldReader, arrays: Any) -> Self:
        """Read and validate what `serialize_members` returned, except the field "kind"."""
        schema = cls(
            features=deserialize_features(reader, arrays),
            label=reader.read_field("label", rules.STRING),
            columns=reader.read_field("columns", rules.match_list(rules.STRING)),
            has_header=reader.read_field("has_header", rules.FLAG),
            decimal=reader.read_field("decimal", rules.match_choice(None, ".", ",")),
            offset_columns=reader.read_field("offset", rules.match_list(rules.STRING)),
            missing_policy=reader.read_field(
                "missing", rules.match_choice("impute", "drop", "error")
            ),
            excluded_columns=reader.read_field("left_out", rules.match_mapping(rules.STRING), {}),
            na_values=tuple(reader.read_field("na_values", rules.match_list(rules.STRING), [])),
        )
        reader.require_field(
            schema.label not in schema.input_columns, "label", "neither a feature nor an offset"
        )
        return schema

    def export_onnx(self, graph: OnnxGraph, coef: np.ndarray) -> list[str]:
        """Add nodes, and return values that sum to X·coef + offset. `coef` is (terms, K)."""
        ends = np.cumsum([feature.term_count for feature in self.features])
        pairs, summands = zip(self.features, np.split(coef, ends[:-1]), strict=True), []
        for export_group, group in groupby(pairs, lambda pair: pair[0].export_onnx):
            summands += export_group(graph, list(group), self.allows_missing)
        if offsets := [graph.add_input(name, DOUBLE) for name in self.offset_columns]:
            summands.append(graph.add_node("Concat", *offsets, axis=1))
        return summands

    def export_sql(self, inputs: SqlInputs, coef: np.ndarray) -> list[list[Expression]]:
        """Return for each output the values that sum to X·coef + offset. `coef` is (terms, K)."""
        summands: list[list[Expression]] = [[] for _ in coef.T]
        slices = build_slices(feature.term_count for feature in self.features)
        for feature, span in zip(self.features, slices, strict=True):
            for values, value in zip(summands, feature.export_sql(inputs, coef[span]), strict=True):
                values.append(value)
        for values, name in zip(summands, self.offset_columns, strict=False):
            values.append(inputs.read_number(name, may_be_boolean=False, is_required=True))
        return summands


@dataclass(frozen=True)
class LibsvmSchema:
    """Maps LIBSVM feature indices to terms. `TableSchema` documents the members of both."""

    first_index: int  # 0 or 1
    last_index: int
    used_indices: np.ndarray | None = None  # the indices that have a term, if most never occur

    is_libsvm: ClassVar[Literal[True]] = True
    label: ClassVar[None] = None
    input_columns: ClassVar[list[str]] = []
    offset_columns: ClassVar[list[str]] = []
    text_columns: ClassVar[set[str]] = set()
    na_values: ClassVar[tuple[str, ...]] = ()
    allows_missing = True
    format_version = 1

    @property
    def term_count(self) -> int:
        index_count = self.last_index + 1 - self.first_index
        return index_count if self.used_indices is None else len(self.used_indices)

    def get_term_names(self) -> pa.Array:
        if (indices := self.used_indices) is None:
            indices = np.arange(self.first_index, self.last_index + 1)
        return prefix_strings("x", pa.array(indices))

    def get_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.term_count), np.ones(self.term_count)

    def get_one_hot_ranges(self) -> dict[range, float]:
        return {}

    def get_schema_hints(self) -> SchemaHints:
        return SchemaHints()

    def with_read_options(self, options: ReadOptions) -> Self:
        return self

    def describe_columns(self) -> list[tuple[str, str, str]]:
        return [(f"x{self.first_index} to x{self.last_index}", "number", "unscaled")]

    def parse_offsets(self, batch: ParsedBatch) -> None:
        """LIBSVM rows have no offsets."""

    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, feature_slice: Any = None
    ) -> Any:
        values, indices, indptr = batch.matrix.data, batch.matrix.indices, batch.matrix.indptr
        if self.first_index and not indices.all():
            row_index = int(indptr.searchsorted(indices.argmin(), side="right")) - 1
            raise ValueError(
                f"{batch.locations.format_location(row_index)}: "
                "it uses index 0, but the model's indices start at 1"
            )
        terms, is_known = indices - self.first_index, indices <= self.last_index
        if (used_indices := self.used_indices) is not None:
            terms = used_indices.searchsorted(indices).clip(max=self.term_count - 1)
            terms, is_known = terms.astype(np.int32), used_indices[terms] == indices
        if unknown_count := len(indices) - int(np.count_nonzero(is_known)):
            warning = "", "values at indices that the model has no term for, which are ignored"
            warning_counts[warning] += unknown_count
            indptr = np.concatenate([[0], is_known.cumsum()])[indptr].astype(indptr.dtype)
            values, terms = values[is_known], terms[is_known]
        return scipy.sparse.csr_array((values, terms, indptr), (len(batch), self.term_count))

    def serialize_members(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return (
            {"kind": "libsvm", "first_index": self.first_index, "last_index": self.last_index},
            {} if self.used_indices is None else {"used": self.used_indices},
        )

    @classmethod
    def deserialize_members(cls, reader: rules.FieldReader, arrays: Any) -> Self:
        first = reader.read_field("first_index", rules.COUNT)
        last = reader.read_field("last_index", rules.COUNT)
        reader.require_field(first <= min(1, last), "first_index", "0 or 1, and at most last_index")
        if (used := arrays.get("used")) is not None:
            is_sorted = used.dtype.kind in "iu" and used.ndim == 1 and (used[1:] > used[:-1]).all()
            rules.require_member(
                is_sorted and first <= used[0] and used[-1] <= last,
                "used",
                "increasing integers from first_index to last_index",
            )
        return cls(first, last, used)

    def export_onnx(self, graph: OnnxGraph, coef: np.ndarray) -> list[str]:
        return [
            graph.add_node("MatMul", graph.add_input("features", DOUBLE, self.term_count), coef)
        ]


type Schema = TableSchema | LibsvmSchema


def format_column_lines(schema: Schema) -> list[str]:
    """Return one line for each column or, for a wide table, for each kind and treatment."""
    columns = schema.describe_columns()
    if len(columns) <= _MAX_UNGROUPED_COLUMNS:
        return [
            f"  {kind:9} {format_value(name):24} {treatment}" for name, kind, treatment in columns
        ]
    groups = defaultdict(list)
    for name, kind, treatment in columns:
        groups[kind, treatment.partition(":")[0]].append(name)
    return [
        f"  {kind:9} {format_list(names, 5)}: {treatment}"
        for (kind, treatment), names in groups.items()
    ]


def _count_entries(features: list[Feature]) -> int:
    return sum(feature.entries_per_row for feature in features)
