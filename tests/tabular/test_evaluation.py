import dask.dataframe as dd
import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import dump_svmlight_file

from dist_logreg import train
from tests.support import make_problem
from tests.table_support import make_customers


def compute_expected_metrics(model, frame, weights=None):
    y = frame.left == "yes"
    probabilities = model.predict_proba(frame)[:, 1]
    options = {"sample_weight": weights}
    return pytest.approx(
        [
            metrics.log_loss(y, probabilities, **options),
            metrics.f1_score(y, probabilities > model.threshold_, **options),
            metrics.roc_auc_score(y, probabilities, **options),
            metrics.average_precision_score(y, probabilities, **options),
        ]
    )


def get_metrics(evaluation):
    return [evaluation.log_loss, evaluation.f1, evaluation.roc_auc, evaluation.average_precision]


@pytest.fixture(scope="module")
def model():
    return train(make_customers(), "left", threshold=0.3)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("cache_bytes", [1 << 20, 2000])
def test_metrics_match_scikit_learn_for_every_source(
    model, backend, working_directory, monkeypatch, cache_bytes
):
    monkeypatch.setattr("dist_logreg.tabular.evaluation._MAX_CACHE_BYTES", cache_bytes)
    frame = make_customers(seed=1)
    expected = compute_expected_metrics(model, frame)
    frame.to_csv("new.csv", index=False)
    frame.iloc[:, ::-1].to_parquet("new.parquet", row_group_size=90)
    for data in "new.csv", "new.parquet", frame, dd.from_pandas(frame, 3):
        assert get_metrics(model.evaluate(data)) == expected


def test_weight_defaults_to_the_training_column(caplog):
    frame = make_customers().assign(w=np.arange(400) % 3)
    model = train(frame, "left", weight=-1)
    assert get_metrics(model.evaluate(frame)) == compute_expected_metrics(model, frame, frame.w)
    assert get_metrics(model.evaluate(frame, weight="age")) == compute_expected_metrics(
        model, frame, frame.age
    )
    assert get_metrics(model.evaluate(frame.drop(columns="w"))) == compute_expected_metrics(
        model, frame
    )
    assert "no column 'w'" in caplog.text


@pytest.mark.parametrize(
    ("training_labels", "evaluation_labels"),
    [
        (["no", "yes"], [" NO", "Yes "]),
        ([0, 1], ["0.0", "+1"]),
        ([False, True], ["false", "TRUE"]),
        ([False, True], [0, 1]),
    ],
)
def test_labels_are_parsed_as_in_training(working_directory, training_labels, evaluation_labels):
    frame = make_customers()
    codes = (frame.left == "yes").to_numpy(int)
    model = train(frame.assign(left=np.array(training_labels)[codes]), "left")
    frame.assign(left=np.array(evaluation_labels)[codes]).to_csv("new.csv", index=False)
    assert get_metrics(model.evaluate("new.csv")) == compute_expected_metrics(model, frame)


def test_unknown_label_raises_and_blank_labels_are_counted(
    model, backend, working_directory, caplog
):
    frame = make_customers()
    frame.loc[:4, "left"] = None
    frame.to_csv("blank.csv", index=False)
    assert model.evaluate("blank.csv").rows == 395
    assert "5 rows with no label" in caplog.text
    frame.loc[9, "left"] = "maybe"
    frame.to_csv("unknown.csv", index=False)
    with pytest.raises(ValueError, match=r"unknown\.csv, line 11.*'maybe' is not one of"):
        model.evaluate("unknown.csv")
    with pytest.raises(ValueError, match="no column 'left'"):
        model.evaluate(frame.drop(columns="left"))
    with pytest.raises(ValueError, match="no row with a label"):
        model.evaluate(frame[:5])


def test_libsvm_evaluation_allows_an_absent_class(working_directory):
    X, y = make_problem(class_count=3, density=0.5)
    dump_svmlight_file(X, y, "all")
    dump_svmlight_file(X[y > 0], y[y > 0], "some")
    model = train("all")
    evaluation, probabilities = model.evaluate("some"), model.predict_proba("some")
    assert evaluation.log_loss == pytest.approx(
        metrics.log_loss(y[y > 0], probabilities, labels=[0, 1, 2])
    )
    assert evaluation.per_class().roc_auc.isna().tolist() == [True, False, False]
    areas = [metrics.roc_auc_score(y[y > 0] == k, probabilities[:, k]) for k in (1, 2)]
    assert evaluation.roc_auc == pytest.approx(np.mean(areas))
