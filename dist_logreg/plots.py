"""The plots of the report. Each function draws on matplotlib axes and returns them."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from dist_logreg.evaluation.results import Evaluation
from dist_logreg.report.effect_plots import draw_effect
from dist_logreg.report.plot_style import (
    GUIDE_STYLE,
    MAX_LABEL_LENGTH,
    add_legend,
    format_label,
    get_text_style,
)

__all__ = [
    "calibration",
    "coefficient_path",
    "coefficients",
    "confusion_matrix",
    "convergence",
    "effect",
    "importances",
    "precision_recall_curve",
    "roc_curve",
    "validation_curve",
]

# The maximum number of classes with a curve, with values in the matrix cells, and with tick labels.
_MAX_CURVES, _MAX_ANNOTATED_CLASSES, _MAX_LABELED_CLASSES = 10, 12, 30
_RESOLUTION = 2000  # pixels along each axis, for downsampling a curve


def confusion_matrix(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix, with each cell shaded by its fraction of the true class.

    Cells show their values for up to 12 classes, and the axes name up to 30 classes.

    Parameters
    ----------
    evaluation : Evaluation
        The result of an `evaluate` call.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_evaluation(evaluation)
    ax, matrix = _prepare_axes(ax, "Predicted", "True"), evaluation.confusion_matrix
    supports, class_count = matrix.sum(axis=1, keepdims=True), len(matrix)
    fractions = matrix / np.where(supports, supports, 1)
    edges, is_labeled = np.arange(class_count + 1) - 0.5, class_count <= _MAX_LABELED_CLASSES
    ax.pcolormesh(edges, edges, fractions, cmap="Blues", vmin=0, vmax=1, rasterized=not is_labeled)
    ax.set_ylim(edges[-1], edges[0])
    if is_labeled:
        labels = list(map(format_label, evaluation.classes))
        should_rotate = sum(map(len, labels)) > MAX_LABEL_LENGTH
        rotation: Any = (
            {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if should_rotate else {}
        )
        ax.set_xticks(range(class_count), labels, **get_text_style(), **rotation)
        ax.set_yticks(range(class_count), labels, **get_text_style())
    font_size = 11 if class_count < 6 else 7
    for (row, column), value in np.ndenumerate(
        matrix if class_count <= _MAX_ANNOTATED_CLASSES else []
    ):
        text = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        color = "white" if fractions[row, column] > 0.55 else "black"
        ax.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size)
    return ax


def roc_curve(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the ROC curve, with a dot at the decision threshold.

    With more than two classes, plot the one-vs-rest curves of the ten largest classes.

    Parameters
    ----------
    evaluation : Evaluation
        The result of an `evaluate` call.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_evaluation(evaluation)
    ax = _prepare_axes(ax, "False-positive rate", "True-positive rate")
    ax.plot([0, 1], [0, 1], **GUIDE_STYLE)
    _plot_classes(ax, evaluation, lambda label: _downsample_curve(*evaluation.roc_curve(label)[:2]))
    if evaluation.threshold:
        negatives = evaluation.confusion_matrix[0]
        ax.plot(negatives[1] / (negatives.sum() or np.nan), evaluation.recall, "ko")
    return ax


def precision_recall_curve(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot precision against recall, with a dot at the decision threshold.

    A dotted line marks the fraction of positive rows. With more than two classes, plot the
    one-vs-rest curves of the ten largest classes.

    Parameters
    ----------
    evaluation : Evaluation
        The result of an `evaluate` call.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """

    def get_points(label: Any) -> tuple[np.ndarray, np.ndarray]:
        return _downsample_curve(*evaluation.precision_recall_curve(label)[1::-1])

    _require_evaluation(evaluation)
    ax = _prepare_axes(ax, "Recall", "Precision")
    _plot_classes(ax, evaluation, get_points, drawstyle="steps-post")
    if evaluation.threshold:
        supports = evaluation.confusion_matrix.sum(axis=1)
        ax.axhline(supports[1] / supports.sum(), **GUIDE_STYLE)
        ax.plot(evaluation.recall, evaluation.precision, "ko")
    return ax


def calibration(evaluation: Evaluation, ax: Axes | None = None) -> Axes:
    """Plot the observed fraction of positive rows against the mean probability, in ten bins.

    With more than two classes, plot the one-vs-rest curves of the ten largest classes.

    Parameters
    ----------
    evaluation : Evaluation
        The result of an `evaluate` call.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """

    def get_points(label: Any) -> Any:
        return evaluation.calibration(label)[["predicted", "observed"]].to_numpy().T

    _require_evaluation(evaluation)
    ax = _prepare_axes(ax, "Predicted probability", "Observed fraction")
    ax.plot([0, 1], [0, 1], **GUIDE_STYLE)
    _plot_classes(ax, evaluation, get_points, marker="o", markersize=4)
    return ax


def convergence(model: Any, ax: Axes | None = None) -> Axes:
    """Plot the gradient norm of each iteration in `model.history_`, on a logarithmic scale.

    Parameters
    ----------
    model : Model, LogisticRegression or LogisticRegressionCV
        A fitted model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_model(model)
    ax, history = _prepare_axes(ax, "Iteration", "Norm of the gradient"), model.history_
    norms = np.maximum(history["gradient_norm"], np.finfo(float).eps)
    ax.semilogy(history["iteration"], norms, marker="o" if len(history) <= 50 else None)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return ax


def coefficients(model: Any, ax: Axes | None = None, count: int = 15) -> Axes:
    """Plot the `effect` column of `model.largest_coefficients` as horizontal bars.

    For a `Model`, the effect of a numeric column is its coefficient after scaling, so that columns
    in different units are comparable.

    Parameters
    ----------
    model : Model, LogisticRegression or LogisticRegressionCV
        A fitted model.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.
    count : int, default=15
        Maximum number of coefficients.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_model(model)
    ax, table = _prepare_axes(ax, "Effect on the log-odds", ""), model.largest_coefficients(count)
    positions, effects = np.arange(len(table)), table["effect"]
    ax.barh(positions, effects, color=np.where(effects > 0, "C0", "C1"))
    ax.set_yticks(
        positions, _format_terms(model, table["class"], table["term"]), **get_text_style()
    )
    ax.set_ylim(len(table) - 0.5, -0.5)
    ax.axvline(0, **GUIDE_STYLE)
    return ax


def importances(model: Any, ax: Axes | None = None, count: int = 15) -> Axes:
    """Plot `model.importances()` as horizontal bars.

    Parameters
    ----------
    model : Model
        A model of a table.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.
    count : int, default=15
        Maximum number of columns and interactions.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_table_model(model)
    if not isinstance(count, Integral) or count < 1:
        raise ValueError(f"`count` must be a positive integer, not {count!r}")
    table = model.importances().head(count)
    ax = _prepare_axes(ax, "Standard deviation of the effect on the logit", "")
    bars = ax.barh(range(len(table)), table["importance"])
    ax.bar_label(bars, fmt="%.3g", padding=3, fontsize="small")
    ax.set_yticks(range(len(table)), list(map(format_label, table["column"])), **get_text_style())
    ax.set(xmargin=0.1, ylim=(len(table) - 0.5, -0.5))
    return ax


def effect(
    model: Any, column: str | Sequence[str], ax: Axes | None = None, label: Any = None
) -> Axes:
    """Plot `model.effect(column)` over the distribution of the training rows, which is gray.

    A number or a date is a curve, and a category or a date part has bars. A pair is a heat map,
    or one curve for each of up to six levels. Free text has bars for its strongest words.

    Parameters
    ----------
    model : Model
        A model of a table.
    column : str or list of str
        A column, a date part or an interaction, as for `Model.effect`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.
    label : optional
        The class to plot. The default is the five classes on which the column has the largest
        effect, or for a pair the first of them.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_table_model(model)
    result = model.effect_explorer.compute_effect(column, label)
    draw_effect(result, ax := _prepare_axes(ax, "", ""))
    return ax


def validation_curve(model: Any, ax: Axes | None = None) -> Axes:
    """Plot the mean cross-validation score against C, with one line per `l1_ratio`.

    A band shows the range over the folds, and a dotted line the selected C.

    Parameters
    ----------
    model : Model or LogisticRegressionCV
        A model whose penalty was selected by cross-validation.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_search(model)
    scoring = getattr(model, "settings_", vars(model))["scoring"] or "accuracy"
    ax, order, lines = _prepare_axes(ax, "C", scoring), np.argsort(model.Cs_), []
    for scores in model.scores_[:, :, order].swapaxes(0, 1):
        lines += ax.semilogx(model.Cs_[order], scores.mean(axis=0), marker="o", markersize=4)
        extremes = scores.min(axis=0), scores.max(axis=0)
        ax.fill_between(model.Cs_[order], *extremes, alpha=0.15, color=lines[-1].get_color(), lw=0)
    ax.axvline(model.C_, **GUIDE_STYLE)
    add_legend(ax, lines, [f"l1_ratio={ratio:g}" for ratio in model.l1_ratios_])
    return ax


def coefficient_path(model: Any, ax: Axes | None = None) -> Axes:
    """Plot `model.leading_path()`: the largest coefficients against C, averaged over the folds.

    A dotted line marks the selected C.

    Parameters
    ----------
    model : Model or LogisticRegressionCV
        A model whose penalty was selected by cross-validation.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    _require_search(model)
    ax, path = _prepare_axes(ax, "C", "Effect on the log-odds"), model.leading_path().sort_index()
    lines = ax.semilogx(path.index, path.to_numpy())
    ax.axvline(model.C_, **GUIDE_STYLE)
    labels = _format_terms(model, *zip(*path.columns, strict=True))
    add_legend(
        ax, lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False
    )
    return ax


def _require_evaluation(evaluation: Any) -> None:
    if not isinstance(evaluation, Evaluation):
        raise ValueError(
            f"this plot requires an Evaluation, not {type(evaluation).__name__}. "
            "Pass the result of model.evaluate"
        )


def _require_model(model: Any) -> None:
    if not hasattr(model, "history_"):
        raise ValueError(
            f"this plot requires a fitted model, not {type(model).__name__}. "
            "Pass the result of train, load or an estimator's fit"
        )


def _require_table_model(model: Any) -> None:
    if not hasattr(type(model), "effect_explorer"):
        raise ValueError(
            f"this plot requires a Model from train or load, not {type(model).__name__}. "
            "For an estimator, use plots.coefficients"
        )


def _require_search(model: Any) -> None:
    _require_model(model)
    if getattr(model, "scores_", None) is None:
        raise ValueError("this plot requires a model that was fitted with cross-validation (`cv`)")


def _prepare_axes(ax: Axes | None, x_label: str, y_label: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    if not isinstance(ax, Axes):
        raise ValueError(f"`ax` must be matplotlib Axes, not {type(ax).__name__}")
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax


def _plot_classes(
    ax: Axes, evaluation: Evaluation, get_points: Callable[..., Any], **style: Any
) -> None:
    """Plot `get_points(label)` for the positive class of two, or else for the largest classes."""
    supports, classes = evaluation.confusion_matrix.sum(axis=1), evaluation.classes
    largest = np.sort(np.argsort(-supports, kind="stable")[:_MAX_CURVES])
    labels = classes[largest if len(classes) > 2 else [1]].tolist()
    lines = [ax.plot(*get_points(label), **style)[0] for label in labels]
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if len(lines) > 1:
        add_legend(ax, lines, list(map(format_label, labels)))


def _downsample_curve(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the points at which the curve enters or leaves a pixel."""
    changes_pixel = np.diff(np.floor(np.nan_to_num([x, y]) * _RESOLUTION)).any(axis=0)
    mask = np.append(True, changes_pixel) | np.append(changes_pixel, True)
    return x[mask], y[mask]


def _format_terms(model: Any, classes: Any, terms: Any) -> list[str]:
    if len(model.classes_) == 2:
        return list(map(format_label, terms))
    return [
        f"{format_label(term)} → {format_label(label)}"
        for label, term in zip(classes, terms, strict=True)
    ]
