"""The interface of a feature, which maps input columns to consecutive terms (columns of X).

To add a kind of feature, subclass `Feature` in a new module and add the class to
`registry.FEATURE_KINDS`. The schema, the model file and the exports use only this interface.
"""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dist_logreg._utils.messages import format_value
from dist_logreg.linalg.coded_matrix import CodedTerms as CodedTerms
from dist_logreg.linalg.coded_matrix import TermGroup as TermGroup
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.encoding.onnx_graph import OnnxGraph
from dist_logreg.tabular.encoding.serialization import FORMAT_VERSION, FieldReader
from dist_logreg.tabular.encoding.sql.expressions import Expression
from dist_logreg.tabular.encoding.sql.inputs import SqlInputs

# The number of values that the model has no term for, by (column name, description).
DataWarningCounts = Counter[tuple[str, str]]
MISSING_LEVEL = "(missing)"


@dataclass(frozen=True)
class Feature(ABC):
    """The fitted encoding of one column, or of several that are encoded together."""

    name: str  # unique in the schema; by default the name of the input column

    # Whether every value is 0 or 1. Such features come last in a schema.
    is_indicator: ClassVar[bool] = False
    # Whether `input_columns` must be read as text, even if they look like numbers.
    reads_text: ClassVar[bool] = False

    @property
    @abstractmethod
    def term_count(self) -> int:
        """The number of columns of X."""

    @abstractmethod
    def get_term_names(self) -> pa.Array:
        """Return `term_count` names, of type `TEXT_TYPE`."""

    @abstractmethod
    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> list[TermGroup]:
        """Return groups that cover the terms in order, of the same kinds in every batch.

        Count imputed and unknown values in `warning_counts`. A missing value raises `ValueError`
        unless `allow_missing`.
        """

    @abstractmethod
    def describe_encoding(self) -> tuple[str, str]:
        """Return the `kind` and the `treatment` that `Model.columns` shows.

        Features of a wide table are grouped by the part of the treatment before its first colon.
        """

    @abstractmethod
    def serialize_fields(self) -> dict[str, Any]:
        """Return the JSON fields for the model file, with the registered name under "kind".

        A NumPy or `TEXT_TYPE` array is stored outside the JSON. The key "levels" is reserved for
        the latter.
        """

    @classmethod
    @abstractmethod
    def deserialize_fields(cls, reader: FieldReader) -> Self:
        """Read and validate every field that `serialize_fields` wrote, except "kind"."""

    @staticmethod
    @abstractmethod
    def export_onnx(
        graph: OnnxGraph, features: list[tuple[Any, np.ndarray]], allow_missing: bool
    ) -> list[str]:
        """Add nodes to `graph`, and return the values, of shape (rows, K), to add to the logits.

        `features` holds consecutive features that share this method, so that they can share nodes,
        each with its coefficients of shape (term_count, K). An invalid row must give NaN. Raise
        `ValueError` if ONNX cannot express the encoding.
        """

    def export_sql(self, inputs: SqlInputs, coef: np.ndarray) -> list[Expression]:
        """Return the K values to add to the logits, for `coef` of shape (term_count, K).

        An invalid row must give NULL. A kind that SQL cannot express keeps this default.
        """
        raise ValueError(
            f"{format_value(self.name)} is encoded as {self.describe_encoding()[0]}, which SQL "
            "cannot express. Serve the model file instead, or train without it"
        )

    @property
    def input_columns(self) -> list[str]:
        return [self.name]

    @property
    def text_columns(self) -> list[str]:
        """Those of `input_columns` that must be read as text."""
        return self.input_columns if self.reads_text else []

    @property
    def entries_per_row(self) -> int:
        """The maximum number of nonzero terms in one row."""
        return self.term_count

    @property
    def is_one_hot(self) -> bool:
        """Whether exactly one term is nonzero in every training row, and is `one_hot_value`."""
        return False

    @property
    def one_hot_value(self) -> float:
        """If `is_one_hot`, the value of the one term that is not 0."""
        return 1.0

    @property
    def supports_reference(self) -> bool:
        """Whether `choose_reference` can remove one of the terms."""
        return False

    @property
    def format_version(self) -> int:
        """The earliest version of the model file that can store this feature."""
        return FORMAT_VERSION

    def get_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each term's center and scale, as in term = (value − center) / scale."""
        return np.zeros(self.term_count), np.ones(self.term_count)

    def list_margins(self) -> list[tuple[str, float]]:
        """Return what the terms contain apart from the values that their names state.

        Each item is a feature's name, or "" for the intercept, and a factor: term k also contains
        that multiple of the feature's term k. Multiplying out (x − 2)·z gives [("z", −2)].
        """
        return []

    def with_read_options(self, decimal: str | None, date_order: str | None) -> Self:
        """Return a feature that parses text by these options, where they are not None."""
        return self


def multiply_terms(terms: TermGroup, coef: np.ndarray, outputs: Any) -> np.ndarray:
    """Return `(coef @ terms.T)[outputs, rows]`, for `coef` of shape (n_outputs, n_terms).

    `outputs` is one index, an index for each row, or a column of indices.
    """
    if isinstance(terms, np.ndarray):
        return coef[outputs, 0] * terms
    if isinstance(terms, CodedTerms):
        table = np.where(terms.code_terms < 0, 0.0, coef[:, terms.code_terms])
        return table[outputs, terms.codes] * terms.values
    return (terms @ coef.T)[np.arange(terms.shape[0]), outputs]


def reject_missing_values(batch: ParsedBatch, name: str, is_missing: np.ndarray) -> None:
    batch.reject_rows(name, is_missing, "is missing, which `missing='error'` does not allow")
