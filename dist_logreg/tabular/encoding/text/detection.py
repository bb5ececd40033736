"""Find the columns that hold free text, and choose the length of their n-grams.

Both decisions use the column's distinct training values that have the smallest hashes. That sample
merges across batches, and depends on neither the layout nor the order of the rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg.distributed.backend import Backend
from dist_logreg.io.parsers import to_numpy
from dist_logreg.io.string_index import get_string_buffers
from dist_logreg.tabular.encoding.columns import TextColumn
from dist_logreg.tabular.encoding.text.screening import do_bigrams_help
from dist_logreg.tabular.encoding.text.tokenizer import UNSPACED_SCRIPTS, hash_terms
from dist_logreg.tabular.table import DistributedTable, LabeledBatch

_SAMPLE_SIZE, _SAMPLE_CHARACTERS = 3000, 400
_STYLE_SAMPLE_SIZE = 500
# A column is varied if almost all its rows are distinct; or if it has many distinct values, and
# either they or the values that occur once make up the given fraction of its rows.
_ALMOST_ALL, _MIN_DISTINCT_COUNT, _MIN_DISTINCT_FRACTION, _MIN_SINGLE_FRACTION = 0.8, 100, 0.4, 0.1
# Fewer dictionary values per row than this exclude all three, with a margin for sampling error.
_MIN_DICTIONARY_FRACTION = _MIN_SINGLE_FRACTION / 2
# Mean counts of words in a value. Names are capitalized, and addresses are short.
_MIN_UNCAPITALIZED_WORDS, _MIN_WORDS, _MAX_ADDRESS_WORDS = 2.8, 5.5, 14
_CHARACTERS_PER_WORD = 2  # in an unspaced script
_MIN_ADDRESS_FRACTION, _MIN_UNSPACED_FRACTION = 0.6, 0.2
# A run between spaces of two or more characters, none of them typical of a code or a path.
_WORD_PATTERN = r"^\PL?\pL[^\pN/\\@=_]+$"
# An address in any case, or the name of a Chinese or Japanese organization.
_STREET_PATTERN = (
    r"(?i)\d.* (?:st|street|rd|road|ave|avenue|lane|ln|drive|dr|blvd|rue|calle|apt|suite)\b"
    r"|[省市区區县縣県都].*[区區县縣市镇鎮乡路街道町村号號]|[路街道巷弄]\d+[号號]"
    r"|(?:公司|大学|大學|学院|医院|银行)$|株式会社"
)
# A house number at the start or before a comma, or a postcode. They mark a capitalized address.
_NUMBER_PATTERN = r"^#?\d+\pL?[ ,/-]|\d\pL?,|\b\d{5,6}\b|\b\d[A-Z][A-Z\d]\b"


class _WordCounts(NamedTuple):
    """The mean numbers of words in a value."""

    total: float
    capitalized: float
    unspaced: float


@dataclass(frozen=True, repr=False)
class _ValueSample:
    """Distinct non-blank values, in order of their hashes. The arrays have one entry for each."""

    prefixes: pa.Array
    hashes: np.ndarray
    row_counts: np.ndarray
    labels: np.ndarray  # the lowest class index among the value's rows
    total_count: int  # of all the non-blank rows, sampled or not


def find_ngram_lengths(
    backend: Backend, table: DistributedTable, names: set[str]
) -> dict[str, int]:
    """Return the n-gram length for each of the string columns `names` that holds free text."""
    merge_inputs, candidates = [], list[str]()
    for group in table.column_groups:
        if not (group_names := [name for name in group.features if name in names]):
            continue
        # This test is quick, and no column that fails it could pass the others.
        summaries = backend.summarize_values(
            _summarize_columns, group.batches, np.array(group_names, object)
        )
        phrase_counts, value_counts, row_counts = np.sum(summaries, axis=0).T
        may_be_varied = value_counts >= _MIN_DICTIONARY_FRACTION * row_counts
        for index in np.flatnonzero((phrase_counts > 0) & may_be_varied):
            inputs = [batch.build_input(group_names[index]) for batch in group.batches]
            worker = backend.workers[len(candidates) % len(backend.workers)]
            merge_inputs.append((worker, (backend.map_tasks(_sample_batch, inputs),)))
            candidates.append(group_names[index])
    ngram_lengths = backend.run_tasks(_choose_ngram_length, merge_inputs)
    return {name: length for name, length in zip(candidates, ngram_lengths, strict=True) if length}


def _summarize_columns(batch: LabeledBatch, names: np.ndarray) -> list[tuple[bool, int, int]]:
    """Return for each column whether it has phrases, its dictionary size and its non-blank rows."""
    summaries = []
    for column in map(batch.parsed.get_text_column, names):
        has_blanks = pc.any(pc.equal(column.dictionary, "")).as_py()
        row_count = len(column.codes) - (np.count_nonzero(column.is_blank) if has_blanks else 0)
        summaries.append((_has_phrases(column), len(column.dictionary), int(row_count)))
    return summaries


def _has_phrases(column: TextColumn) -> bool:
    """Return whether `column` has whitespace or non-ASCII text, which is negative as int8."""
    if column.category_indices is not None:  # the source declares it to be categorical
        return False
    return int(get_string_buffers(column.dictionary)[1].view(np.int8).min(initial=127)) <= ord(" ")


def _sample_batch(batch: LabeledBatch, name: str) -> _ValueSample:
    column = batch.parsed.get_text_column(name)
    labels = np.full(len(column.dictionary), np.iinfo(np.int64).max)
    np.minimum.at(labels, column.codes, batch.labels.astype(np.int64))
    counts = column.count_codes() * to_numpy(pc.not_equal(column.dictionary, ""))
    sample = _ValueSample(
        column.dictionary, hash_terms(column.dictionary), counts, labels, int(counts.sum())
    )
    return _select_smallest(sample)


def _select_smallest(sample: _ValueSample) -> _ValueSample:
    """Merge equal values, drop those with no rows, and keep the `_SAMPLE_SIZE` smallest hashes."""
    indices = np.flatnonzero(sample.row_counts)
    indices = indices[sample.hashes[indices].argsort()]
    starts = np.flatnonzero(np.diff(sample.hashes[indices], prepend=np.uint64(0)))
    counts = np.add.reduceat(sample.row_counts[indices], starts)[:_SAMPLE_SIZE]
    labels = np.minimum.reduceat(sample.labels[indices], starts)[:_SAMPLE_SIZE]
    indices = indices[starts[:_SAMPLE_SIZE]]
    prefixes = pc.utf8_slice_codeunits(sample.prefixes.take(indices), 0, _SAMPLE_CHARACTERS)
    return _ValueSample(prefixes, sample.hashes[indices], counts, labels, sample.total_count)


def _choose_ngram_length(samples: list[_ValueSample]) -> int:
    """Return 1 or 2, or 0 if the column does not hold free text."""
    sample = _select_smallest(
        _ValueSample(
            pa.concat_arrays([part.prefixes for part in samples]),
            np.concatenate([part.hashes for part in samples]),
            np.concatenate([part.row_counts for part in samples]),
            np.concatenate([part.labels for part in samples]),
            sum(part.total_count for part in samples),
        )
    )
    if not _is_varied(sample):
        return 0
    values = sample.prefixes[:_STYLE_SAMPLE_SIZE]
    counts = _count_words(values)
    if not _is_prose(values, counts):
        return 0
    is_unspaced = counts.unspaced > _MIN_UNSPACED_FRACTION * counts.total
    return 2 if is_unspaced or do_bigrams_help(sample.prefixes, sample.labels) else 1


def _count_words(values: pa.Array) -> _WordCounts:
    unspaced = pc.replace_substring_regex(values, f"[^{UNSPACED_SCRIPTS}]+", "")
    unspaced_count = pc.mean(pc.utf8_length(unspaced)).as_py() / _CHARACTERS_PER_WORD
    spaced = pc.replace_substring_regex(values, f"[{UNSPACED_SCRIPTS}]+", " ")
    runs = pc.utf8_split_whitespace(spaced).flatten()
    words = runs.filter(pc.match_substring_regex(runs, _WORD_PATTERN))
    spaced_count = len(words) / len(values)
    capitalized_count = spaced_count * _compute_match_fraction(words, r"^\PL?\p{Lu}")
    return _WordCounts(spaced_count + unspaced_count, capitalized_count, unspaced_count)


def _is_prose(values: pa.Array, counts: _WordCounts) -> bool:
    if counts.total > _MAX_ADDRESS_WORDS:
        return True
    if _compute_match_fraction(values, _STREET_PATTERN) >= _MIN_ADDRESS_FRACTION:
        return False
    return counts.total - counts.capitalized >= _MIN_UNCAPITALIZED_WORDS or (
        counts.total >= _MIN_WORDS
        and _compute_match_fraction(values, _NUMBER_PATTERN) < _MIN_ADDRESS_FRACTION
    )


def _is_varied(sample: _ValueSample) -> bool:
    """Return whether many new rows would have a value that no training row has."""
    if len(sample.hashes) < 2:
        return False
    is_complete = len(sample.hashes) < _SAMPLE_SIZE
    sampled_fraction = 1 if is_complete else float(sample.hashes[-1]) / 2**64
    expected_count = sampled_fraction * sample.total_count
    distinct_fraction = len(sample.hashes) / expected_count
    single_fraction = int(np.count_nonzero(sample.row_counts == 1)) / expected_count
    return distinct_fraction >= _ALMOST_ALL or (
        len(sample.hashes) >= _MIN_DISTINCT_COUNT
        and (distinct_fraction >= _MIN_DISTINCT_FRACTION or single_fraction >= _MIN_SINGLE_FRACTION)
    )


def _compute_match_fraction(values: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(values, pattern)).as_py() or 0)
