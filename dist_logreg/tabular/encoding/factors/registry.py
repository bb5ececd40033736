"""The kinds of factor, and the storage of a factor in a model file."""

from typing import Any

from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.factors import categorical, cumulative, numeric
from dist_logreg.tabular.encoding.factors.base import FactorEncoding

_FACTOR_CLASSES: list[Any] = [
    numeric.Identity,
    numeric.MissingIndicator,
    numeric.Logarithm,
    numeric.Polynomials,
    numeric.Ramps,
    numeric.BSplines,
    cumulative.Steps,
    cumulative.CumulativeSplines,
    categorical.TextLevels,
    categorical.Bins,
    categorical.DistinctValues,
    categorical.DatePart,
]
FACTOR_KINDS = {factor_class.kind: factor_class for factor_class in _FACTOR_CLASSES}


def serialize_factor(factor: FactorEncoding) -> dict[str, Any]:
    fields = {"kind": factor.kind, "name": factor.name, "column": factor.source.serialize_fields()}
    return fields | factor.serialize_fields()


def deserialize_factor(reader: rules.FieldReader) -> FactorEncoding:
    factor_class = FACTOR_KINDS[reader.read_field("kind", rules.match_choice(*FACTOR_KINDS))]
    source_fields = reader.read_field("column", rules.OBJECT)
    source_reader = rules.FieldReader(source_fields, f"{reader.path}.column")
    factor = factor_class(
        reader.read_field("name", rules.STRING),
        factor_class.deserialize_source(source_reader),
        *factor_class.deserialize_fields(reader),
    )
    source_reader.reject_unread_fields()
    reader.reject_unread_fields()
    return factor
