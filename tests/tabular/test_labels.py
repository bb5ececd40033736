"""Variants of one class, and markers of a missing label."""

import numpy as np
import pandas as pd
import pytest

from dist_logreg import train
from dist_logreg.tabular.encoding.classes import find_missing_labels
from tests.table_support import assert_same_model, make_customers, write_sources

FRAME = make_customers(row_count=150)[["age", "plan", "left"]]


def fit_model(data, **options):
    return train(data, "left", tol=1e-10, **options)


@pytest.mark.usefixtures("small_batches")
def test_periods_and_missing_labels_give_the_clean_model(tmp_path):
    labels = FRAME.left.mask(FRAME.index > 40, FRAME.left + ".").mask(FRAME.index < 10, "NA")
    expected = fit_model(FRAME[10:])
    log_loss = expected.evaluate(FRAME[10:]).log_loss
    for source in write_sources(FRAME.assign(left=labels), tmp_path):
        assert_same_model(model := fit_model(source), expected)
        assert model.rows_["unlabelled"] == 10
        assert expected.evaluate(source).log_loss == pytest.approx(log_loss)


@pytest.mark.parametrize(
    ("trained", "evaluated"),
    [
        (["<=50K.", ">50K."], ["<=50K", ">50k"]),
        (["U.K.", "U.S."], ["U.K..", "U.S.."]),
        ([False, True], ["False.", "True."]),
        ([0, 1], ["0.0.", "1."]),
        ([3, 2**63 + 5], ["3", str(2**63 + 5)]),
        ([-(2**53) - 1, -(2**53)], [str(-(2**53) - 1), str(-(2**53))]),
    ],
)
def test_evaluation_matches_label_variants(trained, evaluated):
    codes = (FRAME.left == "yes").to_numpy(int)
    frame = FRAME.assign(left=pd.Series(trained).to_numpy()[codes])
    model = fit_model(frame, positive=evaluated[1] if trained[0] == "<=50K." else None)
    assert model.classes_.tolist() == trained
    evaluation = model.evaluate(frame.assign(left=np.array(evaluated)[codes]))
    assert evaluation.log_loss == model.evaluate(frame).log_loss


def test_exact_labels_keep_every_variant():
    frame = FRAME.assign(left=np.resize(["no", "no.", "NA", "yes"], len(FRAME)))
    model = fit_model(frame, exact_labels=True)
    assert model.classes_.tolist() == ["NA", "no", "no.", "yes"]
    # Earlier releases found these classes without the option.
    expected = model.evaluate(frame).log_loss
    model.state.settings["exact_labels"] = False
    assert model.evaluate(frame).log_loss == expected


@pytest.mark.parametrize(
    ("classes", "missing"),
    [
        ("yes no", "NA N/A #N/A <NA> NaN null NULL None none ? - . \\N NA."),
        ("YES NO", "NA"),
        ("Y N", "NA ?"),
        ("OK KO", "NA"),
        ("Yes No", "None"),
        ("cat dog", "nan NaT None"),
        ("GOOD BAD", "NA"),
        ("EU AS NA", "N/A null"),
        ("EMEA APAC NA", ""),
        ("Na Cl Fe K", "NA"),
        ("none mild severe", "NA"),
        ("None Insomnia Apnea", ""),
        ("+ -", "?"),
        ("- attack", ""),
        (", ! . ?", ""),
    ],
)
def test_a_marker_is_a_class_only_among_similar_classes(classes, missing):
    assert find_missing_labels({*classes.split(), *missing.split()}) == set(missing.split())


def test_a_code_that_the_model_lacks_is_not_a_missing_label():
    frame = FRAME.assign(left=np.resize(["EU", "AS", "NA"], len(FRAME)))
    assert fit_model(frame).evaluate(frame).rows == len(frame)
    with pytest.raises(ValueError, match="'NA' is not one of the model's classes"):
        fit_model(frame[frame.left != "NA"]).evaluate(frame)


@pytest.mark.parametrize("classes", [("no", "yes"), (0, 1)])
def test_unlabelled_rows_do_not_decide_the_kind_of_a_column(tmp_path, classes):
    frame = FRAME.assign(left=FRAME.left.map(dict(zip(("no", "yes"), classes, strict=True))))
    unlabelled = pd.concat([frame, frame]).assign(age="pending", left="NA")
    pd.concat([frame, unlabelled]).to_csv(tmp_path / "table.csv", index=False)
    assert_same_model(fit_model(tmp_path / "table.csv"), fit_model(frame))
