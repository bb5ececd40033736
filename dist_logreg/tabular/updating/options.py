"""The options of an update: those that it inherits from `prior`, and those that it refuses."""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_logreg._utils.options import is_number, validate_options
from dist_logreg.fitting.option_rules import is_unset
from dist_logreg.io.header import Header
from dist_logreg.tabular.constraints.names import Interval, resolve_constraints
from dist_logreg.tabular.encoding.classes import LabelEncoding
from dist_logreg.tabular.formula.parsing import parse_formula
from dist_logreg.tabular.model import Model, load
from dist_logreg.tabular.model_file import to_json_value
from dist_logreg.tabular.options import TRAIN_OPTIONS, ConstraintOptions
from dist_logreg.tabular.roles import ColumnRoles, to_column_list
from dist_logreg.tabular.updating.curvature import Curvature
from dist_logreg.tabular.updating.measurement import MAX_CLASS_COUNT

# The update runs with the prior's values of these options.
_INHERITED_OPTIONS = (
    *("missing", "exact_labels", "min_count", "hash_buckets"),
    *("fit_intercept", "multi_class", "class_weight", "resample", "resample_ratio"),
    *("bounds", "monotone", "penalty_factor"),
)
# The prior's schema and classes hold the result of these, so the update only records them.
ENCODING_OPTIONS = (
    *("label", "formula", "features", "categorical", "drop", "offset"),
    *("reference", "positive", "scale"),
)
_PENALTY_OPTIONS = "C", "alpha", "l1_ratio", "penalty"
_STRENGTH_TOLERANCE = 1e-5  # the command line prints six digits of a chosen C
_NEEDS_ALL_ROWS = "it needs all of the training rows"
_REFUSED_OPTIONS = {
    "init": "an update starts from the coefficients of `prior`",
    "cv": "an update keeps the penalty of `prior`",
    **dict.fromkeys(("standard_errors", "cluster_by", "weight_type", "firth"), _NEEDS_ALL_ROWS),
}


@dataclass(frozen=True, repr=False)
class PriorModel:
    """The options `prior` and `prior_weight`, once they are loaded and validated."""

    model: Model
    curvature: Curvature
    weight: float

    @property
    def header(self) -> Header:
        """The columns of the first training table, to which stored positions refer."""
        schema = self.model.state.predictor.schema
        columns = [] if schema.is_libsvm else schema.columns
        known_names = set(columns)
        partition_columns = [name for name in schema.input_columns if name not in known_names]
        return Header(columns, "`prior`", partition_columns)

    @property
    def label_encoding(self) -> LabelEncoding:
        label = self.model.state.predictor.schema.label
        return LabelEncoding(label or "", self.model.classes_.tolist(), {}, [])

    def get_checkpoint_settings(self) -> dict[str, Any]:
        """A checkpoint identifies the prior by its contents, since its path may be reused."""
        linear, digest = self.model.state.predictor.linear, hashlib.sha256()
        for array in linear.coef, linear.intercept, self.curvature.block_root:
            digest.update(np.ascontiguousarray(array))
        return {"prior": f"model {digest.hexdigest()[:12]}", "prior_weight": self.weight}

    def inherit_options(self, options: dict[str, Any], **job_options: Any) -> dict[str, Any]:
        """Return the options to train with. Raise `ValueError` if one of `options` contradicts."""
        model = self.model
        for name, value in (options | job_options).items():
            if name in _REFUSED_OPTIONS and value is not None and value is not False:
                raise ValueError(
                    f"`{name}` and `prior` are mutually exclusive: {_REFUSED_OPTIONS[name]}"
                )
            is_fixed = name in (*_INHERITED_OPTIONS, *ENCODING_OPTIONS, *_PENALTY_OPTIONS)
            if is_fixed and not self._is_consistent(name, value):
                raise ValueError(
                    f"`{name}={value!r}` contradicts `prior`, which has {self._format_option(name)}"
                    f". Omit `{name}`, or retrain on all rows"
                )
        inherited = {name: self.get_setting(name) for name in _INHERITED_OPTIONS}
        inherited |= {"C": model.C_, "l1_ratio": model.l1_ratio_}
        # These describe the new table or the decision, so the caller can replace them.
        defaults = {
            "weight": model.state.weight_column,
            "trials": model.state.metadata.get("trials_column"),
            "threshold": None if model.threshold_ == 0.5 else model.threshold_,
        }
        passed = {
            name: value
            for name, value in options.items()
            if name not in (*ENCODING_OPTIONS, *_PENALTY_OPTIONS)
            and not (name in defaults and value is None)
        }
        return defaults | passed | inherited

    def get_setting(self, name: str) -> Any:
        """A file can predate an option, which then had its default."""
        return self.model.settings_.get(name, TRAIN_OPTIONS[name].default)

    def _format_option(self, name: str) -> str:
        model = self.model
        if name in _PENALTY_OPTIONS:
            return f"`C={model.C_:g}` and `l1_ratio={model.l1_ratio_:g}`"
        if name == "positive":
            return f"the classes {model.classes_.tolist()}"
        resolved = {"label": model.state.predictor.schema.label, "formula": model.formula_}
        return f"`{name}={resolved.get(name) or self.get_setting(name)!r}`"

    def _is_consistent(self, name: str, value: Any) -> bool:
        if name in _PENALTY_OPTIONS:
            return _matches_penalty(name, value, self.model)
        stored = self.get_setting(name)
        if value is None or to_json_value(value) == stored:
            return True
        try:
            return self._matches_encoding(name, value, stored)
        except (ValueError, TypeError):  # such as an unknown column
            return False

    def _matches_encoding(self, name: str, value: Any, stored: Any) -> bool:
        """Return whether `value` is another way to state what the prior has."""
        schema, header = self.model.state.predictor.schema, self.header
        match name:
            case "label" | "offset":
                expected = [schema.label] if name == "label" else schema.offset_columns
                return list(map(header.resolve_column, to_column_list(value))) == expected
            case "categorical":
                has_text_classes = isinstance(self.model.classes_[0], str)
                names = {*schema.text_columns, *[schema.label] * has_text_classes}
                return names.issuperset(map(header.resolve_column, to_column_list(value)))
            case "drop":
                inputs = Header(schema.input_columns, "")
                return not any(inputs.find_matches(str(item)) for item in to_column_list(value))
            case "formula":
                texts = filter(None, [stored, self.model.formula_])
                return isinstance(value, str) and any(
                    self._describe_formula(value) == self._describe_formula(text) for text in texts
                )
            case "positive":
                classes = self.label_encoding
                return len(classes.values) == 2 and classes.find_class(value, name) == 1
            case "scale":
                return stored is None and value == ("none" if schema.is_libsvm else "standard")
            case "reference":
                return _format_levels(value) == _format_levels(stored)
            case "bounds":
                return _parse_bounds(value) == _parse_bounds(stored)
        return False

    def _describe_formula(self, text: str) -> tuple[Any, ...]:
        formula, schema = parse_formula(text), self.model.state.predictor.schema
        terms = formula.expand_terms(lambda name: [name], schema.input_columns)
        return formula.label or schema.label, formula.has_intercept, set(terms)


def load_prior(options: dict[str, Any]) -> PriorModel | None:
    """Remove `prior` and `prior_weight` from `options`, and return them if there is a prior."""
    prior, weight = options.pop("prior", None), options.pop("prior_weight", 1.0)
    validate_options({"prior_weight": TRAIN_OPTIONS["prior_weight"]}, {"prior_weight": weight})
    if prior is None:
        if weight != 1:
            raise ValueError(f"`prior_weight={weight}` has no effect without `prior`")
        return None
    if isinstance(prior, str | os.PathLike):
        prior = load(prior, storage_options=options.get("storage_options"))
    if not isinstance(prior, Model):
        raise ValueError(f"`prior` must be a Model or its path, not {type(prior).__name__}")
    if len(prior.classes_) > MAX_CLASS_COUNT:
        raise ValueError(
            f"`prior` has {len(prior.classes_):,} classes, but a model stores the curvature for "
            f"an update only up to {MAX_CLASS_COUNT:,}: retrain it on all rows"
        )
    if prior.state.curvature is None:
        raise ValueError(
            "`prior` lacks the curvature that an update needs: retrain it on all rows. Earlier "
            "releases stored none, nor does a model of unscaled numbers beyond 1e38"
        )
    return PriorModel(prior, prior.state.curvature, float(weight))


def _matches_penalty(name: str, value: Any, model: Model) -> bool:
    if is_unset(value) or (value is None and name != "penalty"):
        return True
    if name == "penalty":
        matches = {None: math.inf == model.C_, "l1": model.l1_ratio_ == 1, "elasticnet": True}
        return (matches | {"l2": not model.l1_ratio_}).get(value, False)
    expected = {"C": model.C_, "alpha": model.alpha_, "l1_ratio": model.l1_ratio_}[name]
    return is_number(value) and math.isclose(value, expected, rel_tol=_STRENGTH_TOLERANCE)


def _format_levels(mapping: Mapping[Any, Any] | None) -> dict[str, str]:
    return {str(key): str(level) for key, level in dict(mapping or {}).items()}


def _parse_bounds(bounds: Any) -> dict[str, Interval]:
    return resolve_constraints(ConstraintOptions(bounds=bounds), ColumnRoles(""), None).bounds
