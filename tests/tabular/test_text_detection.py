"""Which columns `train` treats as free text by default."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dist_logreg import train
from dist_logreg.tabular.encoding.text import detection
from tests.text_support import WORDS, make_negated_reviews, make_reviews

REVIEWS = make_reviews()
HAN = np.array(
    list("天地玄黄宇宙洪荒日月盈辰宿列张寒来暑往秋收冬藏闰余成岁律吕调阳云腾致雨露结为霜")
)
CHINESE = make_reviews(words=np.char.add(HAN, HAN[::-1]), separator="")


def fill_template(template, words=WORDS):
    """{w} is a word, {W} a capitalized one, {n} a small number and {z} a five-digit one."""
    rng = np.random.default_rng(0)

    class Fields(dict):
        def __missing__(self, key):
            word = str(rng.choice(words))
            numbers = {"n": rng.integers(1, 300), "z": rng.integers(10_000, 99_999)}
            return ({"w": word, "W": word.capitalize()} | numbers)[key]

    return [template.format_map(Fields()) for _ in range(len(REVIEWS))]


def get_kind(values, **options):
    frame = REVIEWS.assign(review=values, size=np.arange(len(REVIEWS)))
    return train(frame, "label", **options).columns().set_index("column").kind["review"]


@pytest.mark.parametrize(
    "values",
    [
        REVIEWS.review,
        REVIEWS.review.str.upper(),
        REVIEWS.review.str.title(),
        REVIEWS.review.where(REVIEWS.index % 10 == 0),
        REVIEWS.review.where(REVIEWS.index % 2 == 0, "no comment"),
        list(REVIEWS.review[:150]) * 2,
        CHINESE.review,
        fill_template("{w} {w} {w}"),
        fill_template("Order {z} was {w} and {w} {w}, see https://example.com/{w}"),
        fill_template("{w}{w}{w}{w}很好，iPhone {n} {w}{w}", HAN),
    ],
)
def test_free_text_is_detected(values, caplog):
    assert get_kind(values) == "text"
    assert "column 'review' is treated as free text" in caplog.text


@pytest.mark.parametrize(
    "values",
    [
        *map(
            fill_template,
            [
                "{w}-{z}-{w}-{z}-{w}",
                "AB {z} {z} {n} X{n}",
                "https://www.{w}.com/{w}/{w}-{w}-{w}?q={w}+{w}",
                "C:\\{W} {W}\\{w} {w}\\{w}.txt",
                "{W} {W} <{w}.{w}@{w}.org>",
                "{w} {w}",
                "{W}, Mrs. {W} {W} ({W})",
                "{W} van der {W}",
                "{n} {W} {W} Street, North {W}, IL {z}",
                "{n} {w} {w} road, {w}",
                "{W} {W} Straße {n}, {z} {W} am {W}",
                "Flat {n}, The {W}, {W} Road, {W}, London SW1A 2AA",
            ],
        ),
        fill_template("{w}{w}{w}{w}", HAN),
        fill_template("{w}{w}省{w}{w}市{w}{w}区{w}{w}路{n}号", HAN),
        fill_template("{w}{w}{w}{w}科技有限公司", HAN),
        list(REVIEWS.review[:30]) * 10,
        list(CHINESE.review[:60]) * 5,
        pd.Categorical(REVIEWS.review),
    ],
    ids=lambda values: ascii(values[0]),
)
def test_other_strings_are_not_free_text(values):
    assert get_kind(values) != "text"


def test_free_text_is_left_out_of_an_unpenalized_fit(caplog):
    assert get_kind(REVIEWS.review, C=np.inf) == "left out"
    assert "it is free text" in caplog.text


def test_categorical_overrides_the_detection():
    assert get_kind(REVIEWS.review, categorical="review") == "category"
    assert get_kind(REVIEWS.review, formula="label ~ C(review)") == "category"


@pytest.mark.parametrize(("distinct_count", "expected"), [(300, "text"), (60, "category")])
def test_a_sample_estimates_the_distinct_values(
    monkeypatch, small_batches, distinct_count, expected
):
    monkeypatch.setattr(detection, "_SAMPLE_SIZE", 50)
    monkeypatch.setattr(detection, "_MIN_DISTINCT_COUNT", 20)
    assert get_kind(np.resize(REVIEWS.review[:distinct_count], 300)) == expected


@pytest.mark.parametrize(
    ("frame", "vectorizer"),
    [
        (REVIEWS, TfidfVectorizer()),
        (make_negated_reviews(), TfidfVectorizer(ngram_range=(1, 2))),
        (CHINESE, TfidfVectorizer(analyzer="char", ngram_range=(1, 2))),
    ],
)
def test_the_default_uses_bigrams_only_where_they_help(frame, vectorizer):
    model = train(frame, "label", tol=1e-12)
    pipeline = make_pipeline(vectorizer, LogisticRegression(alpha=1 / 4, tol=1e-10))
    expected = pipeline.fit(frame.review, frame.label).predict_proba(frame.review)
    assert_allclose(model.predict_proba(frame), expected, atol=1e-5)
    terms = [term.removeprefix("review=") for term in model.terms_]
    indices = [vectorizer.vocabulary_[term] for term in terms]
    assert_allclose(model.coef_, pipeline[1].coef_[:, indices], atol=1e-4)


def test_a_formula_detects_text_and_records_its_encoding():
    model = train(REVIEWS, formula="label ~ .")
    assert model.formula_ == "label ~ 2:text(review, ngrams=1)"
    assert_allclose(train(REVIEWS, formula=model.formula_).coef_, model.coef_)
