"""The combinations of `features="auto"` with the other options."""

from collections.abc import Collection
from typing import NamedTuple

from dist_logreg.fitting.config import FitConfig, FixedPenalty
from dist_logreg.tabular.options import TableOptions

# The terms add at most this many values to X, or else this many to each of its rows.
_MAX_ENTRY_COUNT, _MIN_ENTRIES_PER_ROW = 200_000_000, 80


class AutoConfig(NamedTuple):
    C: float | None  # the caller's; None if the search or `cv` chooses it


def compute_entry_budget(row_count: float) -> float:
    """Return the most values that the chosen terms can add to a row of X."""
    return max(_MIN_ENTRIES_PER_ROW, _MAX_ENTRY_COUNT / row_count)


def build_auto_config(
    options: TableOptions, config: FitConfig, passed_names: Collection[str]
) -> AutoConfig | None:
    """Return None unless `features="auto"`. Raise `ValueError` if another option contradicts it."""
    if options.features != "auto":
        return None
    if options.formula is not None:
        raise ValueError("`features='auto'` chooses a formula, so omit it or `formula`")
    if options.scale not in (None, "standard"):
        raise ValueError(
            f"`features='auto'` chooses the scale of each term, so omit `scale={options.scale!r}`"
        )
    if config.covariance_type:
        raise ValueError(
            "`standard_errors` would be invalid with `features='auto'`, which chooses penalized "
            "terms on the same rows. Use `formula`"
        )
    if not config.is_penalized:
        raise ValueError("`features='auto'` needs a penalty, but `C` is infinite")
    if not isinstance(config.penalty, FixedPenalty):
        return AutoConfig(None)
    if "C" in passed_names or "alpha" in passed_names:
        return AutoConfig(config.penalty.C)
    if config.has_l1:
        raise ValueError(
            "`features='auto'` chooses the strength of an L2 penalty only. For L1, set `C` or `cv`"
        )
    return AutoConfig(None)
