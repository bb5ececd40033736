"""The members of a model file that store an `Inference`.

Readers that predate the covariance ignore its members, so they need no new format version.
"""

from typing import Any

import numpy as np

from dist_logreg.evaluation.inference import Covariance, Inference, MarginalEffects
from dist_logreg.io.labels import get_output_count
from dist_logreg.tabular.encoding import serialization as rules

_STRINGS = rules.match_list(rules.STRING)
_CLUSTER_COUNT = rules.FieldRule(lambda value: type(value) is int and value >= 2, "2 or more")


def serialize_inference(inference: Inference) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the JSON fields and the arrays for the model file."""
    fields: dict[str, Any] = {
        "is_robust": inference.is_robust,
        "deviance": inference.deviance,
        "null_deviance": inference.null_deviance,
        "aic": inference.aic,
    }
    optional_fields = {"weight_type": inference.weight_type, "clusters": inference.cluster_count}
    fields |= {name: value for name, value in optional_fields.items() if value is not None}
    arrays = {"std_errors": inference.standard_errors}
    if inference.covariance:
        covariance = inference.covariance.redact_rare_columns()
        fields["rare_terms"] = list(covariance.rare_columns)
        arrays |= {
            "covariance": covariance.matrix[np.tri(len(covariance.matrix), dtype=bool)],
            "covariance_shift": covariance.shift,
            "covariance_null_space": covariance.null_space,
        }
    if effects := inference.sample_effects:
        fields["marginal_effects"] = {
            "columns": effects.columns,
            "terms": effects.terms,
            "references": effects.references,
        }
        arrays["marginal_effects"] = np.stack([effects.values, effects.standard_errors])
    return fields, arrays


def deserialize_inference(
    header: dict[str, Any], members: Any, shape: tuple[int, int]
) -> Inference | None:
    """Return the optional inference, whose standard errors must have `shape`."""
    if "inference" not in header:
        return None
    reader, std_errors = rules.FieldReader(header["inference"], "inference"), members["std_errors"]
    rules.require_member(
        std_errors.shape == shape and std_errors.dtype.kind == "f" and not (std_errors < 0).any(),
        "std_errors",
        f"non-negative floats or NaN, of shape {shape}",
    )
    weight_types = rules.match_choice(None, "frequency", "sampling")
    effect_fields = reader.read_field("marginal_effects", rules.allow_null(rules.OBJECT), None)
    return Inference(
        standard_errors=std_errors,
        is_robust=reader.read_field("is_robust", rules.BOOLEAN),
        deviance=reader.read_field("deviance", rules.NUMBER),
        null_deviance=reader.read_field("null_deviance", rules.NUMBER),
        aic=reader.read_field("aic", rules.NUMBER),
        covariance=_read_covariance(reader, members, shape) if "covariance" in members else None,
        weight_type=reader.read_field("weight_type", weight_types, None),
        cluster_count=reader.read_field("clusters", rules.allow_null(_CLUSTER_COUNT), None),
        sample_effects=_read_effects(effect_fields, members, shape[0] + 1)
        if effect_fields
        else None,
    )


def _read_covariance(reader: rules.FieldReader, members: Any, shape: tuple[int, int]) -> Covariance:
    size = shape[0] * shape[1]
    triangle = _read_floats(members, "covariance", (size * (size + 1) // 2,))
    matrix, is_lower = np.empty((size, size)), np.tri(size, dtype=bool)
    matrix[is_lower] = matrix.T[is_lower] = triangle
    null_shape = len(members["covariance_null_space"]), size
    rare_terms = reader.read_field("rare_terms", rules.match_list(rules.COUNT), [])
    return Covariance(
        matrix,
        rules.read_finite_array(members, "covariance_shift", (shape[1] - 1,)),
        _read_floats(members, "covariance_null_space", null_shape),
        tuple(rare_terms),
        is_redacted=True,
    )


def _read_effects(fields: dict[str, Any], members: Any, class_count: int) -> MarginalEffects:
    reader = rules.FieldReader(fields, "inference.marginal_effects")
    columns, terms, references = (
        reader.read_field(key, _STRINGS) for key in ("columns", "terms", "references")
    )
    reader.require_field(len(columns) == len(terms) == len(references), "terms", "one per column")
    shape = 2, len(terms), get_output_count(class_count)
    return MarginalEffects(
        columns, terms, references, *_read_floats(members, "marginal_effects", shape)
    )


def _read_floats(members: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = members[name]
    is_valid = values.shape == shape and values.dtype == float and not np.isinf(values).any()
    rules.require_member(is_valid, name, f"finite floats or NaN, of shape {shape}")
    return values
