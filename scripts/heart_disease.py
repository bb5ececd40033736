"""Train on the Heart Disease table, by row and by column, on a local cluster.

python scripts/run.py scripts/heart_disease.py FILE
"""

import argparse

import pandas as pd
from sklearn.model_selection import train_test_split

import dist_logreg

# These numeric columns hold category codes. Each name is given in English and in Chinese.
CATEGORICAL_COLUMNS = {
    "cp",
    "胸痛类型",
    "restecg",
    "静息心电图结果",
    "slope",
    "峰值ST段的斜率",
    "thal",
    "地中海贫血",
}
LABEL_COLUMNS = {"target", "是否患有心脏病"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", help="a UTF-8 CSV file with Chinese or English headers")
    table = pd.read_csv(parser.parse_args().file).rename(columns=str.strip)
    categorical, labels = (
        [name for name in table if name in names] for names in (CATEGORICAL_COLUMNS, LABEL_COLUMNS)
    )
    if (len(categorical), len(labels)) != (4, 1):
        parser.error(f"this is not the Heart Disease table: its columns are {list(table)}")
    training, test = train_test_split(table, test_size=0.3, random_state=42)
    with dist_logreg.local_cluster(workers=2):
        for partition in "row", "column":
            model = dist_logreg.train(
                training, labels[0], categorical=categorical, partition=partition
            )
            correct_count = (model.predict(test) == test[labels[0]]).sum()
            print(
                f"by {partition}: accuracy {correct_count / len(test):.4f} "
                f"({correct_count} of {len(test)})"
            )
    print(model.summary().to_string(index=False))
    if duplicate_count := len(test.merge(training.drop_duplicates())):
        print(
            f"{duplicate_count} of the test rows are also training rows, "
            "so the accuracy is overestimated."
        )


if __name__ == "__main__":
    main()
