import pandas as pd
import pytest

from dist_logreg import train
from dist_logreg.cli.app import app


@pytest.mark.parametrize("file_name", ["model.pmml", "exported"])
def test_export_refuses_a_suffix_other_than_onnx_or_sql(tmp_path, file_name):
    model_path, output_path = tmp_path / "model", tmp_path / file_name
    train(pd.DataFrame({"x": [1, 2, 3, 4], "y": [0, 1, 0, 1]}), "y").save(model_path)
    with pytest.raises(ValueError, match=r"--out must end in \.onnx"):
        app(["export", str(model_path), "--out", str(output_path)], standalone_mode=False)
    assert not output_path.exists()


def test_export_refuses_a_model_with_its_own_missing_values(tmp_path):
    (path := tmp_path / "in.csv").write_text("x,y\n1,0\n2,1\nabsent,0\n4,1\n")
    with pytest.raises(ValueError, match="cannot apply `na_values`"):
        train(path, "y", na_values=["absent"]).to_onnx(tmp_path / "model.onnx")


def test_sql_dialect_is_case_insensitive():
    model = train(pd.DataFrame({"x": [1, 2, 3, 4], "y": [0, 1, 0, 1]}), "y")
    for name, dialect in ("PostgreSQL", "postgres"), ("DuckDB", "duckdb"):
        assert model.to_sql("t", dialect=name) == model.to_sql("t", dialect=dialect)
