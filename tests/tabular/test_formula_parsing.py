"""The syntax of formulas, against formulaic's own expansion."""

import pytest
from formulaic import Formula
from hypothesis import given
from hypothesis import strategies as st

from dist_logreg.tabular.formula.parsing import parse_formula
from dist_logreg.tabular.formula.terms import FUNCTIONS, Factor, Term, format_formula


def expand_formula(text, dot=("a", "b", "c")):
    return parse_formula(text).expand_terms(lambda name: [name], dot)


expressions = st.recursive(
    st.sampled_from("abcd"),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+:*"), inner)
        | st.builds("({})**2".format, inner)
    ),
    max_leaves=6,
)


@given(expressions, expressions)
def test_operators_expand_as_in_formulaic(kept, removed):
    text = f"{kept} - {removed}"
    expected = {frozenset(map(str, term.factors)) for term in Formula(text) if str(term) != "1"}
    assert {frozenset(map(str, term.factors)) for term in expand_formula(text)} == expected


@pytest.mark.parametrize(
    ("text", "expected", "has_intercept"),
    [
        ("y ~ .", "a b c", True),
        ("y~.-b-1", "a c", False),
        ("~ 0 + a:b + c", "c a:b", False),
        ("y ～ a", "a", True),
        ("y ~ a + 0 + 1", "a", True),
        ("y ~ -1 + a/b", "a a:b", False),
        ("y ~ .^2 - a:c", "a b c a:b b:c", True),
        ("y ~ b %in% a + log( class ) + emp.var + 2x", "log(class) emp.var 2x b:a", True),
        ("y ~ C(年龄):hour(`a+b`)", "C(年龄):hour(a+b)", True),
    ],
)
def test_formula_expands(text, expected, has_intercept):
    assert list(map(str, expand_formula(text))) == expected.split()
    assert parse_formula(text).has_intercept == has_intercept


factors = st.builds(
    lambda column, function: Factor(
        column, function, getattr(FUNCTIONS.get(function), "default", None)
    ),
    st.text("a1.`\\ ~(),\n'é", min_size=1, max_size=4),
    st.sampled_from([None, *FUNCTIONS]),
)


@given(
    st.text("y`~ ", min_size=1),
    st.lists(factors, min_size=1, max_size=3, unique=True),
    st.sampled_from([1.0, 0.3, 1e-5, 20.0]),
    st.booleans(),
)
def test_formatted_formula_parses_to_its_terms(label, factors, multiplier, has_intercept):
    terms = [Term(tuple(factors), multiplier)]
    formula = parse_formula(format_formula(label, terms, has_intercept))
    assert (formula.label, formula.has_intercept) == (label, has_intercept)
    assert formula.expand_terms(lambda name: [name], []) == terms


def test_multiplier_overrides_the_dot():
    assert [term.multiplier for term in expand_formula("y ~ . + 3:b + b")] == [1, 3, 1]


def test_long_sum_needs_no_recursion():
    assert len(expand_formula(" + ".join(f"x{index}" for index in range(1500)))) == 1500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ __import__('os')", "has no function '__import__'"),
        ("y ~ np.log(a)", r"Did you mean log\?"),
        ("y ~ log(a + 1)", r"must have the form log\(x\)"),
        ("y ~ log(log(a))", "must have the form"),
        ("y ~ bs(a, degree=2)", r"must have the form bs\(x, df=5\)"),
        ("y ~ bs(a, df=2)", "df must be from 3 to 200"),
        ("y ~ a b", "Missing operator between 'a' and 'b'"),
        ("y ~ (a", "is invalid"),
        ("y ~ a +", "is invalid"),
        ("y ~ `a", "unexpected '`'"),
        ("y ~ (1 | a)", r"unexpected '\|'"),
        ("y + z ~ a", "one column, the label"),
        ("y ~ a ~ b", "one column, the label"),
        ("y ~ a + (b - 1)", "outside parentheses"),
        ("y ~ a + (0 + b)", "outside parentheses"),
        ("y ~ 2:a + 3:a", "gives 'a' two multipliers"),
        (" ", "is empty"),
        ("y ~ 0:a + b", "multiply a term by 0"),
        ("y ~ a + 2", "multiplies no term"),
        ("y ~ (a + b)**c", "positive whole number"),
        ("y ~ 0.0:a", "the multiplier of 'a'"),
        ("y ~ .**2", "more than 10,000 interactions"),
        ("y ~ .**999999", "more than 10,000 interactions"),
        ("y ~ .:.:.", "more than 10,000 interactions"),
        ("y ~ " + "*".join(f"x{index}" for index in range(40)), "more than 10,000 interactions"),
        ("y ~ " + "(a + " * 200 + "b" + ")" * 200, "nests more than 100"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_formula_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        expand_formula(text, [f"x{index}" for index in range(2000)])
