"""The model file: a NumPy .npz archive with a JSON header. It holds no pickle.

Every key is written out here or in the schema's serializers, so no rename can change the format.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from dist_logreg._utils import archive
from dist_logreg._utils.messages import format_value
from dist_logreg._utils.urls import (
    StorageOptions,
)
from dist_logreg.evaluation.inference import Inference
from dist_logreg.fitting.prediction import LinearPredictor
from dist_logreg.io.header import Header
from dist_logreg.io.labels import get_output_count
from dist_logreg.tabular.effects.groups import AdditiveModel
from dist_logreg.tabular.effects.statistics import EffectStatistics
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.schema import LibsvmSchema, Schema, TableSchema
from dist_logreg.tabular.inference.serialization import deserialize_inference, serialize_inference
from dist_logreg.tabular.predictor import TablePredictor
from dist_logreg.tabular.updating.curvature import Curvature
from dist_logreg.tabular.updating.storage import deserialize_curvature, serialize_curvature

_ARCHIVE_KIND = "model"
_SCHEMA_KINDS: dict[str, type[Schema]] = {"table": TableSchema, "libsvm": LibsvmSchema}

_SCORE = rules.FieldRule(
    lambda value: rules.is_finite_number(value) or value in (None, "nan", "inf", "-inf"),
    "a number",
)
_STRENGTH = rules.FieldRule(
    lambda value: value == "inf" or (rules.is_finite_number(value) and value > 0),
    "positive, or 'inf'",
)
# The rule for each dotted path in the header. An object precedes its fields.
_HEADER_RULES = {
    "version": rules.POSITIVE,
    "one_vs_rest": rules.BOOLEAN,
    "settings": rules.OBJECT,
    "settings.exact_labels": rules.FLAG,
    "settings.fit_intercept": rules.FLAG,
    "fit": rules.OBJECT,
    "fit.C": _STRENGTH,
    "fit.l1_ratio": rules.FRACTION,
    "fit.converged": rules.BOOLEAN,
    "fit.formula": rules.allow_null(rules.STRING),
    "fit.solver": rules.STRING,
    "fit.partition": rules.match_list(rules.POSITIVE),
    "fit.partition_reason": rules.allow_null(rules.STRING),
    "fit.rows": rules.match_mapping(rules.COUNT),
    "fit.class_rows": rules.allow_null(rules.match_list(rules.COUNT)),
    "fit.trials_column": rules.allow_null(rules.STRING),
    "fit.has_proportions": rules.allow_null(rules.BOOLEAN),
    "fit.warnings": rules.allow_null(rules.match_list(rules.STRING)),
    "fit.test_scores": rules.allow_null(rules.match_mapping(_SCORE)),
    "fit.threshold_choice": rules.allow_null(rules.OBJECT),
    "fit.search": rules.allow_null(rules.OBJECT),
}


@dataclass(frozen=True, repr=False)
class ModelState:
    """The contents of a model file. `settings` and `metadata` hold only JSON values."""

    predictor: TablePredictor
    settings: dict[str, Any]  # the options of `train`
    metadata: dict[str, Any]  # the results of the fit, stored as "fit"
    history: np.ndarray  # one record for each iteration
    inference: Inference | None  # for the unscaled columns
    effects: EffectStatistics | None = None  # None for LIBSVM data, and in older files
    curvature: Curvature | None = None  # for updates; None in older files

    @property
    def weight_column(self) -> str | None:
        """The name of the column that weighted the training rows, if any."""
        schema, weight = self.predictor.schema, self.settings["weight"]
        if weight is None or schema.is_libsvm:
            return None
        try:
            return Header(schema.columns, "").resolve_column(weight)
        except ValueError:  # a partition column, which comes from the directory names
            return str(weight)


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. Non-finite floats and unknown types become strings."""
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset | range):
        return [to_json_value(item) for item in value]
    is_json_type = isinstance(value, str | int | None) or (
        isinstance(value, float) and np.isfinite(value)
    )
    return value if is_json_type else str(value)


def to_class_array(values: list[Any]) -> np.ndarray:
    """Return class values as an array that holds them exactly."""
    array = np.array(values, object if isinstance(values[0], str) else None)
    # NumPy would round a mix of int64 and uint64 values to float64.
    if array.dtype.kind == "f" and isinstance(values[0], int):
        return np.array(values, np.uint64 if min(values) >= 0 else object)
    return array


def write_model(file: IO[bytes], state: ModelState) -> None:
    """Write the earliest version of the format that can hold `state`, for older readers."""
    schema, linear = state.predictor.schema, state.predictor.linear
    schema_fields, arrays = schema.serialize_members()
    arrays |= {"coef": linear.coef, "intercept": linear.intercept, "history": state.history}
    header = {
        "classes": linear.classes.tolist(),
        "one_vs_rest": linear.one_vs_rest,
        "threshold": linear.threshold,
        "schema": schema_fields,
        "settings": state.settings,
        "fit": state.metadata,
    }
    if state.inference:
        header["inference"], inference_arrays = serialize_inference(state.inference)
        arrays |= inference_arrays
    if state.effects:  # older readers ignore these members, so they need no new version
        header["effects"], effect_arrays = state.effects.serialize_members()
        arrays |= effect_arrays
    if state.curvature:
        header["curvature"], curvature_arrays = serialize_curvature(state.curvature)
        arrays |= curvature_arrays
    archive.write_archive(file, _ARCHIVE_KIND, schema.format_version, header, arrays)


def read_model[Result](
    path: str | os.PathLike[str],
    build_model: Callable[[ModelState], Result],
    storage_options: StorageOptions = None,
) -> Result:
    """Return `build_model(state)`. An error in `build_model` also counts as a damaged file."""
    try:
        return archive.read_archive(
            path,
            _ARCHIVE_KIND,
            rules.FORMAT_VERSION,
            lambda header, members: build_model(_deserialize_state(header, members)),
            storage_options,
        )
    except ValueError as error:
        if isinstance(error.__cause__, rules.InvalidMemberError):
            raise ValueError(f"{error}: {error.__cause__}") from None
        raise


def _deserialize_state(header: dict[str, Any], members: Any) -> ModelState:
    _validate_header(header)
    reader = rules.FieldReader(header["schema"], "schema")
    kind = reader.read_field("kind", rules.match_choice(*_SCHEMA_KINDS))
    schema = _SCHEMA_KINDS[kind].deserialize_members(reader, members)
    reader.reject_unread_fields()
    classes, history = to_class_array(header["classes"]), members["history"]
    output_count = get_output_count(len(classes))
    reader.require_field(
        len(schema.offset_columns) in (0, output_count),
        "offset",
        "empty, or one column for each row of coef",
    )
    linear = LinearPredictor(
        classes,
        rules.read_finite_array(members, "coef", (output_count, schema.term_count)),
        rules.read_finite_array(members, "intercept", (output_count,)),
        header["one_vs_rest"],
        header["threshold"],
    )
    rules.require_member(
        history.ndim == 1 and {"iteration", "objective"} <= set(history.dtype.names or ()),
        "history",
        "a record for each iteration",
    )
    if search := header["fit"]["search"]:
        _validate_search(search, linear.coef)
    return ModelState(
        TablePredictor(schema, linear),
        header["settings"],
        header["fit"],
        history,
        deserialize_inference(header, members, (len(classes) - 1, schema.term_count + 1)),
        _read_effects(header, members, schema, linear),
        deserialize_curvature(header["curvature"], members, schema.term_count, len(classes))
        if "curvature" in header
        else None,
    )


def _read_effects(
    header: dict[str, Any], members: Any, schema: Schema, linear: LinearPredictor
) -> EffectStatistics | None:
    if "effects" not in header or schema.is_libsvm:
        return None
    model = AdditiveModel(schema.features, linear)
    return EffectStatistics.deserialize_members(header["effects"], members, model)


def _validate_header(header: dict[str, Any]) -> None:
    """Validate the JSON header, except for its schema, inference and the fields of fit.search."""
    for path, rule in _HEADER_RULES.items():
        parent, _, key = path.rpartition(".")
        fields = header[parent] if parent else header
        rules.require_member(rule.predicate(fields.get(key)), path, rule.description)
    classes, threshold, fit = header["classes"], header["threshold"], header["fit"]
    _validate_classes(classes)
    if len(classes) == 2:
        rules.require_member(
            rules.is_finite_number(threshold) and 0 < threshold < 1,
            "threshold",
            f"between 0 and 1; got {format_value(threshold)}",
        )
    else:
        rules.require_member(threshold is None, "threshold", "null with more than two classes")
    rules.require_member(
        isinstance(header["settings"]["weight"], str | int | None),
        "settings.weight",
        "null, or a column's name or position",
    )
    rules.require_member(
        len(fit["partition"]) == 2, "fit.partition", "a row count and a column count"
    )
    rules.require_member(
        fit.get("class_rows") is None or len(fit["class_rows"]) == len(classes),
        "fit.class_rows",
        "one count for each class",
    )


def _validate_classes(classes: Any) -> None:
    rules.require_member(isinstance(classes, list) and len(classes) >= 2, "classes", "two or more")
    types = set(map(type, classes))
    # Version 1 can hold integers as floats, if some are beyond int64.
    is_integral = types == {float} and all(map(float.is_integer, classes))
    rules.require_member(
        is_integral or types in ({str}, {int}, {bool}),
        "classes",
        "all strings, all integers or all booleans",
    )
    rules.require_member(len(set(classes)) == len(classes), "classes", "distinct")
    rules.require_member("" not in classes, "classes", "non-empty")


def _validate_search(search: dict[str, Any], coef: np.ndarray) -> None:
    """Validate fit.search and its optional coefficient path, whose indices refer to `coef`."""
    reader = rules.FieldReader(dict(search), "fit.search")
    strengths = reader.read_field("Cs", rules.match_list(_STRENGTH))
    l1_ratios = reader.read_field("l1_ratios", rules.match_list(rules.FRACTION))
    reader.require_field(
        np.shape(search["scores"])[1:] == (len(l1_ratios), len(strengths)),
        "scores",
        "of shape (folds, l1_ratios, Cs)",
    )
    if path := search.get("path"):
        for name, size in zip(("classes", "terms"), coef.shape, strict=True):
            reader.require_field(
                all(type(index) is int and 0 <= index < size for index in path[name]),
                f"path.{name}",
                f"indices below {size}",
            )
        shape = len(strengths), len(path["terms"])
        reader.require_field(
            np.array(path["slopes"], float).shape == shape and len(path["classes"]) == shape[1],
            "path.slopes",
            f"of shape {shape}",
        )
