"""The HTML report and `dist_logreg.plots`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from dist_logreg import LogisticRegressionCV, load, plots, train
from tests.support import ROOT, make_problem
from tests.table_support import make_customers

INJECTED_MARKUP = "</svg><img src=x onerror=alert(1)>"


def make_table_with_special_characters():
    frame = make_customers().rename(
        columns={"age": "年龄", "member": INJECTED_MARKUP, "income": r"$\frac$"}
    )
    return frame.assign(left=frame.left.map({"yes": "是", "no": "_<b>否"}))


def test_browser_renders_the_report_without_scripts_or_requests(tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("no chromium or google-chrome is on PATH")
    path, events = tmp_path / "report.html", []
    frame = make_table_with_special_characters()
    frame["plan"] = frame.plan.map({"basic": "<script>", "café": "$x$", "pro max": "_企业"})
    frame["note"] = np.where(frame.年龄 > 50, "<script> 取消", "$x$ stay")
    model = train(
        frame,
        formula="left ~ . - note + text(note) + 年龄:plan + plan:town",
        cv=3,
        test_size=0.3,
        threshold="f1",
        report=path,
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        for event in "request", "console", "pageerror":
            page.on(event, events.append)
        page.goto(path.as_uri())
        assert [event.url for event in events] == [path.as_uri()]
        assert not page.locator("img, script, td b, dt b").count()
        boxes = [figure.bounding_box() for figure in page.locator("figure > svg").all()]
        assert len(boxes) == 17  # 9 are the importances and the effects
        assert min(box["height"] for box in boxes) > 200
        assert {"年龄", "是", "_<b>否", r"$\frac$"} <= set(
            page.locator("svg text").all_text_contents()
        )
        for name in "plan", "年龄:plan", "plan:town":
            texts = page.get_by_role("group", name=name, exact=True).locator("svg text")
            assert {"<script>", "$x$", "_企业"} <= set(texts.all_text_contents())
        words = page.get_by_role("group", name="note").locator("svg text").all_text_contents()
        assert "script" in words
        assert INJECTED_MARKUP in page.locator("figcaption b").all_inner_texts()
        assert INJECTED_MARKUP in page.locator("td").all_inner_texts()
        assert f"{model.test_scores_['roc_auc']:.4g}" in page.locator("dd").all_inner_texts()
        assert page.locator("tr.marked td").first.inner_text() == f"{model.threshold_:.4g}"
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_softmax_report_with_standard_errors_evaluates_the_training_rows(tmp_path):
    path = tmp_path / "report.html"
    train(make_table_with_special_characters(), "plan", C=np.inf, standard_errors=True, report=path)
    page = path.read_text("utf-8")
    assert all(text in page for text in ("training data, so", "std error", "against basic"))
    assert INJECTED_MARKUP not in page


def test_report_renders_a_version_1_model(tmp_path):
    load(ROOT / "tests/tabular/version-1-libsvm.model").report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("<svg") == 2


def test_report_does_not_overwrite_the_input(working_directory):
    make_customers().to_csv("data.csv")
    with pytest.raises(ValueError, match="overwrite the data"):
        train("data.csv", "left", report="data.csv")


def test_plots_draw_an_estimator_on_the_supplied_axes():
    X, y = make_problem(class_count=3)
    model = LogisticRegressionCV(Cs=3, cv=2).fit(X := pd.DataFrame(X).add_prefix("$x_"), y)
    names = [name for name in plots.__all__ if name not in ("effect", "importances")]
    evaluation, axes = (
        model.evaluate(X, y),
        dict(zip(names, Figure().subplots(8), strict=True)),
    )
    for name, ax in axes.items():
        takes_model = name.startswith(("coef", "conv", "valid"))
        assert getattr(plots, name)(model if takes_model else evaluation, ax) is ax
    fpr, tpr = axes["roc_curve"].lines[1].get_data()
    assert np.trapezoid(tpr, fpr) == pytest.approx(evaluation.per_class().roc_auc[0], abs=1e-3)
    bar_lengths = [abs(bar.get_width()) for bar in axes["coefficients"].patches]
    assert bar_lengths == pytest.approx(np.sort(np.abs(model.coef_), axis=None)[::-1][:15])
    assert axes["validation_curve"].lines[0].get_ydata() == pytest.approx(model.scores_.mean(0)[0])
