"""Draw an `Effect` as curves, bars or a heat map, over the distribution of the training rows."""

from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, to_rgba
from matplotlib.ticker import MaxNLocator

from dist_logreg.report.effect import Axis, Effect, LevelAxis, NumberAxis, TermAxis
from dist_logreg.report.plot_style import GUIDE_STYLE, add_legend, format_label, get_text_style

_MAX_LEVEL_CURVES, _MAX_MARKED_POINTS, _NUMBER_TICK_COUNT = 6, 15, 6
_COLOR_COUNT = 10  # in matplotlib's default cycle
_STRIP_SIZE = 0.2  # the fraction of the axes that shows the distribution
_STRIP_COLOR = "0.85"
_NOTE_STYLE: dict[str, Any] = {"color": "0.4", "fontsize": "x-small"}
_MIN_DAY, _MAX_DAY = -700_000, 2_900_000  # matplotlib's dates end at the years 1 and 9999


def draw_effect(effect: Effect, ax: Axes) -> None:
    match [_convert_flag(axis) for axis in effect.axes]:
        case [TermAxis() as axis]:
            _draw_terms(ax, effect, axis)
        case [LevelAxis() as axis]:
            _draw_levels(ax, effect, axis)
        case [NumberAxis() as axis]:
            outputs = sorted(effect.plotted_outputs)
            labels = list(map(format_label, effect.output_classes[outputs]))
            ax.set_prop_cycle(color=[*map(to_rgba, _get_class_colors(effect).values())])
            _draw_curves(ax, axis, effect.values[outputs], labels)
            ax.set_ylabel(_format_unit(effect, outputs), **get_text_style())
        case [first, second]:
            _draw_pair(ax, effect, first, second)


def _convert_flag(axis: Axis) -> Axis:
    """Return a number that has at most two values, such as 0 and 1, as levels."""
    if not isinstance(axis, NumberAxis) or len(axis.fractions) > 2:
        return axis
    fractions = np.append(axis.fractions, axis.missing_fraction)[: len(axis)]
    return LevelAxis(axis.name, _format_numbers(axis, np.arange(len(axis))), fractions)


def _format_numbers(axis: NumberAxis, indices: np.ndarray) -> list[str]:
    values = axis.values[indices]
    if axis.is_date:
        unit: Any = "D" if axis.edges[-1] - axis.edges[0] > 10 or not (values % 1).any() else "m"
        labels = np.char.replace(np.datetime_as_string(axis.labels[indices], unit), "T", " ")
    else:
        for digits in range(3, 18):  # as few as tell the values apart
            labels = np.array([f"{float(f'{value:.{digits}g}'):.15g}" for value in values])
            if len(set(labels)) == len(labels) and (digits > 3 or not _has_years(values)):
                break
    return np.where(np.isnan(values), "(missing)", labels).tolist()


def _has_years(values: np.ndarray) -> bool:
    return bool(((values > 1000) & (values < 3000)).all())


def _format_unit(effect: Effect, outputs: list[int], prefix: str = "Effect on") -> str:
    if len(outputs) > 1:
        return f"{prefix} the logit"
    scale = "log-odds" if len(effect.values) == 1 else "logit"
    return f"{prefix} the {scale} of {format_label(effect.output_classes[outputs[0]])}"


def _get_class_colors(effect: Effect) -> dict[int, str]:
    """Return a color for each plotted output. A class keeps its color if there are enough."""
    outputs, has_enough = sorted(effect.plotted_outputs), len(effect.values) <= _COLOR_COUNT
    return {output: f"C{output if has_enough else index}" for index, output in enumerate(outputs)}


def _format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.0095 else f"{100 * fraction:.1g}%"


def _add_top_legend(ax: Axes, handles: list[Any], labels: list[str], title: str = "") -> None:
    if len(handles) > 1:
        column_count = max(1, 44 // (max(map(len, labels)) + 6))
        position = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
        add_legend(ax, handles, labels, ncols=column_count, title=title, **position)


def _reserve_strip(values: np.ndarray) -> tuple[float, float]:
    """Return limits that include 0 and `values`, and leave room for the distribution below."""
    low, high = values.min(initial=0), values.max(initial=0)
    span = (high - low) or 1
    return low - span * (_STRIP_SIZE + 0.05) / (1 - _STRIP_SIZE - 0.1), high + 0.07 * span


def _scale_fractions(fractions: np.ndarray) -> np.ndarray:
    return fractions * (_STRIP_SIZE / (fractions.max() or 1))


def _draw_curves(
    ax: Axes, axis: NumberAxis, curves: np.ndarray, labels: list[str], title: str = ""
) -> None:
    values, edges = axis.values, axis.edges
    if axis.is_date and edges[0] > _MIN_DAY and edges[-1] < _MAX_DAY:
        epoch = dates.date2num(np.datetime64("1970-01-01"))
        values, edges = values + epoch, edges + epoch
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    marker = "o" if len(axis) <= _MAX_MARKED_POINTS else None
    lines = ax.plot(values, curves.T, linewidth=2, marker=marker, markersize=4)
    strip = ax.get_xaxis_transform()
    ax.stairs(_scale_fractions(axis.fractions), edges, fill=True, fc=_STRIP_COLOR, transform=strip)
    ax.axhline(0, **GUIDE_STYLE)
    limit = edges[-1]
    if axis.missing_fraction:
        position, limit = edges[-1] + np.ptp(edges) * np.array([0.09, 0.18])
        ax.scatter([position] * len(lines), curves[:, -1], c=[line.get_color() for line in lines])
        text = f"missing\n{_format_percent(axis.missing_fraction)}"
        ax.text(position, 0.02, text, ha="center", transform=strip, **_NOTE_STYLE)
        ax.set_xticks([tick for tick in ax.get_xticks() if edges[0] <= tick <= edges[-1]])
    ax.set(xlim=(edges[0], limit), ylim=_reserve_strip(curves))
    ax.set_xlabel(format_label(axis.name), **get_text_style())
    _add_top_legend(ax, lines, labels, title)


def _draw_levels(ax: Axes, effect: Effect, axis: LevelAxis) -> None:
    """Date parts run from left to right. Other levels need horizontal bars for their names."""
    outputs, positions = sorted(effect.plotted_outputs), np.arange(len(axis))
    values, size = effect.values[outputs], 0.8 / len(outputs)
    draw_bars: Any = ax.bar if axis.is_date_part else ax.barh
    bars = [
        draw_bars(
            positions - 0.4 + size * (index + 0.5),
            row,
            size,
            color=_get_class_colors(effect)[outputs[index]]
            if len(outputs) > 1
            else np.where(row > 0, "C0", "C1"),
        )
        for index, row in enumerate(values)
    ]
    _add_top_legend(ax, bars, list(map(format_label, effect.output_classes[outputs])))
    sizes, unit = _scale_fractions(axis.fractions), _format_unit(effect, outputs)
    if axis.is_date_part:
        ax.bar(positions, sizes, color=_STRIP_COLOR, transform=ax.get_xaxis_transform())
        ax.axhline(0, **GUIDE_STYLE)
        ax.set_ylim(_reserve_strip(values))
        _label_axis(ax.xaxis, axis)
        ax.set_ylabel(unit, **get_text_style())
        return
    strip = ax.get_yaxis_transform()
    ax.barh(positions, -sizes, left=1, color=_STRIP_COLOR, transform=strip)
    for position, fraction in enumerate(axis.fractions):
        style: Any = {"ha": "right", "va": "center", "transform": strip, **_NOTE_STYLE}
        ax.text(0.99, position, _format_percent(fraction), **style)
    ax.axvline(0, **GUIDE_STYLE)
    high, low = _reserve_strip(-values)
    padding = max(0.5, (7 - len(axis)) / 2)  # a few bars would be too thick
    ax.set(xlim=(-low, -high), ylim=(len(axis) - 1 + padding, -padding))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    _label_axis(ax.yaxis, axis)
    ax.set_xlabel(unit, **get_text_style())


def _draw_terms(ax: Axes, effect: Effect, axis: TermAxis) -> None:
    """With several classes, a term has one bar, for the class that it favors most."""
    outputs, positions = effect.plotted_outputs, np.arange(len(axis))
    values = effect.values[outputs]
    if len(outputs) == 1:
        ax.barh(positions, values[0], color=np.where(values[0] > 0, "C0", "C1"))
    else:
        bars, labels = [], []
        for output, color in _get_class_colors(effect).items():
            if (mask := values.argmax(axis=0) == outputs.index(output)).any():
                bars += [ax.barh(positions[mask], effect.values[output, mask], fc=color)]
                labels.append(format_label(effect.output_classes[output]))
        _add_top_legend(ax, bars, labels)
    ax.axvline(0, **GUIDE_STYLE)
    ax.set_ylim(max(len(axis), 1) - 0.5, -0.5)
    _label_axis(ax.yaxis, axis)
    ax.set_xlabel(_format_unit(effect, outputs, "Coefficient in"), **get_text_style())


def _draw_pair(ax: Axes, effect: Effect, first: Axis, second: Axis) -> None:
    """Draw the strongest class. Numbers and date parts go on the horizontal axis."""
    output = effect.plotted_outputs[0]
    values, unit = effect.values[output], _format_unit(effect, [output])
    if _rank_axis(second) > _rank_axis(first):
        first, second, values = second, first, values.T
    is_few = isinstance(second, LevelAxis) and len(second) <= _MAX_LEVEL_CURVES
    if isinstance(first, NumberAxis) and is_few:
        labels = list(map(format_label, second.labels))
        _draw_curves(ax, first, values.T, labels, format_label(second.name))
        ax.set_ylabel(unit, **get_text_style())
        return
    options: Any = {"aspect": "auto", "interpolation": "nearest", "norm": CenteredNorm()}
    origin: Any = "lower" if isinstance(second, NumberAxis) else "upper"
    image = ax.imshow(values.T, "RdBu", origin=origin, **options)
    color_bar = ax.figure.colorbar(image, ax.inset_axes((1.03, 0, 0.04, 1)))
    color_bar.set_label(unit, **get_text_style())
    _label_axis(ax.xaxis, first)
    _label_axis(ax.yaxis, second)


def _rank_axis(axis: Axis) -> tuple[bool, bool, int]:
    is_date_part = isinstance(axis, LevelAxis) and axis.is_date_part
    return isinstance(axis, NumberAxis), is_date_part, len(axis) * (1 if is_date_part else -1)


def _label_axis(target: Any, axis: Axis) -> None:
    """Name the points of `axis`, which are drawn at 0, 1, 2 and so on."""
    indices, is_horizontal = np.arange(len(axis)), target.axis_name == "x"
    if isinstance(axis, NumberAxis):
        indices = np.unique(np.linspace(0, len(axis) - 1, _NUMBER_TICK_COUNT).round().astype(int))
        labels = _format_numbers(axis, indices)
    else:
        labels = list(map(format_label, axis.labels))
        if is_horizontal and isinstance(axis, LevelAxis) and axis.is_date_part:
            indices = indices[:: 1 + len(axis) // 14]
            labels = [label.replace("(missing)", "–")[:3] for label in np.take(labels, indices)]
    style = get_text_style() | ({"fontsize": "small"} if len(labels) > 14 else {})
    if is_horizontal and sum(map(len, labels)) + len(labels) > 40:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    target.set_ticks(indices, labels, **style)
    target.set_label_text(format_label(axis.name), **get_text_style())
