"""Convert the X, y and sample_weight of `TableClassifier` to one table and options of `train`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils import assert_all_finite, check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from dist_logreg._utils.imports import is_dask_collection
from dist_logreg._utils.messages import format_list, format_value
from dist_logreg.io.frames import buffer_stream
from dist_logreg.io.header import Header
from dist_logreg.tabular.encoding.columns import normalize_levels
from dist_logreg.tabular.formula.parsing import parse_formula
from dist_logreg.tabular.options import TRAIN_OPTIONS
from dist_logreg.tabular.updating.options import load_prior

type Table = pd.DataFrame | pa.Table


@dataclass(frozen=True)
class Labels:
    classes: np.ndarray  # sorted, of the caller's type
    model_labels: list[Any]  # what the table holds for each class, in the same order
    codes: np.ndarray  # each row's index in both
    name: Any

    @classmethod
    def from_values(cls, y: Any, row_count: int) -> Self:
        if y is None:
            raise ValueError("TableClassifier requires y to be passed, but the target y is None")
        values = column_or_1d(np.asarray(y), warn=True)
        if len(values) != row_count:
            raise ValueError(f"X has {row_count} rows, but y has {len(values)}")
        if len(missing_rows := np.flatnonzero(pd.isna(values))):
            raise ValueError(f"y has a missing value (None or NaN) in row {missing_rows[0]}")
        assert_all_finite(values, input_name="y")
        check_classification_targets(values)
        codes, distinct = pd.factorize(values, sort=True)
        classes = np.asarray(distinct, values.dtype)
        if len(classes) < 2:
            raise ValueError(
                f"a fit needs two classes, but y has one class: {format_list(classes.tolist())}"
            )
        return cls(classes, _choose_model_labels(classes), codes, getattr(y, "name", None))

    def convert_label(self, label: Any) -> Any:
        """Return the table's notation of a class that an option names."""
        classes = self.classes.tolist()
        return self.model_labels[classes.index(label)] if label in classes else label

    def find_class_indices(self, model_classes: np.ndarray) -> np.ndarray:
        """Return the index in `model_classes` of each of `classes`."""
        indices = {label: index for index, label in enumerate(model_classes.tolist())}
        if indices.keys() != set(self.model_labels):
            raise ValueError(
                f"y has the classes {format_list(self.model_labels)}, but the model has "
                f"{format_list(list(indices))}. Check `missing`, `na_values` and `prior`"
            )
        return np.array([indices[label] for label in self.model_labels])


def convert_table(X: Any) -> Table:
    if is_dask_collection(X) or isinstance(X, str | os.PathLike):
        raise ValueError(
            f"TableClassifier needs X in memory, not a {type(X).__name__}. Use train for files "
            "and Dask collections"
        )
    if isinstance(X, pd.DataFrame):
        return X
    if getattr(X, "ndim", 2) == 2 and isinstance(table := buffer_stream(X), pa.Table):
        return table
    # NumPy would convert the numbers in a list of mixed rows to strings.
    array = np.array(X, object) if isinstance(X, list | tuple) else X
    array = check_array(array, dtype=None, ensure_all_finite=False, input_name="X")
    names = [f"x{index}" for index in range(array.shape[1])]
    return pd.DataFrame(array, columns=names, copy=False).infer_objects()


def get_column_names(table: Table) -> list[str]:
    return table.column_names if isinstance(table, pa.Table) else list(map(str, table.columns))


def has_text_names(X: Any, table: Table) -> bool:
    """Return whether the caller named the columns of `X`, which `table` was converted from."""
    if isinstance(table, pa.Table):
        return True
    return X is table and all(isinstance(name, str) for name in table.columns)


def rename_columns(table: Table, names: list[str]) -> Table:
    if table.shape[1] != len(names):
        raise ValueError(
            f"X has {table.shape[1]} features, but TableClassifier is expecting {len(names)} "
            "features as input"
        )
    if isinstance(table, pa.Table):
        return table.rename_columns(names)
    return table.set_axis(names, axis=1)


def build_training_input(
    table: Table, labels: Labels, sample_weight: Any, options: dict[str, Any]
) -> tuple[Table, dict[str, Any]]:
    """Return `table` with columns for y and the weights, and `options` with their roles."""
    if options.get("trials") is not None:
        raise ValueError(
            f"`trials={options['trials']!r}` needs counts, but the y of TableClassifier holds "
            "classes. Use train"
        )
    names = get_column_names(table)
    options = {name: _resolve_positions(name, value, names) for name, value in options.items()}
    header = Header(names, "X", [] if isinstance(table, pa.Table) else _list_index_names(table))
    if prior := load_prior(dict(options)):
        options = {"label": prior.label_encoding.label} | options | {"prior": prior.model}
    label = _choose_label_column(options, labels, header)
    table = _set_column(table, label, pa.array(labels.model_labels).take(labels.codes))
    if not prior:  # which has decided how labels are read
        options |= {"label": label, "exact_labels": True} | _convert_class_options(labels, options)
    if sample_weight is not None:
        if options.get("weight") is not None:
            raise ValueError(
                f"`weight={format_value(options['weight'])}` and sample_weight are mutually "
                "exclusive"
            )
        options["weight"] = _create_name("", "sample_weight", Header([*header.names, label], "X"))
        table = _set_column(table, options["weight"], _convert_weights(sample_weight, len(table)))
    return table, options


def _choose_label_column(options: Mapping[str, Any], labels: Labels, header: Header) -> str:
    """If the options name a column of X, y replaces it, so that it is no feature."""
    label = options.get("label")
    if label is None and isinstance(formula := options.get("formula"), str):
        label = parse_formula(formula).label
    if label is None:
        return _create_name(labels.name if isinstance(labels.name, str) else "", "label", header)
    is_new = isinstance(label, str) and not header.find_matches(label)
    return label if is_new else header.resolve_column(label)


def _choose_model_labels(classes: np.ndarray) -> list[Any]:
    """Return the classes themselves if a table preserves them, and otherwise their indices."""
    values = classes.tolist()
    if classes.dtype.kind == "b":
        return values
    if classes.dtype.kind in "iuf" and max(-values[0], values[-1]) < 2**63:
        return list(map(int, values))
    if all(isinstance(value, str) and value and value == value.strip() for value in values):
        texts = pa.array(values)
        if normalize_levels(texts).equals(texts):
            return values
    return list(range(len(values)))


def _convert_class_options(labels: Labels, options: Mapping[str, Any]) -> dict[str, Any]:
    converted: dict[str, Any] = {}
    first, last = labels.model_labels[0], labels.model_labels[-1]
    if options.get("positive") is not None:
        converted["positive"] = labels.convert_label(options["positive"])
    elif len(labels.classes) == 2 and isinstance(last, str) and last.casefold() < first.casefold():
        converted["positive"] = last  # `train` sorts labels without regard to case
    if isinstance(weights := options.get("class_weight"), dict):
        converted["class_weight"] = {labels.convert_label(key): weights[key] for key in weights}
    return converted


def _resolve_positions(option: str, value: Any, names: list[str]) -> Any:
    """Replace a position from the end with a name, because the appended columns shift it."""

    def resolve_position(column: Any) -> Any:
        is_from_end = isinstance(column, Integral | str) and str(column).startswith("-")
        if is_from_end and str(column)[1:].isdecimal():
            return Header(names, "X").resolve_column(column)
        return column

    syntax = TRAIN_OPTIONS[option].metadata["metavar"] or ""
    if syntax.startswith("COL=") and isinstance(value, Mapping):
        return {resolve_position(column): item for column, item in value.items()}
    if syntax not in ("COL", "A,B"):
        return value
    return list(map(resolve_position, value)) if np.ndim(value) else resolve_position(value)


def _list_index_names(frame: pd.DataFrame) -> list[str]:
    return [str(name) for name in frame.index.names if name is not None]


def _create_name(preferred: str, default: str, header: Header) -> str:
    """Return a name that no column has."""
    name = preferred if preferred.strip() and not header.find_matches(preferred) else default
    while header.find_matches(name):
        name += "_"
    return name


def _convert_weights(sample_weight: Any, row_count: int) -> pa.Array:
    if isinstance(sample_weight, Real):
        sample_weight = np.full(row_count, float(sample_weight))
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"X has {row_count} rows, but sample_weight has shape {weights.shape}")
    return pa.array(weights)


def _set_column(table: Table, name: str, values: pa.Array) -> Table:
    """Return a shallow copy. Existing columns keep their positions."""
    names = get_column_names(table)
    if isinstance(table, pa.Table):
        if name in names:
            return table.set_column(names.index(name), name, values)
        return table.append_column(name, values)
    table = table.set_axis(names, axis=1)
    table[name] = pd.arrays.ArrowExtensionArray(values)
    return table
