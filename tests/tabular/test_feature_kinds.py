"""A kind of feature that is defined outside the package needs one class and one registration."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dist_logreg import load, train
from dist_logreg.tabular import design
from dist_logreg.tabular.encoding import serialization
from dist_logreg.tabular.encoding.columns import TEXT_TYPE
from dist_logreg.tabular.encoding.features.base import CodedTerms, Feature
from dist_logreg.tabular.encoding.features.registry import FEATURE_KINDS
from dist_logreg.tabular.encoding.kinds import NumericParser
from dist_logreg.tabular.encoding.onnx_graph import DOUBLE
from tests.table_support import assert_same_model, make_customers

KNOT = 50.0


@dataclass(frozen=True)
class HingeFeature(Feature):
    """A linear spline: x − knot goes in one term below the knot, and in another above it."""

    knot: float

    term_count, entries_per_row = 2, 1

    def get_term_names(self):
        return pa.array([f"{self.name}_below", f"{self.name}_above"], TEXT_TYPE)

    def encode_batch(self, batch, warning_counts, allow_missing):
        values = NumericParser().parse_column(batch, self.name) - self.knot
        return [CodedTerms(2, (values > 0).view(np.uint8), np.arange(2), values)]

    def describe_encoding(self):
        return "hinge", f"knot at {self.knot:g}"

    def serialize_fields(self):
        return {"kind": "hinge", "name": self.name, "knot": self.knot}

    @classmethod
    def deserialize_fields(cls, reader):
        return cls(
            reader.read_field("name", serialization.STRING),
            reader.read_field("knot", serialization.NUMBER),
        )

    @staticmethod
    def export_onnx(graph, features, allow_missing):
        summands = []
        for feature, coef in features:
            values = graph.add_node("Sub", graph.add_input(feature.name, DOUBLE), feature.knot)
            terms = [graph.add_node(operator, values, 0.0) for operator in ("Min", "Max")]
            summands.append(
                graph.add_node("MatMul", graph.add_node("Concat", *terms, axis=1), coef)
            )
        return summands


def make_table(town_count=3):
    return make_customers(town_count=town_count)[["age", "town", "left"]]


def train_hinge_model(frame):
    """Train with a `HingeFeature` for each numeric column."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(design, "build_number_feature", lambda name, *_: HingeFeature(name, KNOT))
        return train(frame, "left", tol=1e-10)


@pytest.mark.parametrize(("town_count", "is_dense"), [(3, True), (20, False)])
def test_registered_kind_is_encoded_saved_loaded_and_exported(
    tmp_path, monkeypatch, town_count, is_dense
):
    monkeypatch.setitem(FEATURE_KINDS, "hinge", HingeFeature)
    frame = make_table(town_count)
    train_hinge_model(frame).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.state.predictor.schema.is_dense == is_dense
    assert model.columns().iloc[0].tolist() == ["age", "hinge", "knot at 50"]

    distance = frame.age - KNOT
    expanded = frame.assign(age_below=distance.clip(upper=0), age_above=distance.clip(lower=0))
    expected = train(expanded, "left", drop="age", scale="none", tol=1e-10)
    assert_same_model(model, expected)
    assert_allclose(model.predict_proba(frame), expected.predict_proba(expanded), atol=1e-7)

    model.to_onnx(tmp_path / "model.onnx")
    inputs = {"age": frame[["age"]].to_numpy(float), "town": frame[["town"]].to_numpy(object)}
    labels, probabilities = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert_array_equal(labels, model.predict(frame))
    assert_allclose(probabilities, model.predict_proba(frame), rtol=0, atol=1e-12)


def test_unregistered_kind_is_neither_saved_nor_loaded(tmp_path, monkeypatch):
    model = train_hinge_model(make_table())
    with pytest.raises(TypeError, match="not in FEATURE_KINDS as 'hinge'"):
        model.save(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setitem(FEATURE_KINDS, "hinge", HingeFeature)
        model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"features\[0\].kind must be one of"):
        load(tmp_path / "model")


def test_serialization_and_export_are_abstract():
    assert {"serialize_fields", "deserialize_fields", "export_onnx"} <= Feature.__abstractmethods__
