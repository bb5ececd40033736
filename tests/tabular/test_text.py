"""The text feature, against scikit-learn's TfidfVectorizer."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dist_logreg import compare, load, train
from dist_logreg.tabular.encoding.columns import TEXT_TYPE, DeclaredType, TextColumn
from dist_logreg.tabular.encoding.features.text import TextFeature, find_buckets
from dist_logreg.tabular.encoding.serialization import FieldReader, InvalidMemberError
from dist_logreg.tabular.encoding.text import tokenizer, vocabulary
from tests.table_support import assert_same_model, write_sources
from tests.text_support import make_reviews

REVIEWS, NEW_REVIEWS = make_reviews(), make_reviews(50, seed=1)
FORMULA = "label ~ text(review, ngrams=2)"


def to_column(documents):
    return TextColumn.from_array(pa.array(documents, TEXT_TYPE), DeclaredType.TEXT)


def list_ngrams(document, ngram_length):
    return vocabulary.fit_local_column(to_column([document]), ngram_length).vocabulary.to_pylist()


@given(
    documents=st.lists(st.text("abAB_1éÉßЖжȺ ,'\n😀", max_size=40), max_size=12),
    new_documents=st.lists(st.text("abcÉ ", max_size=20), min_size=1, max_size=4),
    ngram_length=st.integers(1, 3),
    chunk_bytes=st.sampled_from([7, 1000]),
)
def test_terms_match_tfidf_vectorizer(documents, new_documents, ngram_length, chunk_bytes):
    documents = [*documents, "ab ba", "ab ba"]
    reference = TfidfVectorizer(ngram_range=(1, ngram_length)).fit(documents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "_CHUNK_BYTES", chunk_bytes)
        feature = vocabulary.fit_local_column(to_column(documents), ngram_length)
        X = feature.encode_column(to_column(documents + new_documents))
    terms = feature.vocabulary.to_pylist()
    assert sorted(terms) == sorted(reference.vocabulary_)
    expected = reference.transform(documents + new_documents).toarray()
    assert_allclose(X.toarray(), expected[:, [reference.vocabulary_[term] for term in terms]])
    assert X.has_canonical_format


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("很好，不贵", "很|好|不|贵|很好|好 不|不贵"),
        ("新iPhone很a快", "新|iphone|很|快|新 iphone|iphone 很|很 快"),
        ("ラーメンだ", "ラ|ー|メ|ン|だ|ラー|ーメ|メン|ンだ"),
        ("𠮷野 ＯＫ", "𠮷|野|ok|𠮷野|野 ok"),
        ("정말 좋아요", "정말|좋아요|정말 좋아요"),
        ("बहुत अच्छा", "बहुत|अच्छा|बहुत अच्छा"),
        ("❤️LOVE", "love"),
        ("ΟΔΟΣ οδος", "οδοσ|οδοσ οδοσ"),
    ],
)
def test_scripts_are_tokenized(document, expected):
    assert list_ngrams(document, 2) == expected.split("|")


def test_the_hash_function_is_stable():
    """A saved model that uses `hash_buckets` depends on these values."""
    terms = pa.array(["ab", "not good", "很好", "a phrase of more than sixteen bytes"], TEXT_TYPE)
    assert find_buckets(tokenizer.hash_terms(terms), 1 << 20).tolist() == [
        32774,
        541225,
        218925,
        292448,
    ]


@pytest.mark.parametrize(
    ("class_count", "min_count", "l1_ratio"), [(2, 1, 0), (3, 2, 0), (2, 3, 1)]
)
def test_predictions_match_the_pipeline(class_count, min_count, l1_ratio):
    frame = make_reviews(class_count=class_count)
    frame.loc[::40, "review"] = None
    model = train(frame, formula=FORMULA, min_count=min_count, l1_ratio=l1_ratio, tol=1e-12)
    pipeline = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), min_df=min_count),
        LogisticRegression(
            l1_ratio=l1_ratio, solver="saga" if l1_ratio else "newton-cg", tol=1e-9, max_iter=5000
        ),
    ).fit(frame.review.fillna(""), frame.label)
    assert {term.split("=")[-1] for term in model.terms_} == set(pipeline[0].vocabulary_)
    expected = pipeline.predict_proba(NEW_REVIEWS.review)
    assert_allclose(model.predict_proba(NEW_REVIEWS), expected, atol=1e-5)


def test_hashing_is_tfidf_of_bucket_counts():
    [feature] = train(REVIEWS, formula=FORMULA, hash_buckets=40).state.predictor.schema.features
    analyze = TfidfVectorizer(ngram_range=(1, 2)).build_analyzer()
    hashes = (tokenizer.hash_terms(pa.array(analyze(text), TEXT_TYPE)) for text in REVIEWS.review)
    counts = [np.bincount(find_buckets(row, 40), minlength=40) for row in hashes]
    expected = TfidfTransformer().fit_transform(counts).toarray()
    assert_allclose(feature.encode_column(to_column(REVIEWS.review)).toarray(), expected)


@pytest.mark.parametrize("hash_buckets", [None, 1 << 14])
def test_unknown_words_are_ignored(hash_buckets, caplog):
    model = train(REVIEWS, formula=FORMULA, hash_buckets=hash_buckets)
    logits = model.decision_function(pd.DataFrame({"review": ["kalo", "kalo zebra", "zebra", ""]}))
    assert logits[0] == logits[1] != logits[2] == logits[3] == model.intercept_[0]
    assert "1 values with no word that was seen in training" in caplog.text


def test_the_vocabulary_keeps_the_most_frequent_ngrams(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VOCABULARY_SIZE", 200)
    terms = train(REVIEWS, formula=FORMULA).terms_
    monkeypatch.undo()
    candidates = (train(REVIEWS, formula=FORMULA, min_count=count).terms_ for count in range(2, 9))
    assert list(terms) == list(next(names for names in candidates if len(names) <= 200))


@pytest.mark.parametrize(("hash_buckets", "uses_cluster"), [(None, True), (300, False)])
def test_the_model_does_not_depend_on_the_layout(tmp_path, request, hash_buckets, uses_cluster):
    frame = REVIEWS.assign(size=np.arange(300) % 7, shop=list("abc") * 100)
    options = {"label": "label", "hash_buckets": hash_buckets, "tol": 1e-12}
    expected = train(frame, **options)
    request.getfixturevalue("small_batches")
    if uses_cluster:
        request.getfixturevalue("client")
    csv, parquet, *_ = write_sources(frame, tmp_path)
    for data, partition in (
        (csv, (2, 2)),
        (parquet, "column"),
        (dd.from_pandas(frame[::-1].reset_index(drop=True), 3), "row"),
    ):
        model = train(data, partition=partition, **options)
        assert_array_equal(model.terms_, expected.terms_)
        assert_same_model(model, expected, 1e-6)


def test_a_batch_may_have_no_training_rows_or_no_text(small_batches):
    frame = REVIEWS.assign(day=REVIEWS.index, review=REVIEWS.review.where(REVIEWS.index >= 100))
    model = train(frame, "label", time="day", test_size=0.4, tol=1e-12)
    assert_same_model(model, train(frame[:180], "label", drop="day", tol=1e-12), 1e-6)


def test_text_replaces_the_plain_column_of_a_dot():
    assert train(REVIEWS, formula="label ~ . + text(review)").formula_ == FORMULA


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "label ~ text(review):size"}, "text cannot be in an interaction"),
        ({"formula": "label ~ text(review, ngrams=6)"}, "ngrams"),
        ({"formula": FORMULA, "missing": "error"}, "column 'review': the value is missing"),
    ],
)
def test_invalid_text_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        train(REVIEWS.assign(size=1, review=REVIEWS.review.shift()), **options)


def test_text_works_with_cv_checkpoints_and_compare(tmp_path):
    model = train(REVIEWS, "label", cv=3, C=[1e-3, 1], checkpoint=tmp_path / "state", tol=1e-10)
    assert_same_model(model, train(REVIEWS, "label", tol=1e-10), 1e-5)
    assert "column" in str(compare(REVIEWS, label="label", max_iter=3))


@pytest.mark.parametrize("hash_buckets", [None, 64])
def test_a_saved_model_predicts_the_same(tmp_path, hash_buckets):
    model = train(REVIEWS, "label", hash_buckets=hash_buckets)
    expected = model.predict_proba(NEW_REVIEWS)
    model.save(tmp_path / "text.model")
    for copy in load(tmp_path / "text.model"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict_proba(NEW_REVIEWS), expected)
        assert_array_equal(copy.terms_, model.terms_)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("idf", np.array([1.0])),
        ("idf", np.array([1.0, np.nan])),
        ("idf", np.array([1, 2])),
        ("idf", [1.0, 1.0]),
        ("vocabulary", pa.array(["ab", "ab"], TEXT_TYPE)),
        ("vocabulary", np.ones(2)),
        ("ngrams", 10**9),
        ("multiplier", 0),
        ("column", None),
    ],
)
def test_an_invalid_field_is_rejected(key, value):
    fields = vocabulary.fit_local_column(to_column(["ab cd"]), 1).serialize_fields()
    with pytest.raises(InvalidMemberError, match=f"feature.{key} must be"):
        TextFeature.deserialize_fields(FieldReader(fields | {key: value}, "feature"))


def test_onnx_export_names_the_text_column(tmp_path):
    pytest.importorskip("onnx")
    with pytest.raises(ValueError, match="column 'review' is encoded as free text"):
        train(REVIEWS, "label").to_onnx(tmp_path / "text.onnx")
    assert not list(tmp_path.iterdir())


def test_a_column_with_no_words_is_left_out(caplog):
    train(REVIEWS.assign(mark="?"), formula=f"{FORMULA} + text(mark)")
    assert "it has no words" in caplog.text


def test_a_column_of_numbers_is_read_as_text():
    frame = REVIEWS.assign(review=REVIEWS.label + 10)
    assert sorted(term[-3:] for term in train(frame, formula=FORMULA).terms_) == ["=10", "=11"]
