"""Signatures, docstrings, flags and messages all follow from the declared options."""

import inspect

import pytest
from dask.base import tokenize
from typer.main import get_command

from dist_logreg import LogisticRegression, LogisticRegressionCV, train
from dist_logreg.cli.app import app
from dist_logreg.cli.options import replace_options_with_flags
from tests.support import ROOT, make_binary_data
from tests.table_support import assert_same_model, make_customers


def test_train_signature_and_docstring_name_every_estimator_parameter():
    parameters = inspect.signature(train).parameters
    assert list(parameters)[:2] == ["data", "label"]
    assert parameters.keys() >= LogisticRegression().get_params().keys()
    assert parameters.keys() >= LogisticRegressionCV().get_params().keys()
    assert (parameters["min_count"].default, parameters["cv"].default) == (1, None)
    assert [name for name in parameters if f"\n{name} : " not in train.__doc__] == []


@pytest.mark.parametrize("options", [{"alpha": 3}, {"cv": 2, "C": [0.1, 1]}])
def test_passing_the_defaults_of_train_changes_nothing(options):
    frame = make_customers()
    arguments = inspect.signature(train).bind(frame, "left", **options)
    arguments.apply_defaults()
    assert_same_model(train(*arguments.args, **arguments.kwargs), train(frame, "left", **options))


@pytest.mark.parametrize("estimator_class", [LogisticRegression, LogisticRegressionCV])
def test_unknown_parameter_is_reported_under_the_public_class(estimator_class):
    with pytest.raises(TypeError, match=rf"^{estimator_class.__name__}\(\) got .* 'colour'"):
        estimator_class(colour=1)


def test_dask_distinguishes_estimators_by_their_fitted_attributes():
    models = [LogisticRegression().fit(*make_binary_data(seed=seed)) for seed in (0, 1)]
    assert tokenize(models[0]) != tokenize(models[1])


def test_only_these_options_of_train_have_no_flag():
    flags = {parameter.name for parameter in get_command(app).commands["train"].params}
    assert inspect.signature(train).parameters.keys() - flags == {
        *("Cs", "alphas", "l1_ratios", "verbose"),  # --C, --alpha, --l1-ratio and --quiet
        *("penalty", "dual", "intercept_scaling", "use_legacy_attributes", "refit", "warm_start"),
        *("lower_bounds", "upper_bounds"),  # a table takes `bounds` instead
    }


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("set `date_order='dmy'` or `decimal=','`", "set --date-order dmy or --decimal ,"),
        ("`exact_labels=True`, `header=False`", "--exact-labels, --no-header"),
        ("`standard_errors` needs `C=inf`", "--standard-errors needs --C inf"),
        ("`standard_errors='robust'`", "--robust"),
        ("with `standard_errors=False`", "with no --standard-errors"),
        ("`resample=None`, not `resample='over'`", "no --resample, not --resample over"),
        ("`random_state=0`, `min_count=1`", "--seed 0, --min-count 1"),
        ("`partition=(2, 3)`, `Cs=[1, 10]`", "--partition 2x3, --C 1,10"),
        ("`penalty` and `coef_` have no flag", "`penalty` and `coef_` have no flag"),
    ],
)
def test_messages_spell_options_as_flags(message, expected):
    assert replace_options_with_flags(message) == expected


def test_library_messages_name_no_flags():
    commands = get_command(app).commands.values()
    flags = {flag for command in commands for option in command.params for flag in option.opts}
    sources = {
        path.name: path.read_text("utf-8")
        for path in (ROOT / "dist_logreg").rglob("*.py")
        if path.parent.name != "cli"
    }
    assert "--date-order" in flags
    assert not [
        (name, flag)
        for name, source in sources.items()
        for flag in flags
        if flag.startswith("--") and flag in source
    ]
