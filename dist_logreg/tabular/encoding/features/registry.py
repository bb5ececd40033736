"""The registered kinds of feature, and the storage of a list of features in a model file."""

from typing import Any

import numpy as np
import pyarrow as pa

from dist_logreg.io.string_index import get_string_buffers
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.encoding.columns import TEXT_TYPE
from dist_logreg.tabular.encoding.features import base, category, number, product, text

FEATURE_KINDS: dict[str, type[base.Feature]] = {
    "number": number.NumberFeature,
    "date": number.DateFeature,
    "category": category.CategoryFeature,
    "hashed": category.HashedFeature,
    "product": product.ProductFeature,
    "text": text.TextFeature,
}


def serialize_features(features: list[base.Feature]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """Return each feature's JSON fields, and two arrays that hold the levels of all features.

    A feature can have millions of levels, so its field "levels" stores only their count. Any
    other array, at any depth, becomes a member of its own, to which its field refers.
    """
    records, levels = [feature.serialize_fields() for feature in features], []
    for feature, fields in zip(features, records, strict=True):
        if _get_feature_class(fields) is not type(feature):  # the file could not be loaded
            raise TypeError(f"{type(feature)} is not in FEATURE_KINDS as {fields['kind']!r}")
        if "levels" in fields:
            levels.append(fields["levels"])
            fields["levels"] = len(levels[-1])
    offsets, data = get_string_buffers(pa.concat_arrays([pa.array([], TEXT_TYPE), *levels]))
    arrays = {"level_ends": offsets, "level_letters": data}
    return _extract_arrays(records, arrays), arrays


def _extract_arrays(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Move each array in `value` to `arrays`, and return `value` with references in their place."""
    if isinstance(value, dict):
        return {key: _extract_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, list):
        return [_extract_arrays(item, arrays) for item in value]
    name = f"array_{len(arrays)}"
    if isinstance(value, pa.Array):
        strings = pa.concat_arrays([pa.array([], TEXT_TYPE), value])  # its offsets start at 0
        arrays[f"{name}_ends"], arrays[f"{name}_letters"] = get_string_buffers(strings)
        return {"strings": name}
    if isinstance(value, np.ndarray):
        arrays[name] = value
        return {"member": name}
    return value


def _insert_arrays(value: Any, arrays: Any) -> Any:
    """The inverse of `_extract_arrays`."""
    match value:
        case {"member": str(name)}:
            return arrays[name]
        case {"strings": str(name)}:
            return _read_strings(arrays, name)
        case dict():
            return {key: _insert_arrays(item, arrays) for key, item in value.items()}
        case list():
            return [_insert_arrays(item, arrays) for item in value]
    return value


def _read_strings(arrays: Any, prefix: str) -> pa.Array:
    offsets, data = arrays[f"{prefix}_ends"].astype(np.int64), arrays[f"{prefix}_letters"]
    strings = pa.LargeStringArray.from_buffers(
        len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data)
    )
    strings.validate(full=True)
    return strings


def deserialize_features(schema_reader: rules.FieldReader, arrays: Any) -> list[base.Feature]:
    """Read and validate the field "features" of a schema, and their levels in `arrays`."""
    levels = _read_strings(arrays, "level")
    records, features = schema_reader.read_field("features", rules.match_list(rules.OBJECT)), []
    for index, fields in enumerate(_insert_arrays(records, arrays)):
        reader = rules.FieldReader(fields, f"schema.features[{index}]")
        if "levels" in fields:
            count = reader.read_field("levels", rules.COUNT)
            reader.require_field(count <= len(levels), "levels", "within level_ends")
            fields["levels"], levels = levels[:count], levels[count:]
        feature_class: Any = _get_feature_class(fields)
        reader.read_field("kind", rules.match_choice(*FEATURE_KINDS))
        features.append(feature_class.deserialize_fields(reader))
        reader.reject_unread_fields()
    rules.require_member(not len(levels), "level_ends", "no longer than the features' levels")
    schema_reader.require_field(
        0 < len(features) == len({feature.name for feature in features}),
        "features",
        "distinct columns",
    )
    return features


def _get_feature_class(fields: dict[str, Any]) -> type[base.Feature] | None:
    # The file format stores a date as a "number" and a hashed column as a "category".
    if (kind := fields.get("kind")) == "number" and fields.get("is_date"):
        kind = "date"
    elif kind == "category" and fields.get("buckets"):
        kind = "hashed"
    return FEATURE_KINDS.get(str(kind))
