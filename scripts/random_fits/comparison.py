"""Compare the fit of one random problem with an independently computed optimum."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_logreg import LogisticRegression
from dist_logreg.optimize.penalties.base import PenaltyTerm
from dist_logreg.optimize.solvers.registry import SOLVERS

from .problems import add_constraints, draw_problem
from .reference import compute_objective, find_optimum

MAX_GAP = 1e-6


@dataclass(frozen=True)
class Comparison:
    seed: int
    traits: list[str]
    is_converged: bool
    gap: float
    messages: list[str]

    @property
    def verdict(self) -> str:
        if self.is_converged and not self.gap <= MAX_GAP:
            return "falsely converged"
        if self.messages or not self.is_converged:
            return "warned"
        return "below the reference" if self.gap < -MAX_GAP else "optimal"


def compare_with_optimum(seed: int, is_constrained: bool = False, **options: Any) -> Comparison:
    problem = draw_problem(seed)
    problem = add_constraints(problem, seed) if is_constrained else problem
    if PenaltyTerm.L1 not in SOLVERS[options.get("solver", "auto")].penalty_terms:
        problem.parameters["l1_ratio"] = 0.0
    if options.get("solver") == "newton-cholesky":
        problem.parameters["partition"] = "row"
    model = LogisticRegression(**problem.parameters | options)
    with warnings.catch_warnings(record=True, action="always") as records:
        model.fit(problem.X, problem.y, problem.sample_weight)
    with np.errstate(all="ignore"):
        optimum = compute_objective(problem, *find_optimum(problem))
    gap = compute_objective(problem, model.coef_, model.intercept_) / optimum - 1
    messages = [str(record.message) for record in records]
    return Comparison(seed, problem.traits, model.converged_, gap, messages)
