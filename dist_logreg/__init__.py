"""Row- and column-parallel logistic regression on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dist_logreg.distributed.dask.tls_errors import isolate_tls_errors

if TYPE_CHECKING:
    from dist_logreg.comparison.runner import compare
    from dist_logreg.distributed.local_cluster.cluster import local_cluster
    from dist_logreg.estimator.classifier import LogisticRegression
    from dist_logreg.estimator.cross_validated import LogisticRegressionCV
    from dist_logreg.tabular.classifier import TableClassifier
    from dist_logreg.tabular.model import Model, load
    from dist_logreg.tabular.training import train

__version__ = "0.2.0"
__all__ = [
    "LogisticRegression",
    "LogisticRegressionCV",
    "Model",
    "TableClassifier",
    "compare",
    "load",
    "local_cluster",
    "train",
]

# On import, so that it precedes any cluster that the caller starts, and so that a Dask process
# needs only to import this package.
isolate_tls_errors()

# Imported on first use: workers import this package, and should not pay for scikit-learn.
_MODULES = {
    "LogisticRegression": "estimator.classifier",
    "LogisticRegressionCV": "estimator.cross_validated",
    "Model": "tabular.model",
    "TableClassifier": "tabular.classifier",
    "compare": "comparison.runner",
    "load": "tabular.model",
    "train": "tabular.training",
    "local_cluster": "distributed.local_cluster.cluster",
}


def __getattr__(name: str) -> Any:
    if name in ("metrics", "plots"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
