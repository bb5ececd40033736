"""pandas and scikit-learn as a peer of `dist-logreg train`. `file_peers` gives the arguments."""

import pickle
import sys
import warnings
from pathlib import Path

import pandas as pd
from benchmarking.clicks import CATEGORICAL_COLUMNS, LABEL, NUMERIC_COLUMNS
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def main(path: str, held_out_path: str, model_path: str, solver: str, max_iter: str) -> None:
    warnings.simplefilter("ignore")
    table, levels = pd.read_csv(path, engine="pyarrow"), {}
    # OneHotEncoder is several times faster on integer codes than on strings.
    for name in CATEGORICAL_COLUMNS:
        table[name], levels[name] = pd.factorize(table[name])
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMERIC_COLUMNS),
        (MissingIndicator(), NUMERIC_COLUMNS),
        (OneHotEncoder(handle_unknown="ignore"), CATEGORICAL_COLUMNS),
    )
    classifier = LogisticRegression(solver=solver, max_iter=int(max_iter), tol=0)
    model = make_pipeline(encoder, classifier).fit(table, table[LABEL])
    Path(model_path).write_bytes(pickle.dumps((levels, model)))
    print("saved", flush=True)
    table = pd.read_csv(held_out_path, engine="pyarrow")
    for name in CATEGORICAL_COLUMNS:
        table[name] = levels[name].get_indexer(table[name])
    print(log_loss(table[LABEL], model.predict_proba(table)))


if __name__ == "__main__":
    main(*sys.argv[1:])
