"""Recognise digits with softmax and one-vs-rest on a local cluster, and draw a sample.

python scripts/run.py scripts/digits.py [FILE] [--picture digits.png]
"""

import argparse
import math

import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dist_logreg

SAMPLE_SIZE = 6


def draw_sample(model: dist_logreg.Model, sample: pd.DataFrame, path: str) -> None:
    image_size = math.isqrt(sample.shape[1] - 1)
    figure = Figure(figsize=(2 * len(sample), 4), layout="constrained")
    axes = figure.subplots(2, len(sample), squeeze=False, sharey="row").T
    predicted, probabilities = model.predict(sample), model.predict_proba(sample)
    for (image, bars), row, digit, row_probabilities in zip(
        axes, sample.to_numpy(), predicted, probabilities, strict=True
    ):
        image.imshow(row[1:].reshape(image_size, image_size), cmap="gray_r")
        image.set(title=f"predicted {digit}, actual {row[0]:g}", xticks=[], yticks=[])
        bars.bar(model.classes_, row_probabilities)
        bars.set(xticks=model.classes_, ylim=(0, 1))
    axes[0, 1].set_ylabel("probability")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="CSV file with the label, then 784 pixels")
    parser.add_argument("--picture", default="digits.png", help="image file for the sample")
    arguments = parser.parse_args()
    if arguments.file:
        table = pd.read_csv(arguments.file)
    else:
        table, labels = load_digits(return_X_y=True, as_frame=True)
        table.insert(0, "label", labels)
    if math.isqrt(pixel_count := table.shape[1] - 1) ** 2 != pixel_count:
        parser.error(f"expected a label and a square number of pixels; got {pixel_count} pixels")
    training, test = train_test_split(
        table, test_size=0.2, stratify=table.iloc[:, 0], random_state=0
    )
    models = {}
    with dist_logreg.local_cluster(workers=2):
        for name, multi_class in ("softmax", "multinomial"), ("one-vs-rest", "ovr"):
            models[name] = dist_logreg.train(training, 0, scale="minmax", multi_class=multi_class)
            is_correct = models[name].predict(test) == test.iloc[:, 0]
            print(f"{name}: test accuracy {is_correct.mean():.4f}")
    draw_sample(models["softmax"], test[:SAMPLE_SIZE], arguments.picture)
    print(f"drew a sample in {arguments.picture}")


if __name__ == "__main__":
    main()
