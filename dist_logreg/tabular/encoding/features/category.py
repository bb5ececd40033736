"""A categorical column, with one indicator term for each level or for each hash bucket."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_count, format_list, format_value
from dist_logreg.io.string_index import StringIndex
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import (
    TEXT_TYPE,
    DeclaredType,
    ParsedBatch,
    TextColumn,
    hash_strings,
    normalize_levels,
    prefix_strings,
)
from dist_logreg.tabular.encoding.features.base import (
    MISSING_LEVEL,
    CodedTerms,
    DataWarningCounts,
    Feature,
    TermGroup,
    reject_missing_values,
)
from dist_logreg.tabular.encoding.onnx_graph import STRING, OnnxGraph
from dist_logreg.tabular.encoding.sql import levels as sql_levels
from dist_logreg.tabular.encoding.sql.expressions import Expression, look_up_code
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs

OTHER_LEVEL = "(other)"
# ONNX Runtime's Python API converts a null in an object array with str().
_NULL_STRINGS = "None", "nan", "<NA>"
_LEVELS = rules.FieldRule(
    lambda levels: len(StringIndex(levels).first_indices) == len(levels), "distinct"
)


@dataclass(frozen=True)
class CategoryFeature(Feature):
    """One-hot encoding. A missing value is the level ""."""

    levels: pa.Array  # the levels that have a term, in term order
    reference: str | None = None  # the level that has no term
    has_other: bool = False  # whether a last term stands for the rare and the unseen levels

    is_indicator = reads_text = True
    entries_per_row = format_version = 1

    @property
    def term_count(self) -> int:
        return len(self.levels) + self.has_other

    @property
    def is_one_hot(self) -> bool:
        return self.reference is None

    supports_reference = is_one_hot

    @cached_property
    def known_levels(self) -> tuple[pa.Array, StringIndex]:
        """`levels` followed by the reference level, and their hash table."""
        levels = self.levels
        if self.reference is not None:
            levels = pa.concat_arrays([levels, pa.array([self.reference], TEXT_TYPE)])
        return levels, StringIndex(levels)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the hash table, which is quicker to rebuild than to send."""
        return {name: value for name, value in vars(self).items() if name != "known_levels"}

    def get_term_names(self) -> pa.Array:
        levels = pa.concat_arrays(
            [self.levels, pa.array([OTHER_LEVEL] * self.has_other, TEXT_TYPE)]
        )
        if pc.index(levels, MISSING_LEVEL).as_py() < 0:  # else two terms would share a name
            levels = pc.if_else(pc.equal(levels, ""), pa.scalar(MISSING_LEVEL, TEXT_TYPE), levels)
        return prefix_strings(f"{self.name}=", levels)

    def with_reference(self, level: str) -> Self:
        """Return the feature without the term of `level`. "(missing)" names the blank level."""
        level = normalize_levels(pa.array([level.strip()]))[0].as_py()
        if level == MISSING_LEVEL and pc.index(self.levels, MISSING_LEVEL).as_py() < 0:
            level = ""
        if not pc.any(is_reference := pc.equal(self.levels, level)).as_py():
            raise ValueError(
                f"column {format_value(self.name)} has no level {format_value(level)} in the "
                f"training rows. It has {format_list(self.levels[:50].to_pylist())}"
            )
        return replace(self, levels=self.levels.filter(pc.invert(is_reference)), reference=level)

    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> list[TermGroup]:
        column = _get_category_column(batch, self.name, allow_missing)
        batch_levels, (known_levels, index) = column.levels, self.known_levels
        terms = index.find_codes(batch_levels)  # the term of each of `batch_levels`, or −1 for none
        is_typed = column.declared_type in (DeclaredType.NUMBER, DeclaredType.BOOLEAN)
        if is_typed and (terms < 0).any():
            matches = _match_by_value(batch_levels, known_levels).fill_null(-1).to_numpy()
            terms = np.where(terms < 0, matches, terms)
        is_unseen = terms < 0
        terms = np.where(terms == len(self.levels), -1, terms)  # the reference level
        if self.has_other:
            terms = np.where(is_unseen, len(self.levels), terms)
        elif is_unseen.any() and (unseen_count := int(column.count_codes() @ is_unseen)):
            warning = self.name, "values not seen in training, which set no indicator"
            warning_counts[warning] += unseen_count
        return [CodedTerms(self.term_count, column.codes, terms)]

    def describe_encoding(self) -> tuple[str, str]:
        reference = "" if self.reference is None else f", against {format_value(self.reference)}"
        count, other = len(self.levels), " and one term for rare levels" * self.has_other
        return "category", f"one-hot: {format_count(count, 'level')}{other}{reference}"

    def serialize_fields(self) -> dict[str, Any]:
        return {
            "kind": "category",
            "name": self.name,
            "levels": self.levels,
            "reference": self.reference,
            "has_other": self.has_other,
            "buckets": 0,
        }

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> Self:
        levels = reader.read_field("levels", _LEVELS)
        reference = reader.read_field("reference", rules.allow_null(rules.STRING))
        reader.require_field(
            reference is None or pc.index(levels, reference).as_py() < 0,
            "reference",
            "a level with no term",
        )
        reader.read_field("buckets", rules.COUNT, 0)  # if positive, `HashedFeature` has read it
        return cls(
            name=reader.read_field("name", rules.STRING),
            levels=levels,
            reference=reference,
            has_other=reader.read_field("has_other", rules.BOOLEAN),
        )

    @staticmethod
    def export_onnx(
        graph: OnnxGraph,
        features: list[tuple["CategoryFeature", np.ndarray]],
        allow_missing: bool,
    ) -> list[str]:
        return [feature._add_lookup(graph, coef, allow_missing) for feature, coef in features]

    def _add_lookup(self, graph: OnnxGraph, coef: np.ndarray, allow_missing: bool) -> str:
        """Add nodes that map each level to its row of `coef`, or to a row of zeros or of NaN."""
        table = np.vstack([coef, np.outer([0, np.nan], np.ones(coef.shape[1]))])
        return graph.add_node("Gather", table, self.add_term_indices(graph, allow_missing))

    def add_term_indices(self, graph: OnnxGraph, allow_missing: bool) -> str:
        """Add nodes for each row's term: `term_count` for none, and one more if it is invalid."""
        zero_index, nan_index = self.term_count, self.term_count + 1
        indices = {level: index for index, level in enumerate(self.levels.to_pylist())}
        if self.reference is not None:
            indices[self.reference] = zero_index
        # As in `normalize_levels`, 3.0 is the level 3.
        indices |= {
            f"{level}.0": index
            for level, index in indices.items()
            if level.removeprefix("-").isdecimal()
        }
        unseen_index = zero_index - self.has_other
        indices[""] = indices.get("", unseen_index) if allow_missing else nan_index
        indices = dict.fromkeys(_NULL_STRINGS, indices[""]) | indices
        return graph.add_node(
            "LabelEncoder",
            graph.strip_spaces(graph.add_input(self.name, STRING)),
            domain="ai.onnx.ml",
            keys_strings=list(indices),
            values_int64s=list(indices.values()),
            default_int64=unseen_index,
        )

    def export_sql(self, inputs: SqlInputs, coef: np.ndarray) -> list[Expression]:
        if coef.shape[1] == 1:  # a second search would only lengthen the query
            return [self._look_up_sql(inputs, [*coef[:, 0], 0.0])]
        terms = self.read_sql(inputs)
        return [look_up_code(terms, dict(enumerate(column)), 0.0) for column in coef.T]

    def read_sql(self, inputs: SqlInputs) -> Expression:
        """Return each row's term: `term_count` for none, and NULL if the row is invalid."""
        return self._look_up_sql(inputs, list(range(self.term_count + 1)))

    def _look_up_sql(self, inputs: SqlInputs, results: list[Any]) -> Expression:
        """`results` has an item for each term, and a last one for the rows that set none."""
        levels = self.known_levels[0]
        level_results = [*results[: len(self.levels)], results[-1]]  # and the reference level's
        codes = dict(zip(levels.to_pylist(), level_results, strict=False))
        indices, values = _list_typed_values(levels)
        typed_codes = {
            value: level_results[index]
            for index, value in zip(indices.to_pylist(), values.to_pylist(), strict=True)
        }
        default = results[len(self.levels)]  # that of the rare levels, if they have a term
        return sql_levels.read_level(inputs, self.name, typed_codes | codes, default)


@dataclass(frozen=True)
class HashedFeature(Feature):
    """Sets the indicator at index hash(level) mod `bucket_count`, and stores no levels."""

    bucket_count: int

    is_indicator = reads_text = is_one_hot = True
    entries_per_row = format_version = 1

    @property
    def term_count(self) -> int:
        return self.bucket_count

    def get_term_names(self) -> pa.Array:
        return prefix_strings(f"{self.name}#", pa.array(np.arange(self.bucket_count)))

    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> list[TermGroup]:
        column = _get_category_column(batch, self.name, allow_missing)
        buckets = hash_strings(column.levels) % np.uint64(self.bucket_count)
        return [CodedTerms(self.bucket_count, column.codes, buckets.astype(np.int32))]

    def describe_encoding(self) -> tuple[str, str]:
        return "category", f"hashed: {self.bucket_count:,} buckets"

    def serialize_fields(self) -> dict[str, Any]:
        """The file format stores a hashed column as a category with no levels."""
        category = CategoryFeature(self.name, pa.array([], TEXT_TYPE))
        return category.serialize_fields() | {"buckets": self.bucket_count}

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> Self:
        bucket_count = reader.read_field("buckets", rules.COUNT)
        category = CategoryFeature.deserialize_fields(reader)
        reader.require_field(
            not category.term_count and category.reference is None,
            "buckets",
            "0 if there are levels",
        )
        return cls(category.name, bucket_count)

    @staticmethod
    def export_onnx(
        graph: OnnxGraph, features: list[tuple["HashedFeature", np.ndarray]], allow_missing: bool
    ) -> list[str]:
        return [features[0][0].add_term_indices(graph, allow_missing)]

    def add_term_indices(self, graph: OnnxGraph, allow_missing: bool) -> str:
        raise ValueError(
            f"column {format_value(self.name)} is hashed, which ONNX cannot express. "
            "Train with `min_count` instead of `hash_buckets`"
        )

    def export_sql(self, inputs: SqlInputs, coef: np.ndarray) -> list[Expression]:
        return [self.read_sql(inputs)]

    def read_sql(self, inputs: SqlInputs) -> Expression:
        raise ValueError(
            f"column {format_value(self.name)} is hashed, which SQL cannot express. "
            "Train with `min_count` instead of `hash_buckets`"
        )


def _get_category_column(batch: ParsedBatch, name: str, allow_missing: bool) -> TextColumn:
    """Return the text column `name`. A blank value raises `ValueError` unless `allow_missing`."""
    column = batch.get_text_column(name)
    if not allow_missing:
        reject_missing_values(batch, name, column.is_blank)
    return column


def _match_by_value(values: pa.Array, levels: pa.Array) -> pa.Array:
    """Return the index of the one level that is another notation of each typed value, or null."""
    indices, keys = _list_typed_values(levels)
    return indices.take(pc.index_in(values, keys)).cast(pa.int32())


def _list_typed_values(levels: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the indices of the levels that alone denote some typed value, and those values.

    A frame holds 7, 1.5 and True where the training file had 007, 1.50 and TRUE.
    """
    indices = pc.indices_nonzero(
        pc.match_substring_regex(levels, r"^-?(?:0\d[\d.]*|\d+\.\d*0)$|(?i)^(?:true|false)$")
    )
    keys = pc.ascii_capitalize(levels.take(indices))
    for pattern in r"^(-?)0+(\d.*)$", r"^(.*)(\.\d*[1-9])0+$", r"^(.*)()\.0+$":
        keys = pc.replace_substring_regex(keys, pattern, r"\1\2")
    codes = pc.dictionary_encode(keys).indices.to_numpy()
    is_unique = np.bincount(codes)[codes] == 1
    return indices.filter(is_unique), keys.filter(is_unique)
