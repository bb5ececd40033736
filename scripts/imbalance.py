"""Compare strategies for class imbalance on a table, over seeded test splits.

python scripts/run.py scripts/imbalance.py FILE [--label COL]
"""

import argparse

import pandas as pd

import dist_logreg

STRATEGIES = {
    "none": {},
    "class_weight=balanced": {"class_weight": "balanced"},
    "resample=under": {"resample": "under"},
    "resample=under, ratio 0.1": {"resample": "under", "resample_ratio": 0.1},
    "resample=over": {"resample": "over"},
    "threshold=f1": {"threshold": "f1"},
    "threshold=recall=0.8": {"threshold": "recall=0.8"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--label", default="-1", help="label column (default: the last)")
    parser.add_argument("--splits", type=int, default=20)
    arguments = parser.parse_args()

    def compute_mean_scores(options: dict) -> pd.Series:
        models = (
            dist_logreg.train(
                arguments.file, arguments.label, test_size=0.3, random_state=seed, **options
            )
            for seed in range(arguments.splits)
        )
        return pd.DataFrame([model.test_scores_ for model in models]).mean()

    table = pd.DataFrame(
        {name: compute_mean_scores(options) for name, options in STRATEGIES.items()}
    ).T
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
