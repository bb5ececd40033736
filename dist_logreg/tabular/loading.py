"""Load a data source into the workers' memory as a `DistributedTable`.

Loading has three steps. The workers parse the input and summarize each batch. The client
infers the classes and the column types from the summaries (see `type_inference`). The workers
then cast each column to its type. Only summaries are sent to the client.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np

from dist_logreg._utils.messages import format_count, format_value, log_warning
from dist_logreg._utils.thread_pool import split_evenly
from dist_logreg.distributed.backend import Backend, TaskInput
from dist_logreg.io.batches import InputSplit, RowLocations, read_splits
from dist_logreg.io.missing_values import mask_na_values
from dist_logreg.io.options import ReadOptions
from dist_logreg.io.trials import SuccessSummary
from dist_logreg.tabular.data_source import DataSource
from dist_logreg.tabular.encoding.classes import NO_LABEL, LabelCounts, LabelEncoding
from dist_logreg.tabular.encoding.columns import (
    NumericColumn,
    ParsedBatch,
    TextColumn,
    hash_strings,
)
from dist_logreg.tabular.encoding.features.base import reject_missing_values
from dist_logreg.tabular.encoding.kinds import (
    NumericParser,
    parse_required_column,
    parse_row_weights,
)
from dist_logreg.tabular.options import TableOptions
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.successes import SuccessEncoding, label_trials, parse_successes
from dist_logreg.tabular.table import ColumnGroup, DistributedTable, LabeledBatch
from dist_logreg.tabular.type_inference import ColumnTypes, TypeInference, count_types

_FEATURE_ADVICE = (
    ", as the column's other values are. Correct it, or list the column in `categorical` or `drop`"
)


@dataclass(frozen=True)
class ReadSummary:
    """Statistics of consecutive batches of one column group."""

    row_counts: list[int]  # by batch
    type_counts: np.ndarray  # see `count_types`
    label_counts: LabelCounts
    blank_label_count: int = 0
    footers: tuple[RowLocations, ...] = ()
    successes: SuccessSummary = field(default_factory=SuccessSummary)  # of a label with `trials`
    trials: SuccessSummary = field(default_factory=SuccessSummary)

    @classmethod
    def from_batches(cls, batches: list[ParsedBatch], roles: ColumnRoles) -> Self:
        labels, successes, trials = LabelCounts(), SuccessSummary(), SuccessSummary()
        for batch in batches:
            if roles.trials:
                successes += SuccessSummary.from_values(batch.get_values(roles.label))
                values = NumericParser().parse_column(batch, roles.trials)
                trials += SuccessSummary.from_values(np.nan_to_num(values))
            else:
                labels = labels.merge_with(LabelCounts.from_batch(batch, roles.label), roles.label)
        row_counts = list(map(len, batches))
        type_counts = count_types(batches, roles)
        return cls(row_counts, type_counts, labels, successes=successes, trials=trials)

    def merge_with(self, other: Self, label: str) -> Self:
        return type(self)(
            self.row_counts + other.row_counts,
            self.type_counts + other.type_counts,
            self.label_counts.merge_with(other.label_counts, label),
            self.blank_label_count + other.blank_label_count,
            self.footers + other.footers,
            self.successes + other.successes,
            self.trials + other.trials,
        )


@dataclass(frozen=True)
class TableLoader:
    """Loads the columns that `roles` names from `source`, which must be open on `backend`."""

    backend: Backend
    source: DataSource
    roles: ColumnRoles
    options: TableOptions
    read_options: ReadOptions
    report_row_count: Callable[[int], None]

    def load_table(self, grid_shape: tuple[int, int]) -> DistributedTable:
        """Load the table, in one column group per grid column if the source is columnar."""
        # `missing="drop"` removes a row from every column, so it needs all columns in one task.
        # So does an interaction.
        needs_rows = self.options.missing == "drop" or self.roles.terms or self.options.features
        can_split_columns = self.source.is_columnar and not needs_rows
        group_count = min(grid_shape[1], len(self.roles.features)) if can_split_columns else 1
        grid_shape = grid_shape[0], group_count
        groups, summaries = self._read_groups(grid_shape, self.roles.categorical)
        if any(summary.row_counts != summaries[0].row_counts for summary in summaries):
            return self.load_table((1, 1))  # the groups' batches are not aligned

        if footers := summaries[0].footers:
            log_warning(
                f"skipped {format_count(sum(map(len, footers)), 'footer line')}, "
                f"from {footers[0].format_location(0)}"
            )
        if not sum(summaries[0].row_counts):
            qualifier = " with a label" if summaries[0].blank_label_count else ""
            raise ValueError(f"{self.source.headers[0].source_name} has no rows{qualifier}")
        classes = self._infer_classes(summaries[0])
        self._warn_of_total_row(summaries[0])
        types = self._infer_types(groups, summaries, classes)
        if types.requires_reread:
            del groups  # free the first copy before reading the second
            groups, _ = self._read_groups(grid_shape, types.text_columns)

        return self._cast_groups(groups, classes, types, summaries[0].blank_label_count)

    def _read_groups(
        self, grid_shape: tuple[int, int], text_columns: frozenset[str]
    ) -> tuple[list[ColumnGroup], list[ReadSummary]]:
        """Parse the source into groups of `ParsedBatch`es, keeping `text_columns` as text."""
        features, group_count = self.roles.features, grid_shape[1]
        group_roles = [
            replace(self.roles, features=features[columns], categorical=text_columns, terms=None)
            for columns in split_evenly(len(features), group_count)
        ]
        groups = [ColumnGroup(roles.features, []) for roles in group_roles]
        summaries = [ReadSummary.from_batches([], roles) for roles in group_roles]
        # The groups' tasks are interleaved, so that all workers are busy from the start.
        plans = (self._plan_group(roles, i, grid_shape) for i, roles in enumerate(group_roles))
        inputs = chain.from_iterable(zip(*plans, strict=True))
        results = self.backend.stream_results(_parse_splits, inputs)
        for task_index, (batches, summary) in enumerate(results):
            group_index = task_index % group_count
            groups[group_index].batches.extend(
                self.backend.select_items([batches], index)[0]
                for index in range(len(summary.row_counts))
            )
            summaries[group_index] = summaries[group_index].merge_with(summary, self.roles.label)
            self.report_row_count(sum(summaries[0].row_counts))
        self.source.validate_unchanged()
        return groups, summaries

    def _plan_group(
        self, roles: ColumnRoles, group_index: int, grid_shape: tuple[int, int]
    ) -> Iterator[TaskInput]:
        """Yield the read tasks of one column group, for the workers in its column of the grid."""
        (grid_rows, group_count), workers = grid_shape, self.backend.workers
        if group_count > 1:
            cells = range(group_index, grid_rows * group_count, group_count)
            workers = [workers[cell % len(workers)] for cell in cells]
        selected_columns = list(dict.fromkeys([*roles.features, *roles.sample_columns]))
        for worker, arguments in self.source.plan_tasks(selected_columns, workers):
            yield worker, (*arguments, roles, self.read_options.na_strings)

    def _infer_classes(self, summary: ReadSummary) -> LabelEncoding:
        label, positive = self.roles.label, self.options.positive
        if self.roles.trials:
            is_proportion = summary.successes.detect_proportions(f"the label {format_value(label)}")
            return SuccessEncoding(label, [0, 1], {}, [], is_proportion)
        classes = LabelEncoding.from_counts(
            label, summary.label_counts, label in self.roles.categorical, self.options.exact_labels
        )
        return classes if positive is None else classes.with_positive_class(positive)

    def _warn_of_total_row(self, summary: ReadSummary) -> None:
        """With `trials`, a spreadsheet's row of totals is valid, and would double the data."""
        successes, trials = summary.successes, summary.trials
        is_total = trials.has_total and (successes.has_total or successes.has_fractions)
        if is_total and sum(summary.row_counts) > 3:
            log_warning(
                f"one row has {trials.maximum:,.0f} `trials`, the sum of all the other rows. "
                "If it is a row of totals, remove it"
            )

    def _infer_types(
        self, groups: list[ColumnGroup], summaries: list[ReadSummary], classes: LabelEncoding
    ) -> ColumnTypes:
        return TypeInference(self.backend, groups, self.roles, classes).infer_types(
            [summary.type_counts for summary in summaries], self.read_options, self.source.decimal
        )

    def _cast_groups(
        self,
        groups: list[ColumnGroup],
        classes: LabelEncoding,
        types: ColumnTypes,
        blank_label_count: int,
    ) -> DistributedTable:
        """Convert the `ParsedBatch`es of `groups` to `LabeledBatch`es, and release the former."""
        cast_groups, empty_columns = [], set(types.empty_columns)
        for group in groups:
            features = [name for name in group.features if name not in empty_columns]
            roles = replace(self.roles, features=features, terms=None)
            arguments = roles, classes, types, self.options.missing
            batches, counts = self.backend.map_pairs(
                _cast_batch, [batch.build_input(*arguments) for batch in group.batches]
            )
            group.batches.clear()
            cast_groups.append(ColumnGroup(features, batches))
        # Every group has the same rows, so the counts of the last one apply to all.
        class_counts, unlabeled_counts, incomplete_counts = zip(*counts, strict=True)
        return DistributedTable(
            column_groups=cast_groups,
            classes=classes,
            class_counts=np.array(class_counts),
            numeric_parsers=types.numeric_parsers,
            empty_columns=types.empty_columns,
            boolean_columns=types.boolean_columns,
            unlabeled_count=blank_label_count + sum(unlabeled_counts),
            incomplete_count=sum(incomplete_counts),
        )


def _parse_splits(
    splits: Iterable[InputSplit], roles: ColumnRoles, na_values: Sequence[str]
) -> tuple[list[ParsedBatch], ReadSummary]:
    text_columns = {*roles.categorical, *roles.key_columns, "" if roles.trials else roles.label}
    batches, blank_count, footers = [], 0, []
    for input_batch in read_splits(splits):
        batch = ParsedBatch.from_batch(mask_na_values(input_batch, na_values), text_columns)
        # Rows with a blank label are dropped first, so that a footer cannot affect column types.
        if roles.trials:
            batches.append(parse_successes(batch, roles.label))
        else:
            batches.append(batch.filter_rows(~batch.get_text_column(roles.label).is_blank))
        blank_count += len(batch) - len(batches[-1])
        footers += [input_batch.footer] if len(input_batch.footer) else []
    summary = ReadSummary.from_batches(batches, roles)
    return batches, replace(summary, blank_label_count=blank_count, footers=tuple(footers))


def _cast_batch(
    batch: ParsedBatch, roles: ColumnRoles, classes: LabelEncoding, types: ColumnTypes, missing: str
) -> tuple[LabeledBatch, tuple[np.ndarray, int, int]]:
    """Return the cast batch, and its counts of rows by class, unlabeled and incomplete."""
    labels = classes.encode_labels(batch)
    labeled = LabeledBatch(batch, labels).filter_rows(labels != NO_LABEL)
    batch, columns = labeled.parsed, {}
    # A formula can use the trials, which then keep the type of that feature.
    names = roles.weight, *roles.offset, roles.trials
    required_columns = [name for name in names if name and name not in roles.features]
    is_incomplete = np.zeros(len(batch), bool)
    for name in *roles.features, *required_columns:
        column, is_required = batch.columns[name], name in required_columns
        if parser := NumericParser() if is_required else types.numeric_parsers.get(name):
            advice = "" if is_required or name == roles.time else _FEATURE_ADVICE
            values = parser.parse_column(batch, name, advice)
            column = NumericColumn(
                values, parser.is_date, column.zone_offsets if parser.is_date else None
            )
        if missing != "impute":
            is_incomplete |= (
                column.is_blank if isinstance(column, TextColumn) else np.isnan(column.values)
            )
            if missing == "error":
                reject_missing_values(batch, name, is_incomplete)
        columns[name] = column
    if roles.cluster_by:
        identifiers = batch.get_text_column(roles.cluster_by)
        is_incomplete |= identifiers.is_blank & (missing == "drop")
        problem = "is missing, and `cluster_by` is not imputed"
        batch.reject_rows(roles.cluster_by, identifiers.is_blank & ~is_incomplete, problem)
        keys = hash_strings(identifiers.levels).view(np.int64)
        labeled = replace(labeled, clusters=keys[identifiers.codes])
    for name in *roles.key_columns, *([roles.label] if roles.trials else []):
        columns.setdefault(name, batch.columns[name])
    complete = replace(labeled, parsed=replace(batch, columns=columns)).filter_rows(~is_incomplete)
    if roles.trials and isinstance(classes, SuccessEncoding):
        counted = label_trials(complete.parsed, roles.label, roles.trials, classes.is_proportion)
        complete = replace(counted, clusters=complete.clusters)

    # These calls raise for a negative weight, and for a missing weight or offset.
    parse_row_weights(complete.parsed, roles.weight)
    for name in roles.offset:
        parse_required_column(complete.parsed, name)
    class_counts = np.bincount(complete.labels, minlength=len(classes.values))
    return complete, (class_counts, len(labels) - len(batch), int(is_incomplete.sum()))
