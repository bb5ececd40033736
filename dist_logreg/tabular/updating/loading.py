"""Load the table of an update, whose classes and column types are those of the prior."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dist_logreg._utils.messages import format_value
from dist_logreg.tabular.encoding.classes import LabelEncoding, encode_known_labels
from dist_logreg.tabular.encoding.columns import ParsedBatch
from dist_logreg.tabular.loading import ReadSummary, TableLoader
from dist_logreg.tabular.successes import SuccessEncoding
from dist_logreg.tabular.table import ColumnGroup
from dist_logreg.tabular.type_inference import ColumnTypes
from dist_logreg.tabular.updating.options import PriorModel


@dataclass(frozen=True)
class PriorLabelEncoding(LabelEncoding):
    """Matches labels to the prior's classes, as an evaluation does."""

    is_exact: bool

    def encode_labels(self, batch: ParsedBatch) -> np.ndarray:
        try:
            return encode_known_labels(batch, self.label, self.values, self.is_exact)
        except ValueError as error:
            raise ValueError(f"`prior` has other classes than the data: {error}") from None


@dataclass(frozen=True)
class UpdateLoader(TableLoader):
    prior: PriorModel

    @classmethod
    def from_loader(cls, loader: TableLoader, prior: PriorModel) -> Self:
        na_values = [*prior.model.state.predictor.schema.na_values, *loader.read_options.na_strings]
        read_options = replace(loader.read_options, na_values=na_values or None)
        return cls(**vars(replace(loader, read_options=read_options)), prior=prior)

    def _infer_classes(self, summary: ReadSummary) -> LabelEncoding:
        label, model = self.roles.label, self.prior.model
        if self.roles.trials:
            is_proportion = summary.successes.detect_proportions(
                f"the label {format_value(label)}", model.state.metadata.get("has_proportions")
            )
            return SuccessEncoding(label, [0, 1], {}, [], is_proportion)
        return PriorLabelEncoding(label, model.classes_.tolist(), {}, [], self.options.exact_labels)

    def _infer_types(
        self, groups: list[ColumnGroup], summaries: list[ReadSummary], classes: LabelEncoding
    ) -> ColumnTypes:
        schema = self.prior.model.state.predictor.schema.with_read_options(self.read_options)
        types = ColumnTypes({}, self.roles.categorical, [], frozenset(), requires_reread=False)
        parsers = {} if schema.is_libsvm else schema.numeric_parsers
        if (time := self.roles.time) and time not in parsers:  # it implies one column group
            counts = summaries[0].type_counts[[groups[0].features.index(time)]]
            types = super()._infer_types(
                [ColumnGroup([time], groups[0].batches)],
                [replace(summaries[0], type_counts=counts)],
                classes,
            )
        return replace(
            types,
            numeric_parsers=types.numeric_parsers | parsers,
            text_columns=types.text_columns | self.roles.categorical,
        )
