"""The two spellings of the penalty's strength: `C`, and `alpha` = 1 / `C`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_logreg.fitting.option_rules import is_unset
from dist_logreg.fitting.options import DEFAULT_C, DEFAULT_C_COUNT

_RELATIVE_TOLERANCE = 1e-6  # admits reciprocals that were computed in float32


def invert_strength(values: Any) -> Any:
    """Convert C to alpha or alpha to C, elementwise. 0 and inf map to each other."""
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / np.abs(np.asarray(values, float))


def resolve_C(C: Any, alpha: float | None) -> float:
    """Return the C that the validated parameters `C` and `alpha` specify."""
    if alpha is None:
        return DEFAULT_C if is_unset(C) else float(C)
    implied_C = float(invert_strength(alpha))
    if not (C is DEFAULT_C or is_unset(C) or _are_equal(C, implied_C)):
        raise ValueError(
            f"`C={C}` contradicts `alpha={alpha}`, which means `C={implied_C:g}`. "
            "Set only one of them"
        )
    return implied_C


def resolve_Cs(Cs: Any, alphas: Any) -> int | np.ndarray:
    """Return the values of C, or their count, that the validated `Cs` and `alphas` specify."""
    Cs = DEFAULT_C_COUNT if is_unset(Cs) else Cs
    if alphas is None:
        return np.array(Cs, float) if np.ndim(Cs) else int(Cs)
    implied_Cs = invert_strength(alphas) if np.ndim(alphas) else int(alphas)
    if not (is_default_count(Cs) or _are_equal(Cs, implied_Cs)):
        raise ValueError(
            f"`Cs={Cs}` contradicts `alphas={alphas}`, which means `Cs={implied_Cs}`. "
            "Set only one of them"
        )
    return implied_Cs


def is_default_count(Cs: Any) -> bool:
    return is_unset(Cs) or (not np.ndim(Cs) and Cs == DEFAULT_C_COUNT)


def get_fitted_alphas(C: float, Cs: Any, parameters: Mapping[str, Any]) -> tuple[float, Any]:
    """Return `alpha_` and `alphas_` for `C_` and `Cs_`, which is None if there was no search.

    Values in `parameters` take precedence, because inverting twice can change the last bit.
    """
    alpha, alphas = parameters.get("alpha"), parameters.get("alphas")
    if Cs is not None:
        alphas = np.array(alphas, float) if np.iterable(alphas) else invert_strength(Cs)
        alpha = next(iter(alphas[Cs == C]), None)
    return float(invert_strength(C) if alpha is None else alpha), alphas


def with_resolved_strength(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return `parameters` with `C` or `Cs` set to the value that either spelling specifies."""
    if "Cs" in parameters:
        return parameters | {"Cs": resolve_Cs(parameters["Cs"], parameters["alphas"])}
    return parameters | {"C": resolve_C(parameters["C"], parameters["alpha"])}


def _are_equal(first: Any, second: Any) -> bool:
    has_same_shape = np.shape(first) == np.shape(second)
    return has_same_shape and np.allclose(first, second, rtol=_RELATIVE_TOLERANCE, atol=0)
