"""Estimate the memory that training needs, from the size of the files and a sample of rows."""

import math
from contextlib import suppress

import numpy as np

from dist_logreg.io.parsers.prefilter import find_parsable_strings
from dist_logreg.io.sampling import read_sample
from dist_logreg.io.string_index import get_string_buffers
from dist_logreg.tabular.auto.options import compute_entry_budget
from dist_logreg.tabular.encoding.columns import Column, NumericColumn, ParsedBatch, TextColumn
from dist_logreg.tabular.file_source import FileSource
from dist_logreg.tabular.formula.terms import Term
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.size_estimate import estimate_table_size

_PROCESS_BYTES = 800 << 20  # the libraries, and the buffers of the batches being parsed
_BYTES_PER_ROW_AND_FOLD = 100  # a label, a weight, and the solver's vectors
_BYTES_PER_NUMBER = 16  # a split copies the parsed values
_BYTES_PER_ENTRY = 12  # of a sparse X
_BYTES_PER_CODE = _OFFSET_BYTES = 8  # a category's code is held parsed and encoded
_BYTES_PER_LEVEL = 300  # its coefficient in the solver's vectors, and its hash table entry
# Below this rate of new values, a sample overstates the levels of a whole file many times over.
_MIN_IDENTIFIER_RATE = 0.9
_STRING_COPY_COUNT = 3  # in its batch, in the vocabulary and in the model file
_BYTES_PER_UNSAMPLED_CELL = 24
_BYTES_PER_NGRAM = 24  # its entry, and its share of the counts from which the vocabulary is chosen
_DETECTED_NGRAM_LENGTH, _MIN_FREE_TEXT_TOKENS = 2, 2
_UNSPACED_TOKEN_START = 0xE0  # in UTF-8, of a character that may be a token by itself, as in Han
_AUTO_SEARCH_BYTES = 300 << 20  # the sample, and the matrices of its candidate terms
_AUTO_ENTRIES_PER_COLUMN, _AUTO_ENTRIES_PER_PAIR = 16, 25
# The ratio is measured on a sample with zlib. Other codecs, and whole files, compress better.
_COMPRESSION_MARGIN = 2


def estimate_training_memory(
    source: FileSource, roles: ColumnRoles, fold_count: int, has_auto_features: bool
) -> float:
    """Return a conservative estimate of the peak bytes of `train` on threads, or infinity."""
    if (size := estimate_table_size(source, _COMPRESSION_MARGIN)) is None:
        return np.inf
    total_bytes: float = _PROCESS_BYTES
    row_bytes: float = _BYTES_PER_ROW_AND_FOLD * (1 + fold_count)
    if columns := _sample_columns(source, roles):
        row_bytes += sum(map(_estimate_cell_bytes, columns.values()))
        row_bytes += _BYTES_PER_NGRAM * _count_ngrams(columns, roles)
    else:
        total_bytes += _BYTES_PER_UNSAMPLED_CELL * size.cell_count
        total_bytes += _STRING_COPY_COUNT * size.text_bytes
    entry_count: float = sum(_count_term_entries(term, roles) for term in roles.terms or ())
    if has_auto_features:
        total_bytes += _AUTO_SEARCH_BYTES
        entry_count += min(
            compute_entry_budget(max(1, size.row_count)),
            _AUTO_ENTRIES_PER_COLUMN * len(roles.features)
            + _AUTO_ENTRIES_PER_PAIR * math.comb(len(roles.features), 2),
        )
    return total_bytes + size.row_count * (row_bytes + _BYTES_PER_ENTRY * entry_count)


def _sample_columns(source: FileSource, roles: ColumnRoles) -> dict[str, Column]:
    """Return the used columns of the largest file's first rows, or nothing for LIBSVM."""
    index = max(range(len(source.files)), key=lambda index: source.files[index].size or 0)
    names = list(dict.fromkeys([*roles.features, *roles.sample_columns]))
    # Training reports an invalid row, and can supply a column that one JSON file lacks.
    with suppress(ValueError):
        if not source.is_libsvm and (batch := read_sample(source.inspect_file(index), names)):
            text_columns = {*roles.categorical, *roles.text, *roles.key_columns}
            return ParsedBatch.from_batch(batch, text_columns).columns
    return {}


def _estimate_cell_bytes(column: Column) -> float:
    if isinstance(column, NumericColumn):
        return _BYTES_PER_NUMBER + 8 * bool(np.isnan(column.values).any())  # and its indicator
    # New values become rarer as rows are read, so their rate in the second half is an upper bound.
    codes, first_rows = np.unique(column.codes, return_index=True)
    middle = len(column.codes) // 2
    new_values, row_count = (
        column.dictionary.take(codes[first_rows >= middle]),
        len(column.codes) - middle,
    )
    new_bytes = _STRING_COPY_COUNT * len(get_string_buffers(new_values)[1])
    new_bytes += _OFFSET_BYTES * len(new_values)
    if len(new_values) >= _MIN_IDENTIFIER_RATE * row_count:  # dates and numbers are not levels
        new_bytes += _BYTES_PER_LEVEL * (len(new_values) - len(find_parsable_strings(new_values)))
    return _BYTES_PER_CODE + new_bytes / row_count


def _count_ngrams(columns: dict[str, Column], roles: ColumnRoles) -> float:
    """Return the mean number of n-grams in a row, for the columns that may be free text."""
    ngram_lengths = dict.fromkeys(roles.text, 0)
    for factor in (factor for term in roles.terms or () for factor in term.factors):
        if factor.function == "text":
            ngram_lengths[factor.column] += factor.parameter or 0
    ngram_count = 0.0
    for name in set(roles.features) - roles.categorical | roles.text:
        if isinstance(column := columns[name], TextColumn):
            token_count = _count_tokens(column)
            if name in ngram_lengths or token_count >= _MIN_FREE_TEXT_TOKENS:
                ngram_count += token_count * ngram_lengths.get(name, _DETECTED_NGRAM_LENGTH)
    return ngram_count


def _count_tokens(column: TextColumn) -> float:
    """Return approximately the mean number of tokens in a value."""
    offsets, data = get_string_buffers(column.dictionary)
    boundaries = np.flatnonzero((data <= ord(" ")) | (data >= _UNSPACED_TOKEN_START))
    return 1 + float(np.diff(boundaries.searchsorted(offsets))[column.codes].mean())


def _count_term_entries(term: Term, roles: ColumnRoles) -> int:
    """Return the most values that `term` adds to a row of X, apart from n-grams."""
    if term.is_plain or term.has_text:
        return 0
    bases = (
        factor
        for factor in term.factors
        if factor.function in ("poly", "bs", "ramps") or factor.column in roles.constraints.monotone
    )
    return math.prod(factor.parameter or 1 for factor in bases)
