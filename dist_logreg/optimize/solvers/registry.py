"""The solvers by name, with their capabilities. Option validation reads this registry."""

from collections.abc import Callable, Iterator

from dist_logreg.distributed.queued_calls import DistributedValue
from dist_logreg.optimize.objective import Objective
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.preconditioners.config import MIN_BUDGET, configure_exact
from dist_logreg.optimize.solvers.coordinate_descent import iterate_coordinate_descent
from dist_logreg.optimize.solvers.exact_newton import iterate_exact_newton
from dist_logreg.optimize.solvers.gradient_descent import iterate_gradient_descent
from dist_logreg.optimize.solvers.interface import Iterate, Solver, SolverConfig
from dist_logreg.optimize.solvers.lbfgs import iterate_lbfgs
from dist_logreg.optimize.solvers.newton import (
    is_hessian_cheap,
    iterate_newton_cg,
    iterate_newton_cholesky,
)
from dist_logreg.optimize.solvers.saga import iterate_saga


def _iterate_exact_hessian(
    objective: Objective, theta: DistributedValue, config: SolverConfig, tol: float
) -> Iterator[Iterate]:
    iterates = iterate_newton_cholesky(objective, theta, config, tol)  # validates the size of H
    if objective.config.penalty.requires_proximal_steps:
        return iterate_exact_newton(objective, theta, MIN_BUDGET)
    return iterates


_ELASTIC_NET = PenaltyTerm.L1 | PenaltyTerm.L2
_ALL_TERMS = _ELASTIC_NET | PenaltyTerm.QUADRATIC | PenaltyTerm.COLUMNWISE
_LBFGS = Solver(iterate_lbfgs, _ALL_TERMS)
_SEPARABLE_TERMS = _ELASTIC_NET | PenaltyTerm.BOUNDS | PenaltyTerm.FACTORS
_COORDINATE_DESCENT = Solver(iterate_coordinate_descent, _SEPARABLE_TERMS, copies_data=True)
_SAGA = Solver(iterate_saga, _SEPARABLE_TERMS, copies_data=True)

# Each key is a value of the `solver` option. scikit-learn's names for variants of one algorithm
# share an entry.
SOLVERS: dict[str, Solver] = {
    "auto": _LBFGS,  # unless `choose_solver` prefers Newton's method
    "gd": Solver(
        iterate_gradient_descent,
        _ALL_TERMS,
        accepts_learning_rate=True,
        starts_at_zero=True,
    ),
    "lbfgs": _LBFGS,
    "newton-cg": Solver(iterate_newton_cg, PenaltyTerm.L2 | PenaltyTerm.QUADRATIC),
    "newton-cholesky": Solver(
        _iterate_exact_hessian, PenaltyTerm.L2 | PenaltyTerm.COLUMNWISE, requires_full_rows=True
    ),
    "newton-cd": _COORDINATE_DESCENT,
    "newton-cd-gram": _COORDINATE_DESCENT,
    "liblinear": _COORDINATE_DESCENT,
    "sag": _SAGA,
    "saga": _SAGA,
}

_OPTION_DESCRIPTIONS = {
    PenaltyTerm.BOUNDS: "bounds on the coefficients",
    PenaltyTerm.FACTORS: "`penalty_factor`",
    PenaltyTerm.PRIOR: "`prior`",
}


def choose_solver(objective: Objective) -> str:
    """Return the name of the solver that solver="auto" runs on `objective`."""
    use_newton = (
        objective.config.penalty.terms in SOLVERS["newton-cholesky"].penalty_terms
        and objective.layout.has_whole_theta
        and is_hessian_cheap(objective, configure_exact(objective))
    )
    return "newton-cholesky" if use_newton else "lbfgs"


def validate_penalty_support(name: str, terms: PenaltyTerm) -> None:
    """Raise `ValueError` unless the solver `name` supports all of `terms`."""
    if unsupported := terms & ~SOLVERS[name].penalty_terms:
        kinds = " or ".join(str(term.name) for term in unsupported)
        options = [text for term, text in _OPTION_DESCRIPTIONS.items() if term in unsupported]
        subject = " or ".join(options) or f"a penalty with {kinds} terms"
        raise ValueError(
            f"`solver={name!r}` does not support {subject}; solvers that do: "
            + _format_solvers(lambda solver: terms in solver.penalty_terms)
        )


def validate_learning_rate(name: str, learning_rate: float | None) -> None:
    """Raise `ValueError` if the solver `name` would ignore `learning_rate`."""
    if learning_rate is not None and not SOLVERS[name].accepts_learning_rate:
        raise ValueError(
            f"`solver={name!r}` does not use `learning_rate={learning_rate}`; solvers that do: "
            + _format_solvers(lambda solver: solver.accepts_learning_rate)
        )


def _format_solvers(predicate: Callable[[Solver], bool]) -> str:
    return ", ".join(repr(name) for name, solver in SOLVERS.items() if predicate(solver))
