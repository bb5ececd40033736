"""Compare `features="auto"` with the linear model and with gradient boosting, on held-out rows.

python scripts/run.py scripts/benchmark_auto.py DIRECTORY [TABLE ...]

DIRECTORY holds Parquet tables whose label column is `label`. The baselines are cached there.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import dist_logreg

type Split = list[pd.DataFrame]  # the training rows and the test rows


def split_table(path: Path) -> Split:
    table = pd.read_parquet(path)
    for name in table.select_dtypes(exclude=["number", "datetime"]):
        table[name] = table[name].astype("category")
    return train_test_split(table, test_size=0.25, random_state=0, stratify=table["label"])


def score_train(split: Split, **options: Any) -> dict[str, float]:
    training, test = split
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    model = dist_logreg.train(training, label="label", n_jobs=2, **options)
    return {
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": time.process_time() - start_cpu_time,
        "loss": log_loss(test["label"], model.predict_proba(test), labels=model.classes_),
        "term_count": model.formula_.count(" + ") + 1 if "features" in options else 0,
    }


def score_boosting(split: Split) -> float:
    """Boosting gets each date as a number, and also its hour, weekday and month."""
    X_train, X_test = (table.drop(columns="label") for table in split)
    for X in X_train, X_test:
        for name in X.select_dtypes("datetime"):
            for part in "hour", "day_of_week", "month":
                X[f"{name} {part}"] = getattr(X[name].dt, part)
            X[name] = X[name].astype("int64")
    model = HistGradientBoostingClassifier(max_iter=1000, early_stopping=True, random_state=0)
    return log_loss(split[1]["label"], model.fit(X_train, split[0]["label"]).predict_proba(X_test))


def load_baselines(path: Path, split: Split) -> tuple[float, float]:
    """Return the log-loss of the cross-validated linear model and that of boosting."""
    cache_path = path.with_suffix(".baselines.json")
    if not cache_path.exists():
        linear_loss = score_train(split, cv=5, scoring="neg_log_loss")["loss"]
        cache_path.write_text(json.dumps([linear_loss, score_boosting(split)]))
    return tuple(json.loads(cache_path.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("tables", nargs="*", help="names without .parquet; by default all")
    arguments = parser.parse_args()
    paths = [arguments.directory / f"{name}.parquet" for name in arguments.tables]
    print("| Table | Rows | Classes | Linear | Boosting | Auto | Closed | Terms | Wall s | CPU s |")
    fractions = []
    for path in paths or sorted(arguments.directory.glob("*.parquet")):
        split = split_table(path)
        linear, boosting = load_baselines(path, split)
        auto = score_train(split, features="auto")
        closed = "-"  # there is no distance to close if boosting is worse than the linear model
        if boosting < linear:
            fractions.append((linear - auto["loss"]) / (linear - boosting))
            closed = f"{fractions[-1]:.0%}"
        print(
            f"| {path.stem} | {sum(map(len, split)):,} | {split[0]['label'].nunique()} "
            f"| {linear:.4f} | {boosting:.4f} | {auto['loss']:.4f} | {closed} "
            f"| {auto['term_count']} | {auto['seconds']:.1f} | {auto['cpu_seconds']:.1f} |",
            flush=True,
        )
    if fractions:
        print(f"median of {len(fractions)} tables: {statistics.median(fractions):.0%}")


if __name__ == "__main__":
    main()
