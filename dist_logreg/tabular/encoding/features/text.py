"""A column of free text, as the TF-IDF of its n-grams, in rows of unit length."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import scipy.sparse

from dist_logreg._utils.jit import as_read_only, jit_kernel
from dist_logreg._utils.messages import format_count, format_value
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import ParsedBatch, TextColumn, prefix_strings
from dist_logreg.tabular.encoding.features.base import (
    DataWarningCounts,
    Feature,
    TermGroup,
    reject_missing_values,
)
from dist_logreg.tabular.encoding.text.hash_index import HashIndex
from dist_logreg.tabular.encoding.text.tokenizer import hash_terms, iterate_ngrams
from dist_logreg.tabular.formula.terms import FUNCTIONS, Parameter

_MAX_IDF = 50  # 1 + log(2⁶⁴) is less
_NGRAM_LENGTHS = cast(Parameter, FUNCTIONS["text"]).valid_range
_NGRAM_LENGTH = rules.FieldRule(
    lambda value: type(value) is int and value in _NGRAM_LENGTHS,
    f"an integer from 1 to {_NGRAM_LENGTHS[-1]}",
)
_IDF = rules.FieldRule(
    lambda idf: (
        isinstance(idf, np.ndarray)
        and (idf.dtype, idf.ndim) == (np.float64, 1)
        and idf.any()
        and ((idf == 0) | ((idf >= 1) & (idf <= _MAX_IDF))).all()
    ),
    f"a float64 vector of numbers from 1 to {_MAX_IDF}, or 0 for an unused term",
)
_VOCABULARY = rules.FieldRule(
    lambda terms: isinstance(terms, pa.Array) and _index_terms(terms).code_count == len(terms),
    "distinct strings",
)


@dataclass(frozen=True)
class TextFeature(Feature):
    """A term is an n-gram of `vocabulary` or, if that is None, a hash bucket of n-grams."""

    column: str
    ngram_length: int  # the most tokens in an n-gram
    vocabulary: pa.Array | None
    idf: np.ndarray  # each term's inverse document frequency; 0 for a bucket that is ignored
    multiplier: float = 1.0  # the length of a row

    reads_text = True
    format_version = 2
    entries_per_row = 1  # the maximum is far higher, but X must stay sparse

    @property
    def input_columns(self) -> list[str]:
        return [self.column]

    @property
    def term_count(self) -> int:
        return len(self.idf)

    @cached_property
    def _term_index(self) -> HashIndex | None:
        return None if self.vocabulary is None else _index_terms(self.vocabulary)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the hash table, which is larger than the vocabulary and quick to rebuild."""
        return {name: value for name, value in vars(self).items() if name != "_term_index"}

    def get_term_names(self) -> pa.Array:
        if self.vocabulary is None:
            return prefix_strings(f"{self.name}#", pa.array(np.arange(self.term_count)))
        return prefix_strings(f"{self.name}=", self.vocabulary)

    def get_scaling(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self.term_count), np.full(self.term_count, 1 / self.multiplier)

    def encode_batch(
        self, batch: ParsedBatch, warning_counts: DataWarningCounts, allow_missing: bool
    ) -> list[TermGroup]:
        column = batch.get_text_column(self.column)
        if not allow_missing:
            reject_missing_values(batch, self.column, column.is_blank)
        matrix = self.encode_column(column)
        # Almost every document has some new n-gram, so only a row with no known one is reported.
        if count := np.count_nonzero((np.diff(matrix.indptr) == 0) & ~column.is_blank):
            warning_counts[self.column, "values with no word that was seen in training"] += int(
                count
            )
        return [matrix]

    def encode_column(self, column: TextColumn) -> scipy.sparse.csr_array:
        """Return the terms of all rows, with sorted indices."""
        chunks, index = [], self._term_index
        for ngrams in iterate_ngrams(column, self.ngram_length):
            hashes = ngrams.hashes
            terms = index.find_codes(hashes) if index else find_buckets(hashes, self.term_count)
            keys = _pack_keys(ngrams.document_indices, terms)
            keys.sort()  # NumPy's vectorized sort is several times faster than numba's
            chunks.append(
                _compute_rows(keys, ngrams.document_count, as_read_only(self.idf), self.multiplier)
            )
        values, indices, row_sizes = map(np.concatenate, zip(*chunks, strict=True))
        indptr = np.zeros(len(row_sizes) + 1, scipy.sparse.get_index_dtype(maxval=len(values)))
        np.cumsum(row_sizes, out=indptr[1:])
        return scipy.sparse.csr_array((values, indices, indptr), (len(row_sizes), self.term_count))

    def describe_encoding(self) -> tuple[str, str]:
        unit = "hash bucket" if self.vocabulary is None else "term"
        ngrams = "words" if self.ngram_length == 1 else f"1- to {self.ngram_length}-grams"
        return "text", f"TF-IDF of {ngrams}: {format_count(self.term_count, unit)}"

    def serialize_fields(self) -> dict[str, Any]:
        return {
            "kind": "text",
            "name": self.name,
            "column": self.column,
            "ngrams": self.ngram_length,
            "vocabulary": self.vocabulary,
            "idf": self.idf,
            "multiplier": self.multiplier,
        }

    @classmethod
    def deserialize_fields(cls, reader: rules.FieldReader) -> Self:
        vocabulary = reader.read_field("vocabulary", rules.allow_null(_VOCABULARY))
        idf = reader.read_field("idf", _IDF)
        reader.require_field(
            vocabulary is None or len(vocabulary) == len(idf), "idf", "as long as the vocabulary"
        )
        return cls(
            name=reader.read_field("name", rules.STRING),
            column=reader.read_field("column", rules.STRING),
            ngram_length=reader.read_field("ngrams", _NGRAM_LENGTH),
            vocabulary=vocabulary,
            idf=idf,
            multiplier=float(reader.read_field("multiplier", rules.POSITIVE)),
        )

    @staticmethod
    def export_onnx(
        graph: object, features: list[tuple["TextFeature", np.ndarray]], allow_missing: bool
    ) -> list[str]:
        raise ValueError(
            f"column {format_value(features[0][0].column)} is encoded as free text, and ONNX has "
            "no standard tokenizer for it. Serve the model file instead, or exclude it with `drop`"
        )


def find_buckets(hashes: np.ndarray, bucket_count: int) -> np.ndarray:
    """Scale the high half of each hash to the buckets, which is faster than a division."""
    return ((hashes >> 32) * np.uint64(bucket_count) >> 32).astype(np.int32)


def _index_terms(terms: pa.Array) -> HashIndex:
    index = HashIndex()
    index.add_hashes(hash_terms(terms))
    return index


@jit_kernel
def _pack_keys(document_indices: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return document index × 2³² + term, for the `terms` that are not −1."""
    keys, size = np.empty(len(terms), np.int64), 0
    for index, term in enumerate(terms):
        keys[size] = np.int64(document_indices[index]) << 32 | term
        size += term >= 0
    return keys[:size]


@jit_kernel
def _compute_rows(
    keys: np.ndarray, row_count: int, idf: np.ndarray, multiplier: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return CSR's data and indices, and each row's size, from the sorted `keys`."""
    values, indices = np.empty(len(keys)), np.empty(len(keys), np.int32)
    row_sizes, position, size = np.zeros(row_count, np.int32), 0, 0
    for row in range(row_count):
        start, squared_norm = size, 0.0
        while position < len(keys) and keys[position] >> 32 == row:
            key, count = keys[position], 0
            while position < len(keys) and keys[position] == key:
                position, count = position + 1, count + 1
            term = key & 0xFFFFFFFF
            value = count * idf[term]
            values[size], indices[size] = value, term
            squared_norm += value * value
            size += value != 0
        factor = multiplier / np.sqrt(squared_norm)
        for entry in range(start, size):
            values[entry] *= factor
        row_sizes[row] = size - start
    return values[:size], indices[:size], row_sizes
