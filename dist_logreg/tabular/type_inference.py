"""Infer whether each feature column is numeric, a date, categorical or empty.

The decision uses counts summed over all labeled rows, so it is independent of the batching.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dist_logreg._utils.messages import format_value, log_warning
from dist_logreg.distributed.backend import Backend
from dist_logreg.io import parsers
from dist_logreg.io.options import ReadOptions
from dist_logreg.tabular.encoding.classes import NO_LABEL, LabelEncoding
from dist_logreg.tabular.encoding.columns import Column, ParsedBatch, TextColumn
from dist_logreg.tabular.encoding.kinds import (
    ColumnKind,
    NumericParser,
    TypeCounts,
    detect_year_first,
    resolve_dates,
)
from dist_logreg.tabular.encoding.statistics import LevelSums, count_dates, merge_level_sums
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import ColumnGroup

# A column of mostly numbers holds codes if its other values are this varied and this frequent.
_MIN_DISTINCT_CODES, _MIN_CODE_FRACTION = 10, 0.01


@dataclass(frozen=True)
class ColumnTypes:
    """The inferred type of every feature column.

    Tasks receive this object and not `numeric_parsers` itself, because Dask searches a dict
    argument for futures, which is slow for a wide table.
    """

    numeric_parsers: dict[str, NumericParser]  # for numbers and dates
    text_columns: frozenset[str]
    empty_columns: list[str]
    boolean_columns: frozenset[str]
    # Whether a batch held only numbers in one of `text_columns`, and so discarded their text.
    requires_reread: bool


@dataclass(frozen=True)
class TypeInference:
    """Infers column types for `groups`, whose futures refer to `ParsedBatch`es."""

    backend: Backend
    groups: list[ColumnGroup]
    roles: ColumnRoles
    classes: LabelEncoding

    def infer_types(
        self, group_counts: list[np.ndarray], options: ReadOptions, default_decimal: str | None
    ) -> ColumnTypes:
        """Decide the types from `group_counts`, the result of `count_types` for each group."""
        # Reading dropped only blank labels. If other values also mean "no label", count again.
        if NO_LABEL in self.classes.codes.values():
            group_counts = [self._count_labeled_rows(group) for group in self.groups]
        counts = {
            name: TypeCounts(*row)
            for group, matrix in zip(self.groups, group_counts, strict=True)
            for name, row in zip(group.features, matrix.tolist(), strict=True)
        }
        kinds = {
            name: ColumnKind.CATEGORY if name in self.roles.categorical else counts[name].kind
            for name in counts
        }
        date_columns = [name for name in kinds if kinds[name] is ColumnKind.DATE]
        date_parsers = self._create_date_parsers(date_columns, counts, options.date_order)
        kinds |= {name: counts[name].exclude_dates().kind for name in date_columns}
        kinds |= dict.fromkeys(date_parsers, ColumnKind.DATE)
        number_counts = {name: counts[name] for name in kinds if kinds[name] is ColumnKind.NUMBER}
        kinds |= dict.fromkeys(self._find_code_columns(number_counts), ColumnKind.CATEGORY)

        number_parsers = {
            name: NumericParser(
                has_decimal_comma=(options.decimal or counts[name].decimal_mark or default_decimal)
                == ","
            )
            for name in kinds
            if kinds[name] is ColumnKind.NUMBER
        }
        text_columns = frozenset(name for name in kinds if kinds[name] is ColumnKind.CATEGORY)
        return ColumnTypes(
            numeric_parsers=number_parsers | date_parsers,
            text_columns=text_columns,
            empty_columns=[name for name in kinds if kinds[name] is ColumnKind.EMPTY],
            boolean_columns=frozenset(name for name in number_parsers if not counts[name].numbers),
            requires_reread=any(counts[name].converted_batches for name in text_columns),
        )

    def _count_labeled_rows(self, group: ColumnGroup) -> np.ndarray:
        roles = replace(self.roles, features=group.features)
        inputs = [batch.build_input(self.classes, roles) for batch in group.batches]
        return np.sum(self.backend.run_tasks(_count_labeled_types, inputs), axis=0)

    def _create_date_parsers(
        self, date_columns: list[str], counts: dict[str, TypeCounts], date_order: str | None
    ) -> dict[str, NumericParser]:
        """Return a parser for each column that holds dates.

        Abbreviated dates are ambiguous, so their columns are decided from their distinct values.
        That can remove a column from `date_columns`, or add one whose dates begin with the year.
        """
        day_month_order = None if date_order == "ymd" else date_order
        date_parsers = {
            name: NumericParser(True, day_month_order or counts[name].date_order)
            for name in date_columns
        }
        year_first_candidates = {
            name
            for name in counts
            if day_month_order is None and 2 * counts[name].year_first > counts[name].present
        }
        abbreviated = {name for name in date_columns if counts[name].abbreviated_dates}
        for name, (dates, sums) in self._gather_dates(year_first_candidates | abbreviated).items():
            row_counts, parser = sums[:, 0], date_parsers.pop(name, None)
            if name in year_first_candidates and (
                date_order or detect_year_first(dates, row_counts, name)
            ):
                parser = NumericParser(True, is_year_first=True)
            if parser and (parser := resolve_dates(dates, row_counts, parser)):
                date_parsers[name] = parser
        return date_parsers

    def _find_code_columns(self, counts: dict[str, TypeCounts]) -> list[str]:
        """Return the columns of mostly numbers that have many different non-numeric values."""
        candidates = {
            name: code_count
            for name, count in counts.items()
            if (code_count := count.present - count.numbers - count.booleans)
            >= max(_MIN_DISTINCT_CODES, _MIN_CODE_FRACTION * count.present)
        }
        names = []
        for name, samples in self._map_columns(_sample_non_numbers, candidates).items():
            if len(codes := set().union(*samples)) >= _MIN_DISTINCT_CODES:
                names.append(name)
                log_warning(
                    f"column {format_value(name)} is read as text: {candidates[name]:,} of its "
                    f"{counts[name].present:,} values are not numbers, such as "
                    f"{format_value(min(codes))}"
                )
        return names

    def _gather_dates(self, names: set[str]) -> dict[str, LevelSums]:
        """Return the distinct date strings of each column in `names`, and their row counts."""
        batch_sums = self._map_columns(count_dates, names)
        return {name: merge_level_sums(sums) for name, sums in batch_sums.items()}

    def _map_columns(
        self, function: Callable[[Column], Any], names: Container[str]
    ) -> dict[str, Any]:
        """Apply `function` to the labeled rows of each column in `names`, in every batch."""
        results: dict[str, Any] = {}
        for group in self.groups:
            if selected := [name for name in group.features if name in names]:
                name_array = np.array(selected, object)  # Dask would search a list for futures
                inputs = [
                    batch.build_input(function, self.classes, name_array) for batch in group.batches
                ]
                by_column = zip(*self.backend.run_tasks(_map_labeled_rows, inputs), strict=True)
                results |= dict(zip(selected, by_column, strict=True))
        return results


def count_types(batches: list[ParsedBatch], roles: ColumnRoles) -> np.ndarray:
    """Return the `TypeCounts` of `roles.features`, summed over `batches`, one row per feature."""
    counts = np.zeros((len(roles.features), len(TypeCounts._fields)), np.int64)
    for batch in batches:
        for index, name in enumerate(roles.features):
            if name not in roles.categorical:
                counts[index] += TypeCounts.from_column(batch.columns[name])
    return counts


def _count_labeled_types(
    batch: ParsedBatch, classes: LabelEncoding, roles: ColumnRoles
) -> np.ndarray:
    return count_types([batch.filter_rows(classes.encode_labels(batch) != NO_LABEL)], roles)


def _map_labeled_rows(
    batch: ParsedBatch,
    function: Callable[[Column], Any],
    classes: LabelEncoding,
    names: Iterable[str],
) -> list[Any]:
    is_labeled = classes.encode_labels(batch) != NO_LABEL
    return [function(batch.columns[name].filter_rows(is_labeled)) for name in names]


def _sample_non_numbers(column: Column) -> list[str]:
    """Return the first `_MIN_DISTINCT_CODES` distinct non-numeric values, in sorted order."""
    if not isinstance(column, TextColumn):
        return []
    text = column.dictionary.filter(column.count_codes() > 0)
    numbers = parsers.parse_numbers(text, allow_addresses=True).coalesced
    is_code = np.isnan(numbers) & np.isnan(parsers.parse_booleans(text)) & ~parsers.is_missing(text)
    return text.filter(is_code).unique().sort()[:_MIN_DISTINCT_CODES].to_pylist()
