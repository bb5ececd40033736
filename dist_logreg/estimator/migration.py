"""Upgrades the pickled state of an estimator from an earlier release."""

from typing import Any

from dist_logreg.fitting.config import resolve_penalty
from dist_logreg.fitting.options import DEFAULT_C
from dist_logreg.fitting.strength import get_fitted_alphas

# The fitted attributes that the first release lacks, and their values without standard errors.
_ADDED_ATTRIBUTES = (
    "_inference",
    "deviance_",
    "null_deviance_",
    "aic_",
    "robust_errors_",
    "partition_reason_",
)


def migrate_state(state: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with the parameters and fitted attributes that later releases added.

    A pickled `Inference` in `_inference` upgrades itself.
    """
    state = defaults | state
    if isinstance(C := state.get("C"), float) and C == DEFAULT_C:
        state["C"] = DEFAULT_C  # pickling preserves the default's value, but not its identity
    if "history_" in state and "_inference" not in state:
        penalty = (state["C_"], state["l1_ratio_"]) if "C_" in state else resolve_penalty(state)
        state |= dict.fromkeys(_ADDED_ATTRIBUTES) | {"_penalty": tuple(penalty)}
    if "history_" in state:
        state = {"_active_bounds": None, "_warnings": [], "_has_proportions": None} | state
    if "C_" in state and "alpha_" not in state:
        state["alpha_"], state["alphas_"] = get_fitted_alphas(state["C_"], state["Cs_"], {})
    return state
