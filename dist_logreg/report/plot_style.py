"""Styles and labels that the plots share. Names from the data are never parsed as TeX."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes

MAX_LABEL_LENGTH = 32
GUIDE_STYLE: dict[str, Any] = {"color": "0.6", "linestyle": ":", "linewidth": 1}
# matplotlib's default font has no Chinese glyphs.
_CHINESE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Noto Sans SC",
    "Source Han Sans SC",
    "PingFang SC",
    "Hiragino Sans GB",
    "Microsoft YaHei",
    "SimHei",
    "WenQuanYi Zen Hei",
    "WenQuanYi Micro Hei",
    "Arial Unicode MS",
)


def add_legend(ax: Axes, lines: Sequence[Any], labels: list[str], **options: Any) -> None:
    column_count = 1 + (len(labels) > 5 and max(map(len, labels)) < 10)
    legend = ax.legend(lines, labels, fontsize="small", **{"ncols": column_count} | options)
    for text in legend.get_title(), *legend.get_texts():
        text.set(**get_text_style())


def format_label(value: Any) -> str:
    """Replace control characters, and elide the middle: in `column=level` both ends matter."""
    text, half = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value)), MAX_LABEL_LENGTH // 2
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}"


def get_text_style() -> dict[str, Any]:
    """Return the text properties for names from the data: no TeX, and a Chinese fallback font."""
    families = [*rcParams["font.family"], *_find_fallback_fonts()]
    return {"parse_math": False, "usetex": False, "fontfamily": families}


@cache
def _find_fallback_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in _CHINESE_FONTS if name in installed][:1]
