"""The options that an update accepts, and those that it refuses before it reads a row."""

import re
from pathlib import Path

import numpy as np
import pytest

from dist_logreg import load, train
from dist_logreg.cli.app import app
from dist_logreg.tabular.training import TrainingJob
from tests.table_support import assert_same_model, make_customers

ROWS = make_customers()
OPTIONS = {"formula": "left ~ age + plan + town", "C": 0.5, "bounds": {"age": (0, np.inf)}}


@pytest.fixture(scope="module")
def prior():
    return train(ROWS, **OPTIONS)


@pytest.mark.parametrize(
    "options",
    [
        OPTIONS,
        {"formula": "left~town+age+plan", "alpha": 2, "bounds": {"age": (0, None)}},
        {"label": -1, "categorical": ["plan"], "drop": "income", "positive": "YES"},
        {"scale": "standard", "penalty": "l2", "fit_intercept": True, "solver": "lbfgs"},
    ],
)
def test_repeating_the_options_of_the_prior_changes_nothing(prior, options):
    model, expected = train(ROWS, prior=prior, **options), train(ROWS, prior=prior)
    assert_same_model(model, expected, 1e-2)
    assert model.settings_ | {"solver": "auto"} == prior.settings_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 2}, "`C=2` contradicts `prior`, which has `C=0.5`"),
        ({"l1_ratio": 1}, "`l1_ratio=1` contradicts"),
        ({"penalty": None}, "`penalty=None` contradicts"),
        ({"label": "member"}, "`label='member'` contradicts `prior`, which has `label='left'`"),
        ({"formula": "left ~ age"}, "`formula='left ~ age'` contradicts"),
        ({"features": "auto"}, "`features='auto'` contradicts"),
        ({"drop": "town"}, "`drop='town'` contradicts"),
        ({"categorical": "age"}, "`categorical='age'` contradicts"),
        ({"positive": "no"}, "`positive='no'` contradicts"),
        ({"scale": "none"}, "`scale='none'` contradicts"),
        ({"hash_buckets": 4}, "`hash_buckets=4` contradicts"),
        ({"fit_intercept": False}, "`fit_intercept=False` contradicts"),
        ({"bounds": {"age": (1, None)}}, "contradicts `prior`, which has `bounds="),
        ({"bounds": {}}, "`bounds={}` contradicts"),
        ({"cv": 3}, "`cv` and `prior` are mutually exclusive"),
        ({"init": "other.model"}, "`init` and `prior` are mutually exclusive"),
        ({"standard_errors": True}, "`standard_errors` and `prior` are mutually exclusive"),
        ({"firth": True}, "`firth` and `prior` are mutually exclusive"),
        ({"solver": "saga"}, "`solver='saga'` does not support"),
        ({"weight": "age"}, "`weight` names 'age', which has another role"),
        ({"weight": "absent"}, "has no column 'absent'"),
        ({"trials": "member"}, "`prior` has the classes 'no', 'yes'"),
        *(({"prior_weight": value}, "`prior_weight` must be") for value in (0, 1.5, np.nan, "1")),
        ({"prior": None, "prior_weight": 0.5}, "`prior_weight=0.5` has no effect without `prior`"),
        ({"prior": 3}, "`prior` must be a Model or its path, not int"),
        ({"prior": Path(__file__).parents[1] / "version-1-table.model"}, "retrain it"),
        ({"prior": Path(__file__).parents[1] / "version-2-dates.model"}, "retrain it"),
    ],
)
def test_invalid_options_are_refused_before_reading(prior, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        TrainingJob(ROWS, **{"prior": prior} | options)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (ROWS.replace({"left": {"no": "never"}}), "`prior` has other classes.*'never'"),
        (ROWS.assign(left=ROWS.member), "`prior` has other classes"),
        (ROWS.drop(columns="town"), "`prior` needs the columns.*no column 'town'"),
        (ROWS.assign(age="old"), "column 'age': 'old' is not a number"),
        (ROWS.assign(left=None), "no rows with a label"),
    ],
)
def test_invalid_rows_are_refused(prior, frame, message):
    with pytest.raises(ValueError, match=message):
        train(frame, prior=prior)


def test_checkpoint_belongs_to_one_prior(prior, tmp_path):
    def fail_to_save(model):
        raise OSError("the disk is full")

    options = {"prior": prior, "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(OSError, match="the disk is full"):
        TrainingJob(ROWS, **options).run(fail_to_save)
    expected = train(ROWS, prior=prior)
    for change in {"prior": expected}, {"prior_weight": 0.5}:
        with pytest.raises(ValueError, match="was made with `prior"):
            train(ROWS, **options | change)
    assert_same_model(train(ROWS, **options), expected)


def test_command_replaces_its_prior(prior, working_directory):
    ROWS[:50].to_csv("today.csv", index=False)
    prior.save("daily.model")
    line = "train today.csv --prior daily.model --prior-weight 0.9 --model daily.model"
    app(line.split(), standalone_mode=False)
    assert_same_model(load("daily.model"), train(ROWS[:50], prior=prior, prior_weight=0.9))
    with pytest.raises(ValueError, match=r"daily\.model"):
        train("today.csv", prior="daily.model", report="daily.model")
