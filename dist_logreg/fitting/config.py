"""`FitConfig`, and its construction from the public options, whose combinations it validates."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from dist_logreg._utils.options import validate_options
from dist_logreg.distributed.layout import Partition
from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.evaluation.thresholds import ThresholdRule
from dist_logreg.fitting.coefficient_arrays import ARRAY_OPTION_NAMES, validate_bound_order
from dist_logreg.fitting.cost_model import AutoPartitioner
from dist_logreg.fitting.option_rules import UNSET
from dist_logreg.fitting.options import ESTIMATOR_OPTIONS
from dist_logreg.fitting.strength import resolve_C, resolve_Cs, with_resolved_strength
from dist_logreg.model_selection.folds import Folds
from dist_logreg.model_selection.resampling import Resampling
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.penalties.registry import DEFAULT_PENALTY, PENALTIES, build_penalty
from dist_logreg.optimize.problem import Problem
from dist_logreg.optimize.solvers.interface import SolverConfig
from dist_logreg.optimize.solvers.loop import StoppingCriteria
from dist_logreg.optimize.solvers.registry import (
    SOLVERS,
    validate_learning_rate,
    validate_penalty_support,
)

_MAX_INFERENCE_TOL = 1e-3  # the loosest `tol` from which standard errors are computed
_DEFAULT_FOLD_COUNT = 5
# Without a search, a threshold is chosen on the first of this many folds.
_THRESHOLD_FOLD_COUNT = 5
# By option of the estimators or of `train`, the kind of term that it adds to the penalty.
_CONSTRAINT_TERMS = {
    **dict.fromkeys(("lower_bounds", "upper_bounds", "bounds", "monotone"), PenaltyTerm.BOUNDS),
    "penalty_factor": PenaltyTerm.FACTORS,
    "prior": PenaltyTerm.PRIOR,
}

# Takes the rows' weights and `PathResult.coefficients` last, and returns `PathResult.scores`.
type PathScorer = Callable[[Problem, Folds, DistributedValue, np.ndarray], np.ndarray]


class FixedPenalty(NamedTuple):
    C: float
    l1_ratio: float


@dataclass(frozen=True)
class SearchConfig:
    """A cross-validated search over `Cs` and `l1_ratios`."""

    Cs: int | np.ndarray  # an integer is the size of a grid that is derived from the data
    l1_ratios: list[float]
    cv: Any  # a number of folds; an estimator wraps any other `cv` in a `CachedSplitter`
    scoring: str | Callable[..., float]
    refit: bool
    path_scorer: PathScorer | None = None  # for a `scoring` that the workers cannot compute


@dataclass(frozen=True)
class FitConfig:
    """Everything that `run_fit` needs apart from the data."""

    # The public options by name, defaults included. Checkpoints and model files record them.
    options: dict[str, Any]
    penalty: FixedPenalty | SearchConfig
    penalty_name: str  # a key of `PENALTIES`
    fit_intercept: bool
    class_weight: dict[Any, float] | str | None
    one_vs_rest: bool
    resampling: Resampling | None
    solver: SolverConfig
    stopping: StoppingCriteria
    partition: Partition
    scheduler: str | None
    n_jobs: int | None
    verbose: int
    covariance_type: Literal["classical", "robust"] | None = None  # None for no standard errors
    threshold: float | ThresholdRule | None = None
    weight_type: str | None = None
    firth: bool = False
    cluster_column: Any = None  # a table's `cluster_by`, for messages

    @property
    def is_penalized(self) -> bool:
        Cs = self.penalty.Cs if isinstance(self.penalty, SearchConfig) else self.penalty.C
        return bool(np.min(Cs) < math.inf)

    @property
    def has_l1(self) -> bool:
        penalty = self.penalty
        return any(penalty.l1_ratios if isinstance(penalty, SearchConfig) else [penalty.l1_ratio])

    @property
    def fixed_threshold(self) -> float:
        """The threshold to predict with, until a `ThresholdRule` has chosen one."""
        return self.threshold if isinstance(self.threshold, float) else 0.5

    @property
    def fold_count(self) -> int:
        """The number of folds that the fit needs, or 0. It is undefined if `cv` is a splitter."""
        if isinstance(self.penalty, SearchConfig):
            return int(self.penalty.cv)
        return _THRESHOLD_FOLD_COUNT if isinstance(self.threshold, ThresholdRule) else 0

    def validate_trials(self) -> None:
        """Raise `ValueError` if the fit cannot take rows with `trials`."""
        if self.resampling:
            raise ValueError(
                "`resample` draws rows of one class each, but a row with `trials` can hold both. "
                "Use `class_weight` instead"
            )

    def get_checkpoint_settings(self) -> dict[str, Any]:
        """Return `options`, with each object replaced by a value that another run can compare."""
        # Only C is recorded, so that either spelling of the strength resumes the other's run.
        settings = {k: v for k, v in self.options.items() if k not in ("alpha", "alphas")}
        if callable(settings.get("scoring")):
            settings["scoring"] = "a callable"  # its repr can contain a memory address
        if not isinstance(settings["random_state"], Integral | None):
            settings["random_state"] = self.solver.seed
        if not isinstance(settings.get("cv"), Integral | None):
            settings["cv"] = "given folds"
        for name in ARRAY_OPTION_NAMES:
            if np.ndim(settings[name]):
                values = np.asarray(settings[name], float).tobytes()
                settings[name] = f"<array {hashlib.sha256(values).hexdigest()[:16]}>"
        return settings


def build_fit_config(options: dict[str, Any], has_clusters: bool = False) -> FitConfig:
    """Return the configuration for `options`, which has every parameter of `LogisticRegression`.

    `cluster_by`, for which `has_clusters` stands, and `weight_type` imply `standard_errors`.
    """
    validate_options(ESTIMATOR_OPTIONS, options)
    C, l1_ratio = penalty = resolve_penalty(options)
    config = _build_config(options, penalty, is_ridge=math.inf > C and not l1_ratio, solve_count=1)
    if options["weight_type"] or options["firth"]:
        config = replace(config, weight_type=options["weight_type"], firth=bool(options["firth"]))
    _validate_penalty(config, C, l1_ratio)
    if config.firth:
        config = _enable_firth(config, C)
    requests = {name: options[name] for name in ("standard_errors", "weight_type")}
    if names := [
        name for name, value in (requests | {"cluster_by": has_clusters}).items() if value
    ]:
        return _enable_inference(config, C, options["standard_errors"] == "robust", names[0])
    return config


def build_search_config(options: dict[str, Any]) -> FitConfig:
    """Return the configuration for `options`, with every parameter of `LogisticRegressionCV`."""
    validate_options(ESTIMATOR_OPTIONS, options)
    penalty, ratios = options["penalty"], options["l1_ratios"]
    if penalty is None:
        raise ValueError("`penalty=None` leaves no penalty to choose. Use LogisticRegression")
    l1_ratios = [_resolve_l1_ratio(r, penalty) for r in ([None] if ratios is None else ratios)]
    if penalty == "l1" and len(l1_ratios) > 1:
        raise ValueError(f"`penalty='l1'` contradicts `l1_ratios={ratios}`. Omit `penalty`")
    Cs = resolve_Cs(options["Cs"], options["alphas"])
    # These are scikit-learn's meanings of `cv=None` and `scoring=None`.
    cv = _DEFAULT_FOLD_COUNT if options["cv"] is None else options["cv"]
    search = SearchConfig(Cs, l1_ratios, cv, options["scoring"] or "accuracy", options["refit"])
    fold_count = int(cv) if isinstance(cv, Integral) else _DEFAULT_FOLD_COUNT
    solve_count = len(l1_ratios) * (Cs if isinstance(Cs, int) else len(Cs)) * fold_count
    config = _build_config(options, search, not any(l1_ratios), solve_count)
    for l1_ratio in l1_ratios:
        _validate_penalty(config, 1.0, l1_ratio)
    return config


def resolve_penalty(options: dict[str, Any]) -> FixedPenalty:
    """Combine the options `C`, `alpha`, `penalty` and `l1_ratio`."""
    alpha, penalty = options["alpha"], options["penalty"]
    C = resolve_C(options["C"], alpha)
    if penalty is None and alpha:
        raise ValueError(f"`penalty=None` contradicts `alpha={alpha}`. Set only one of them")
    if penalty is None and C not in (1, math.inf):
        raise ValueError(f"`C={C}` has no effect with `penalty=None`. Set only one of them")
    l1_ratio = _resolve_l1_ratio(options["l1_ratio"], penalty)
    return FixedPenalty(math.inf if penalty is None else C, l1_ratio)


def _build_config(
    options: dict[str, Any], penalty: FixedPenalty | SearchConfig, is_ridge: bool, solve_count: int
) -> FitConfig:
    """`is_ridge` and `solve_count` inform the cost model of `partition="auto"`."""
    solver, learning_rate = options["solver"], options["learning_rate"]
    validate_learning_rate(solver, learning_rate)
    validate_bound_order(options["lower_bounds"], options["upper_bounds"])
    return FitConfig(
        options=with_resolved_strength(options),
        penalty=penalty,
        penalty_name=options["penalty"] if options["penalty"] in PENALTIES else DEFAULT_PENALTY,
        fit_intercept=bool(options["fit_intercept"]),
        class_weight=options["class_weight"],
        one_vs_rest=options["multi_class"] == "ovr",
        resampling=_resolve_resampling(options),
        solver=SolverConfig(solver, learning_rate, _draw_seed(options["random_state"])),
        stopping=StoppingCriteria(float(options["tol"]), int(options["max_iter"])),
        partition=_resolve_partition(options, is_ridge, solve_count),
        scheduler=options["scheduler"],
        n_jobs=options["n_jobs"],
        verbose=options["verbose"],
    )


def _enable_firth(config: FitConfig, C: float) -> FitConfig:
    if math.inf > C:
        raise ValueError(
            f"`firth=True` is a penalty of its own, so it needs `C=inf`, but got `C={C:g}`"
        )
    if config.solver.name != "auto":
        raise ValueError(
            f"`firth=True` has its own solver, but got `solver={config.solver.name!r}`"
        )
    return replace(config, partition="row") if callable(config.partition) else config


def _enable_inference(config: FitConfig, C: float, is_robust: bool, option: str) -> FitConfig:
    if math.inf > C:
        raise ValueError(
            f"`{option}` needs `C=inf` or `alpha=0`, but got `C={C:g}`: a penalty biases "
            "the coefficients, which invalidates their standard errors and p-values"
        )
    # Class weights and resampling are not frequencies, so the weighted loss is no likelihood.
    is_robust = is_robust or bool(config.class_weight or config.resampling)
    return replace(
        config,
        partition="row" if callable(config.partition) else config.partition,
        covariance_type="robust" if is_robust else "classical",
        stopping=replace(config.stopping, tol=min(config.stopping.tol, _MAX_INFERENCE_TOL)),
    )


def _draw_seed(random_state: Any) -> int:
    if random_state is None:
        return 0
    if isinstance(random_state, Integral):
        random_state = np.random.RandomState(int(random_state))
    return int(random_state.randint(2**31))


def _resolve_resampling(options: dict[str, Any]) -> Resampling | None:
    resample, ratio = options["resample"], options["resample_ratio"]
    if resample is None:
        if ratio != 1:
            raise ValueError(f"`resample_ratio={ratio}` has no effect without `resample`")
        return None
    if options["class_weight"]:
        raise ValueError(
            f"`resample={resample!r}` and `class_weight={options['class_weight']!r}` "
            "are mutually exclusive, because each compensates for the class imbalance"
        )
    if not options["fit_intercept"]:
        raise ValueError(
            f"`resample={resample!r}` corrects the intercept, so it needs `fit_intercept=True`"
        )
    return Resampling(resample == "under", float(ratio))


def _resolve_l1_ratio(l1_ratio: float | None, penalty: str | None) -> float:
    """`l1_ratio=0` is the default, so it does not contradict `penalty="l1"`."""
    if penalty == "elasticnet" and l1_ratio is None:
        raise ValueError("`penalty='elasticnet'` needs an `l1_ratio`")
    if penalty in (UNSET, *PENALTIES):
        return float(l1_ratio or 0)
    implied_ratio = float(penalty == "l1")
    if l1_ratio and l1_ratio != implied_ratio:
        raise ValueError(f"`penalty={penalty!r}` contradicts `l1_ratio={l1_ratio}`. Omit `penalty`")
    return implied_ratio


def _validate_penalty(config: FitConfig, C: float, l1_ratio: float) -> None:
    terms = build_penalty(config.penalty_name, C, l1_ratio).terms
    validate_penalty_support(config.solver.name, terms)
    validate_constraint_support(config, config.options)


def validate_constraint_support(config: FitConfig, options: dict[str, Any]) -> None:
    """Raise `ValueError` if the solver cannot honor a constraint that is set in `options`."""
    for name, term in _CONSTRAINT_TERMS.items():
        if options.get(name) is None:
            continue
        if config.firth:
            raise ValueError(f"`firth=True` and `{name}` are mutually exclusive")
        validate_penalty_support(config.solver.name, term)


def _resolve_partition(options: dict[str, Any], is_ridge: bool, solve_count: int) -> Partition:
    """Replace "auto" with the cost model, which chooses a grid once it has the data's profile."""
    partition, solver = options["partition"], options["solver"]
    requires_full_rows = SOLVERS[solver].requires_full_rows
    if not isinstance(partition, str):
        partition = int(partition[0]), int(partition[1])
    splits_columns = partition == "column" or (isinstance(partition, tuple) and partition[1] > 1)
    if requires_full_rows and splits_columns:
        raise ValueError(
            f"`solver={solver!r}` needs whole rows, which `partition={partition!r}` splits. "
            "Set `partition='row'` or `solver='newton-cg'`"
        )
    if partition != "auto":
        return partition
    if requires_full_rows:
        return "row"
    return AutoPartitioner(solver == "auto", is_ridge, solve_count)
