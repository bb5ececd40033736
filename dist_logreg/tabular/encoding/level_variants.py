"""Report levels that may be spellings of one value. Codes can differ so, and are not merged."""

import unicodedata
from collections.abc import Sequence

from dist_logreg._utils.messages import format_list, format_value, log_warning
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.features.category import CategoryFeature

_MAX_CHECKED_LEVELS = 1000  # larger columns hold ids, in which case is significant
_MAX_NOTICES = 3


def log_level_variants(features: Sequence[Feature]) -> None:
    categories = (feature for feature in features if isinstance(feature, CategoryFeature))
    notice_count = 0
    for feature in (item for item in categories if item.term_count <= _MAX_CHECKED_LEVELS):
        if notice_count < _MAX_NOTICES and (variants := _find_variants(feature)):
            notice_count += 1
            log_warning(
                f"column {format_value(feature.name)} has levels that differ only in case, Unicode "
                f"form or a final period, such as {format_list(variants)}; each has its own term"
            )


def _find_variants(feature: CategoryFeature) -> list[str]:
    spellings: dict[str, str] = {}
    for level in filter(None, [feature.reference, *feature.levels.to_pylist()]):
        key = unicodedata.normalize("NFKC", level).casefold().removesuffix(".")
        if spellings.setdefault(key, level) != level:
            return [spellings[key], level]
    return []
