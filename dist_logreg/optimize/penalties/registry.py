"""The penalties by name. To add one, subclass `Penalty` in a new file and list it here."""

from collections.abc import Callable

from dist_logreg.optimize.penalties.base import Penalty
from dist_logreg.optimize.penalties.elastic_net import ElasticNet

DEFAULT_PENALTY = "elasticnet"
# Each key is a value of the `penalty` option. Each factory receives the L1 and L2 weights.
PENALTIES: dict[str, Callable[[float, float], Penalty]] = {DEFAULT_PENALTY: ElasticNet}


def build_penalty(name: str, C: float, l1_ratio: float) -> Penalty:
    """Return the penalty `name`, divided by `C`. With C=inf it is zero, whatever `name` is."""
    strength = 1 / float(C)
    factory = PENALTIES[name] if strength else ElasticNet
    return factory(l1_ratio * strength, (1 - l1_ratio) * strength)
