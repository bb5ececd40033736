"""Build a text feature from the number of training rows in which each n-gram occurs.

Each thread counts its own batches, and one worker merges the counts, so that no rare n-gram
reaches the client. Counts are integers, and so the result is independent of the layout.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_logreg._utils.jit import jit_kernel
from dist_logreg.distributed.backend import Backend, group_by_thread
from dist_logreg.io.string_index import gather_slices
from dist_logreg.tabular.encoding.columns import TextColumn
from dist_logreg.tabular.encoding.features.text import TextFeature, find_buckets
from dist_logreg.tabular.encoding.text.hash_index import HashIndex
from dist_logreg.tabular.encoding.text.tokenizer import iterate_ngrams
from dist_logreg.tabular.formula.terms import Term
from dist_logreg.tabular.options import TableOptions
from dist_logreg.tabular.table import DistributedTable, LabeledBatch

MAX_VOCABULARY_SIZE = 1_000_000


@dataclass(frozen=True, repr=False)
class _NgramCounts:
    """Distinct n-grams. The arrays have one entry for each."""

    terms: pa.Array
    hashes: np.ndarray
    row_counts: np.ndarray


def build_text_feature(
    backend: Backend, table: DistributedTable, options: TableOptions, term: Term, name: str
) -> TextFeature | str:
    """Fit `term`, whose one factor is text, to `table`; or return why it has no n-grams."""
    [factor], min_count = term.factors, options.min_count
    column, ngram_length = factor.column, factor.parameter or 1
    group = next(group for group in table.column_groups if column in group.features)
    arguments = column, ngram_length, options.hash_buckets
    parts = backend.map_tasks(
        _count_batches,
        [
            (worker, (batches, *arguments))
            for worker, batches in group_by_thread(backend, group.batches)
        ],
    )
    merge_task = _merge_buckets if options.hash_buckets else _merge_ngrams
    [(vocabulary, counts)] = backend.run_tasks(merge_task, [(parts[0].worker, (parts, min_count))])
    if not counts.any():
        return f"it has no word in {min_count} rows" if min_count > 1 else "it has no words"
    idf = _compute_idf(counts, int(table.class_counts.sum()))
    return TextFeature(name, column, ngram_length, vocabulary, idf, term.multiplier)


def fit_local_column(column: TextColumn, ngram_length: int) -> TextFeature:
    """Fit a feature with no name to all the n-grams of `column`."""
    counts = _count_ngrams([column], ngram_length)
    idf = _compute_idf(counts.row_counts, len(column.codes))
    return TextFeature("", "", ngram_length, counts.terms, idf)


def _compute_idf(counts: np.ndarray, row_count: int) -> np.ndarray:
    """Return scikit-learn's smoothed inverse document frequency, or 0 for a count of 0."""
    return np.where(counts > 0, 1 + np.log((1 + row_count) / (1 + counts)), 0)


def _count_batches(
    batches: list[LabeledBatch], name: str, ngram_length: int, bucket_count: int | None
) -> _NgramCounts | np.ndarray:
    columns = [batch.parsed.get_text_column(name) for batch in batches]
    if bucket_count:
        return _count_buckets(columns, ngram_length, int(bucket_count))
    return _count_ngrams(columns, ngram_length)


def _count_ngrams(columns: list[TextColumn], ngram_length: int) -> _NgramCounts:
    index, counts, first_row, terms, hashes = HashIndex(), np.zeros((0, 2), np.int64), 0, [], []
    for column in columns:
        for ngrams in iterate_ngrams(column, ngram_length):
            codes, new_indices = index.add_hashes(ngrams.hashes)
            if index.code_count > len(counts):
                counts = np.pad(counts, ((0, index.code_count), (0, 0)))
            _add_row_counts(counts, codes, ngrams.document_indices, first_row)
            first_row += ngrams.document_count
            terms.append(
                gather_slices(ngrams.data, ngrams.starts[new_indices], ngrams.ends[new_indices])
            )
            hashes.append(ngrams.hashes[new_indices])
    row_counts = counts[: index.code_count, 0].copy()
    return _NgramCounts(pa.concat_arrays(terms), np.concatenate(hashes), row_counts)


def _merge_ngrams(parts: list[_NgramCounts], min_count: int) -> tuple[pa.Array, np.ndarray]:
    """Return the vocabulary, with the most frequent n-grams first, and their row counts."""
    hashes = np.concatenate([part.hashes for part in parts])
    codes, indices = HashIndex().add_hashes(hashes)
    counts = np.bincount(codes, np.concatenate([part.row_counts for part in parts]))
    if len(counts) > MAX_VOCABULARY_SIZE:  # equally frequent n-grams are kept or dropped together
        min_count = max(min_count, 1 + np.sort(counts)[-MAX_VOCABULARY_SIZE - 1])
    indices, counts = indices[counts >= min_count], counts[counts >= min_count]
    # Hashes break ties much faster than strings would.
    order = hashes[indices].argsort()
    order = order[(-counts[order]).argsort(kind="stable")]
    return pa.concat_arrays([part.terms for part in parts]).take(indices[order]), counts[order]


def _count_buckets(columns: list[TextColumn], ngram_length: int, bucket_count: int) -> np.ndarray:
    counts, first_row = np.zeros((bucket_count, 2), np.int64), 0
    for column in columns:
        for ngrams in iterate_ngrams(column, ngram_length):
            buckets = find_buckets(ngrams.hashes, bucket_count)
            _add_row_counts(counts, buckets, ngrams.document_indices, first_row)
            first_row += ngrams.document_count
    return counts[:, 0].copy()


def _merge_buckets(parts: list[np.ndarray], min_count: int) -> tuple[None, np.ndarray]:
    counts = np.sum(parts, axis=0)
    return None, counts * (counts >= min_count)


@jit_kernel
def _add_row_counts(
    counts: np.ndarray, codes: np.ndarray, document_indices: np.ndarray, first_row: int
) -> None:
    """`counts` holds each code's row count, and the last row in which it occurred, plus one."""
    for index, code in enumerate(codes):
        row_number = first_row + document_indices[index] + 1
        counts[code, 0] += counts[code, 1] != row_number
        counts[code, 1] = row_number
