"""The members of a model file that hold its `Curvature`. Older readers ignore them."""

from typing import Any

import numpy as np

from dist_logreg.io.labels import get_output_count
from dist_logreg.tabular.encoding import serialization as rules
from dist_logreg.tabular.updating.curvature import Curvature, expand_rows

_TOTALS = rules.allow_null(
    rules.match_list(
        rules.FieldRule(lambda value: rules.is_finite_number(value) and value >= 0, "0 or more")
    )
)


def serialize_curvature(curvature: Curvature) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the JSON fields and the arrays for the model file."""
    centered_terms, totals = np.flatnonzero(curvature.centers), curvature.class_totals
    arrays = {
        "curvature_centred_terms": centered_terms,
        "curvature_centres": curvature.centers[centered_terms],
        "curvature_diagonal": curvature.diagonal_root,
        "curvature_block_terms": curvature.block_terms,
        "curvature_block": curvature.block_root[np.triu_indices(len(curvature.pivots))],
        "curvature_pivots": curvature.pivots,
    }
    if curvature.gradient is not None:
        arrays["curvature_gradient"] = curvature.gradient
    return {
        "has_gradient": curvature.gradient is not None,
        "class_totals": None if totals is None else totals.tolist(),
    }, arrays


def deserialize_curvature(fields: Any, arrays: Any, term_count: int, class_count: int) -> Curvature:
    """Read and validate what `serialize_curvature` returned."""
    rules.require_member(rules.OBJECT.predicate(fields), "curvature", rules.OBJECT.description)
    reader, shape = (
        rules.FieldReader(fields, "curvature"),
        (term_count, get_output_count(class_count)),
    )
    has_gradient = reader.read_field("has_gradient", rules.BOOLEAN)
    totals = reader.read_field("class_totals", _TOTALS)
    reader.require_field(
        totals is None or len(totals) == class_count, "class_totals", "one sum for each class"
    )
    centered_terms = _read_indices(arrays, "curvature_centred_terms", term_count)
    centers = rules.read_finite_array(arrays, "curvature_centres", centered_terms.shape)
    diagonal_root = _read_float32_array(arrays, "curvature_diagonal", shape)
    rules.require_member((diagonal_root >= 0).all(), "curvature_diagonal", "non-negative")
    terms = _read_indices(arrays, "curvature_block_terms", term_count)
    return Curvature(
        expand_rows(centers.astype(float), centered_terms, term_count),
        diagonal_root,
        terms,
        *_read_block(arrays, (len(terms) + 1) * shape[1]),
        _read_float32_array(arrays, "curvature_gradient", shape) if has_gradient else None,
        None if totals is None else np.array(totals, float),
    )


def _read_block(arrays: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the Cholesky factor and its pivots."""
    triangle = _read_float32_array(arrays, "curvature_block", (size * (size + 1) // 2,))
    pivots = _read_indices(arrays, "curvature_pivots", size)
    rules.require_member(len(pivots) == size, "curvature_pivots", f"{size} indices")
    root = np.zeros((size, size), np.float32)
    root[np.triu_indices(size)] = triangle
    rules.require_member(
        (root.diagonal() >= 0).all(), "curvature_block", "a factor with a non-negative diagonal"
    )
    return root, pivots


def _read_float32_array(arrays: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = rules.read_finite_array(arrays, name, shape)
    rules.require_member(values.dtype == np.float32, name, "float32")  # so squares cannot overflow
    return values


def _read_indices(arrays: Any, name: str, limit: int) -> np.ndarray:
    indices = arrays[name]
    rules.require_member(
        indices.ndim == 1 and rules.INDICES.predicate(np.sort(indices)) and (indices < limit).all(),
        name,
        f"distinct integers from 0 to {limit - 1}",
    )
    return indices
