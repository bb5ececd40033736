"""Find the classes in the values of the label column, and encode labels as class indices."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_logreg._utils.messages import format_list, format_value
from dist_logreg.io import parsers
from dist_logreg.io.labels import MAX_CLASSES
from dist_logreg.tabular.encoding.columns import (
    TEXT_TYPE,
    DeclaredType,
    ParsedBatch,
    normalize_levels,
)

NO_LABEL, INVALID_LABEL = -1, -2  # the codes of rows that have no class
_MANY_ROWS_PER_CLASS = 20  # above this mean, a class with one row is suspicious
_MAX_SMALL_CLASSES = 30  # more classes than this must average at least two rows each
# A column that holds exactly one of these pairs is binary, so it has no third class.
_BINARY_PAIRS = tuple(
    set(pair.split("/"))
    for pair in ("yes/no", "y/n", "true/false", "t/f", "0/1", "si/no", "ok/ko", "ok/ng")
)
_SALES_REGIONS = {"emea", "apac", "latam"}  # among these, NA is North America


@dataclass(frozen=True)
class LabelCounts:
    """The row count of each distinct text in the label column."""

    counts: Counter[str] = field(default_factory=Counter)
    declared_types: frozenset[DeclaredType] = frozenset()

    @staticmethod
    def from_batch(batch: ParsedBatch, name: str) -> "LabelCounts":
        column, counts = batch.get_text_column(name), Counter[str]()
        is_used = (row_counts := column.count_codes()) > 0
        _validate_class_count(name, int(np.count_nonzero(is_used)))
        texts = column.dictionary.filter(is_used).to_pylist()
        for text, count in zip(texts, row_counts[is_used].tolist(), strict=True):
            counts[text] += count
        return LabelCounts(counts, frozenset([column.declared_type] if counts else []))

    def merge_with(self, other: "LabelCounts", name: str) -> "LabelCounts":
        _validate_class_count(name, len(counts := self.counts + other.counts))
        return LabelCounts(counts, self.declared_types | other.declared_types)


def _validate_class_count(name: str, count: int) -> None:
    if count > MAX_CLASSES:
        raise ValueError(
            f"the label {format_value(name)} has more than {MAX_CLASSES:,} classes, the limit. "
            "Is it an identifier or a measurement?"
        )


@dataclass(frozen=True)
class LabelEncoding:
    """The classes of the label column, and the mapping from its texts to class indices."""

    label: str  # the column's name
    values: list[Any]  # the classes. With two, the positive class is the second
    codes: dict[str, int]  # for each text: its index in `values`, NO_LABEL or INVALID_LABEL
    notices: list[str]  # warnings for the user

    @staticmethod
    def from_counts(
        name: str, label_counts: LabelCounts, as_text: bool, is_exact: bool
    ) -> "LabelEncoding":
        """Infer boolean, integer or text classes. `is_exact` is the option `exact_labels`."""
        texts = list(label_counts.counts)
        counts = np.array(list(label_counts.counts.values()), np.int64)
        numbers, is_missing = _parse_numeric_labels(texts)
        is_text = as_text or DeclaredType.TEXT in label_counts.declared_types
        if label_counts.declared_types == {DeclaredType.BOOLEAN}:
            encoding = _build_encoding(name, {text: text == "True" for text in texts}, {}, [])
        elif not is_text and 2 * counts @ ~np.isnan(numbers) > counts @ ~is_missing:
            encoding = _build_integer_encoding(name, texts, numbers, is_missing)
        else:
            encoding = _build_text_encoding(name, label_counts.counts, is_exact)
        if suspicious_classes := _find_suspicious_classes(encoding, label_counts.counts):
            encoding.notices.append(
                "kept as classes, though they may be missing values or a footer: "
                + format_list(suspicious_classes)
            )
        if len(encoding.values) > max(_MAX_SMALL_CLASSES, counts.sum() / 2):
            raise ValueError(
                f"the label {format_value(name)} has {len(encoding.values):,} different values in "
                f"{counts.sum():,} rows. Is it an identifier or a measurement?"
            )
        return encoding

    def find_class(self, value: Any, option: str) -> int:
        """Return the index of the class that `value` names, in any notation, for `option`."""
        if (code := self.codes.get(text := str(value).strip(), NO_LABEL)) >= 0:
            return code
        key, number = _normalize_label(text), parsers.parse_numbers(pa.array([text])).first[0]
        matches = [
            index for index, name in enumerate(self.values) if _normalize_label(str(name)) == key
        ] or [index for index, name in enumerate(self.values) if name == number]
        if len(matches) != 1:
            raise ValueError(
                f"`{option}` names {format_value(value)}, "
                f"but the classes are {format_list(self.values)}"
            )
        return matches[0]

    def with_positive_class(self, value: Any) -> "LabelEncoding":
        if len(self.values) != 2:
            raise ValueError(
                f"`positive` needs two classes, but they are {format_list(self.values)}"
            )
        if self.find_class(value, "positive") == 1:
            return self
        codes = {text: code if code < 0 else 1 - code for text, code in self.codes.items()}
        return replace(self, values=self.values[::-1], codes=codes)

    def encode_labels(self, batch: ParsedBatch) -> np.ndarray:
        """Return each row's class index, or NO_LABEL."""
        indices = pc.index_in(
            batch.get_text_column(self.label).dictionary, pa.array(list(self.codes), TEXT_TYPE)
        ).fill_null(-1)
        return _expand_codes(
            batch,
            self.label,
            np.array([*self.codes.values(), NO_LABEL])[indices.to_numpy()],
            "is not an integer, as the other labels are. "
            "Correct it, or list the label in `categorical`",
        )


def encode_known_labels(
    batch: ParsedBatch, name: str, values: list[Any], is_exact: bool
) -> np.ndarray:
    """Return each row's index in `values`, a model's classes, or NO_LABEL."""
    column = batch.get_text_column(name)
    codes = (
        _match_text_labels(column.levels.to_pylist(), values, is_exact)
        if isinstance(values[0], str)
        else _match_numeric_labels(column.dictionary.to_pylist(), values)
    )
    return _expand_codes(
        batch, name, codes, f"is not one of the model's classes, {format_list(values)}"
    )


def _expand_codes(batch: ParsedBatch, name: str, codes: Any, problem: str) -> np.ndarray:
    """Map `codes`, one for each dictionary value of column `name`, to the rows."""
    labels = np.array(codes, np.int16)[batch.get_text_column(name).codes]
    batch.reject_rows(name, labels == INVALID_LABEL, problem)
    return labels


def _match_text_labels(labels: list[str], classes: list[str], is_exact: bool) -> list[int]:
    # The strictest match wins: a stored model can have both "yes" and "yes.", or "NA", as classes.
    normalizers: list[Callable[[str], str]] = (
        [str] if is_exact else [str, str.casefold, _normalize_label]
    )
    codes = {"": NO_LABEL}
    for normalize in normalizers:
        indices = {normalize(name): index for index, name in enumerate(classes)}
        codes = {
            text: indices[key] for text in labels if (key := normalize(text)) in indices
        } | codes
    if not is_exact and (unmatched := set(labels) - set(codes)):
        codes = dict.fromkeys(find_missing_labels({*classes, *unmatched}), NO_LABEL) | codes
    return [codes.get(text, INVALID_LABEL) for text in labels]


def _match_numeric_labels(labels: list[str], classes: list[Any]) -> list[int]:
    numbers, missing_mask = _parse_numeric_labels(labels)
    labels = list(map(_strip_period, labels))
    if isinstance(classes[0], bool):
        numbers = np.fmin(numbers, parsers.parse_booleans(pa.array(labels, TEXT_TYPE)))
    indices = {value: index for index, value in enumerate(classes)}
    return [
        NO_LABEL if is_missing else indices.get(_restore_precision(text, number), INVALID_LABEL)
        for text, number, is_missing in zip(labels, numbers.tolist(), missing_mask, strict=True)
    ]


def _parse_numeric_labels(labels: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each label as a number or NaN, and whether it marks a missing value."""
    stripped = pa.array(map(_strip_period, labels), TEXT_TYPE)
    return parsers.parse_numbers(stripped).coalesced, parsers.is_missing(stripped)


def _restore_precision(text: str, number: float) -> float:
    """Return an integer label as an int, because float64 rounds those beyond 2⁵³."""
    match = re.fullmatch(r"([+-]?[0-9]+)(?:\.0*)?", text)
    return int(match[1]) if match and abs(number) >= 2**53 else number


def _find_suspicious_classes(encoding: LabelEncoding, counts: Counter[str]) -> list[Any]:
    """Return the classes that resemble a missing value, or have one row among very many."""
    class_sizes = Counter[int]()
    for text, code in encoding.codes.items():
        class_sizes[code] += counts[text]
    is_marker = parsers.is_missing(pa.array(list(map(str, encoding.values)), TEXT_TYPE))
    has_many_rows = counts.total() > _MANY_ROWS_PER_CLASS * len(encoding.values)
    return [
        value
        for code, value in enumerate(encoding.values)
        if is_marker[code] or (has_many_rows and class_sizes[code] == 1)
    ]


def _build_encoding(
    name: str, class_by_text: dict[str, Any], other_codes: dict[str, int], notices: list[str]
) -> LabelEncoding:
    """Number the classes in sorted order. `other_codes` covers the texts that have no class."""
    values = sorted(
        set(class_by_text.values()),
        key=lambda value: (value.casefold(), value) if isinstance(value, str) else value,
    )
    indices = {value: index for index, value in enumerate(values)}
    codes = {text: indices[value] for text, value in class_by_text.items()}
    return LabelEncoding(name, values, other_codes | codes, notices)


def _build_integer_encoding(
    name: str, texts: list[str], numbers: np.ndarray, is_missing: np.ndarray
) -> LabelEncoding:
    is_fractional = ~np.isnan(numbers) & (np.isinf(numbers) | (numbers != np.rint(numbers)))
    if is_fractional.any():
        raise ValueError(
            f"the label {format_value(name)} holds {texts[is_fractional.argmax()]}, so it is "
            "continuous, but a classifier needs classes. If these are classes, list the label in "
            "`categorical`"
        )
    class_by_text = {
        text: int(_restore_precision(text, number))
        for text, number in zip(texts, numbers, strict=True)
        if not np.isnan(number)
    }
    other_codes = np.where(is_missing, NO_LABEL, INVALID_LABEL).tolist()
    return _build_encoding(name, class_by_text, dict(zip(texts, other_codes, strict=True)), [])


def _build_text_encoding(name: str, counts: Counter[str], is_exact: bool) -> LabelEncoding:
    missing_labels = set() if is_exact else find_missing_labels(counts)
    variants: dict[str, list[str]] = defaultdict(list)
    # A class is named by its first variant: the most frequent, preferring no trailing period.
    for text in sorted(
        counts.keys() - missing_labels,
        key=lambda text: (text != _strip_period(text), -counts[text], text),
    ):
        variants[text if is_exact else _normalize_label(text)].append(text)
    class_names = normalize_levels(pa.array([texts[0] for texts in variants.values()], TEXT_TYPE))
    class_by_text = {
        text: class_name
        for texts, class_name in zip(variants.values(), class_names.to_pylist(), strict=True)
        for text in texts
    }
    notices = [
        f"the labels {format_list(texts)} are taken as one class; "
        "`exact_labels=True` keeps them apart"
        for texts in variants.values()
        if len(texts) > 1
    ]
    if missing_labels:
        notices.append(
            f"read as missing labels: {format_list(sorted(missing_labels))}; "
            "`exact_labels=True` makes them classes"
        )
    return _build_encoding(name, class_by_text, dict.fromkeys(missing_labels, NO_LABEL), notices)


def _strip_period(label: str) -> str:
    """Remove trailing periods, unless the label has no other characters."""
    return label.rstrip(".。 ") or label


def _normalize_label(label: str) -> str:
    """Return the key that all variants of a class have in common."""
    return _strip_period(label).casefold()


def find_missing_labels(labels: Collection[str]) -> set[str]:
    """Return the `labels` that stand for a missing value, given the other labels."""
    is_marker = parsers.is_missing(pa.array(map(_strip_period, labels), pa.string()))
    markers = {label for label, flag in zip(labels, is_marker, strict=True) if flag}
    classes = {_strip_period(label) for label in labels if label not in markers}
    return {marker for marker in markers if not _is_class(_strip_period(marker), classes)}


def _is_class(marker: str, classes: set[str]) -> bool:
    """Return whether a missing-value marker is of the same family as `classes`."""
    key, class_keys = marker.casefold(), set(map(str.casefold, classes))
    if class_keys in _BINARY_PAIRS:
        return False

    def matches_majority(pattern: str) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, name)) for name in classes) > len(classes)

    match key:
        case "na" if class_keys & _SALES_REGIONS:
            return True
        case "na" | "nat":  # codes of the same length and letter case, such as EU and AS
            return matches_majority("".join("[A-Z]" if c.isupper() else "[a-z]" for c in marker))
        case "none":  # an ordinary word, except as Python writes it among uncapitalized labels
            return marker != "None" or len(class_keys) == 1 or matches_majority("[A-Z].*")
        case "-" | "--":
            return any(set(name) == {"+"} for name in classes) or len(class_keys) == 1
        case "." | "?":
            return matches_majority(r"[,;:!]")
    return False
