"""Render the template `page.html`. Jinja escapes every value, and matplotlib all plot text."""

import io
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any, Self

import jinja2
from markupsafe import Markup
from matplotlib import style
from matplotlib.figure import Figure

from dist_logreg import plots
from dist_logreg._utils.atomic import open_atomic
from dist_logreg._utils.urls import StorageOptions
from dist_logreg.evaluation.inference import Inference
from dist_logreg.evaluation.results import Evaluation
from dist_logreg.fitting.strength import invert_strength
from dist_logreg.report.effect import Effect, LevelAxis, TermAxis
from dist_logreg.report.effect_plots import draw_effect
from dist_logreg.report.inference_tables import build_effect_table
from dist_logreg.report.specification import describe_specification

_MAX_TABLE_ROWS, _MAX_EFFECT_PLOTS = 60, 20
_STYLE = {
    "svg.fonttype": "none",  # the browser renders the text, with its own font fallback
    "svg.hashsalt": "dist-logreg",  # deterministic element ids
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass(frozen=True)
class ReportDetails:
    """What the page needs beyond the public attributes that estimators and table models share."""

    settings: Mapping[str, Any]
    metadata: Mapping[str, Any]  # the model file's `fit`; at least "C" and "l1_ratio"
    inference: Inference | None
    marginal_effects: Any  # a DataFrame, or None
    has_path: bool  # whether `leading_path` is available after cross-validation
    state: Any = None  # the `ModelState` of a table model

    @classmethod
    def from_table_model(cls, model: Any) -> Self:
        state = model.state
        effects = state.inference and state.inference.sample_effects
        return cls(
            state.settings,
            state.metadata,
            state.inference,
            build_effect_table(model.classes_, effects) if effects else None,
            "path" in (state.metadata["search"] or {}),
            state,
        )


def write_report(
    model: Any,
    details: ReportDetails,
    path: str | os.PathLike[str],
    evaluation: Evaluation | None,
    data_description: str | None,
    storage_options: StorageOptions,
) -> None:
    if not isinstance(evaluation, Evaluation | None):
        raise ValueError(
            f"`evaluation` must come from {type(model).__name__}.evaluate, "
            f"not {type(evaluation).__name__}"
        )
    page = render_report(model, evaluation, data_description or "the evaluated rows", details)
    with open_atomic(path, storage_options) as file:
        file.write(page)


def render_report(
    model: Any,
    evaluation: Evaluation | None,
    data_description: str,
    details: ReportDetails | None = None,
) -> bytes:
    """Return the UTF-8 report on `model`. `data_description` names the rows of `evaluation`."""
    details = details or ReportDetails.from_table_model(model)
    state = details.state
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dist_logreg", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_cell"] = _format_cell
    environment.tests["numeric"] = lambda column: column.dtype.kind in "iuf"
    effects = model.effect_explorer.iterate_effects() if state and state.effects else ()
    page = environment.get_template("page.html").render(
        model=model,
        **vars(details),
        label=state and state.predictor.schema.label,
        alpha=model.alpha_ if state else float(invert_strength(details.metadata["C"])),
        specification=describe_specification(details.settings, details.metadata),
        evaluation=evaluation,
        data_description=data_description,
        plots=plots,
        effects=list(islice(effects, _MAX_EFFECT_PLOTS)),
        max_effect_plots=_MAX_EFFECT_PLOTS,
        draw_effect=draw_effect,
        describe_effect=_describe_effect,
        render_svg=_render_svg,
        max_table_rows=_MAX_TABLE_ROWS,
    )
    return page.encode()


def _describe_effect(effect: Effect, effects: list[Effect]) -> str:
    """Return a caption that says what the plot of `effect` leaves out."""
    notes = ["Added to the effects of the single columns."] * (len(effect.axes) == 2)
    if pairs := [
        pair.name
        for pair in effects
        if len(pair.axes) == 2 and effect.name in (axis.name for axis in pair.axes)
    ]:
        notes.append(f"See also {', '.join(pairs[:3])}.")
    for axis in effect.axes:
        if isinstance(axis, TermAxis):
            notes.append(f"The strongest {len(axis)} of {axis.term_count:,} terms.")
        elif isinstance(axis, LevelAxis) and (fraction := axis.fractions.sum()) < 0.995:
            notes.append(f"These levels of {axis.name} cover {fraction:.0%} of the rows.")
    if len(effect.axes) == 1 and len(effect.plotted_outputs) < len(effect.values):
        notes.append(f"The {len(effect.plotted_outputs)} most affected classes.")
    return " ".join(notes)


def _render_svg(plot: Callable[..., Any], subject: Any, width: float = 4.8) -> Markup:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure, buffer = Figure((width, 3.7), layout="constrained"), io.StringIO()
        plot(subject, figure.subplots())
        figure.savefig(
            buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    return Markup("<svg" + buffer.getvalue().partition("<svg")[2])


def _format_cell(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, Real | None):
        return str(value)
    if value is None or math.isnan(value):
        return "–"
    return (
        f"{value:,.0f}"
        if isinstance(value, Integral) or 1e4 <= abs(float(value)) < 1e12
        else f"{value:.4g}"
    )
