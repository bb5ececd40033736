import gzip
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import dump_svmlight_file

from dist_logreg import load, train
from tests.support import assert_same_fit, fit_reference, make_problem, parametrize_layouts

pytestmark = pytest.mark.usefixtures("working_directory")


@parametrize_layouts("column")
@pytest.mark.usefixtures("small_batches", "backend")
def test_fit_matches_the_reference_on_unscaled_features(partition):
    X, y = make_problem(class_count=3, density=0.5)
    dump_svmlight_file(X, y, "data", zero_based=False, comment="a note", query_id=y)
    model, reference_model = train("data", tol=1e-10, partition=partition), fit_reference(X, y)
    assert_same_fit(model, reference_model)
    for data in "data", X:
        assert_allclose(model.predict_proba(data), reference_model.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize(
    ("second_content", "X", "terms"),
    [
        (b"-1 3:7\r\n\r\n", [[0.5, 2, 0], [0, 0, 7]], ["x1", "x2", "x3"]),
        (b"-1 0:7 # a note\n", [[0, 0.5, 2], [7, 0, 0]], ["x0", "x1", "x2"]),
    ],
)
@pytest.mark.usefixtures("backend")
def test_index_base_and_feature_count_are_shared_by_all_files_and_saved(
    working_directory, second_content, X, terms
):
    (working_directory / "a").write_bytes(b"+1 2:2 1:0.5\n")
    (working_directory / "b.gz").write_bytes(gzip.compress(second_content))
    train(["a", "b.gz"], tol=1e-10).save("model")
    model, reference_model = load("model"), fit_reference(np.array(X), [1, -1])
    assert (model.terms_, model.classes_.tolist()) == (terms, [-1, 1])
    assert_allclose(model.predict_proba("a"), reference_model.predict_proba(X[:1]), atol=1e-8)


def test_index_base_detection_includes_test_rows(working_directory):
    (working_directory / "a").write_text("1 0:1\n" + "1 1:1\n0 1:2\n" * 5)
    assert all(train("a", test_size=0.5, random_state=seed).terms_[0] == "x0" for seed in range(6))


def test_features_beyond_the_model_are_ignored_and_counted(working_directory, caplog):
    (working_directory / "a").write_text("1 1:1 2:1\n0 2:3\n")
    (working_directory / "b").write_text("1 1:1 2:1 3:5 900:1\n0 2:3 4:1\n")
    model = train("a")
    assert_allclose(model.predict_proba("b"), model.predict_proba("a"))
    assert "3 values at indices that the model" in caplog.text
    (working_directory / "b").write_text("1 1:1\n0 0:3\n")
    with pytest.raises(ValueError, match="b, line 2: it uses index 0"):
        model.predict("b")


def test_unused_indices_have_no_coefficients(working_directory):
    (working_directory / "a").write_text("1 5:1 2000000000:1\n0 5:3\n")
    train("a", tol=1e-10).save("model")
    model = load("model")
    assert model.terms_ == ["x5", "x2000000000"]
    assert_same_fit(model, fit_reference(np.array([[1, 1], [3, 0.0]]), [1, 0]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 1000000000000:1", "line 3: '1000000000000:1' has an index above"),
        ("0 1:1 oops", "line 3: 'oops' does not match the LIBSVM format"),
        ("0 -1:1", "line 3: '-1:1' does not match"),
        ("0,1 1:1", "line 3: '0,1' does not match"),
        ("2:1 3:1", "line 3: '2:1' does not match"),
        ("0 1:1 2:x", "line 3: the value 'x' is not a finite number"),
        ("0 1:nan", "line 3: the value 'nan' is not a finite number"),
        ("0 2:1 1:1 2:5", "line 3: an index appears twice"),
    ],
)
def test_invalid_line_is_reported(working_directory, line, message):
    (working_directory / "a").write_text(f"1 1:1\n\n{line}\n")
    with pytest.raises(ValueError, match=re.escape(message)):
        train("a")


@pytest.mark.parametrize("option", [{"scale": "standard"}, {"label": "y"}, {"separator": ","}])
def test_table_option_is_rejected(working_directory, option):
    (working_directory / "a").write_text("1 1:1\n0 1:2\n")
    with pytest.raises(ValueError, match="does not apply to LIBSVM"):
        train("a", **option)
