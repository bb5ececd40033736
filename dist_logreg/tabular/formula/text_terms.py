"""The terms of free text: those that a formula names, and those that are detected."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dist_logreg._utils.messages import format_value, log_warning
from dist_logreg.distributed.backend import Backend
from dist_logreg.tabular.encoding.features.base import Feature
from dist_logreg.tabular.encoding.text.detection import find_ngram_lengths
from dist_logreg.tabular.encoding.text.vocabulary import build_text_feature
from dist_logreg.tabular.formula.terms import Factor, Term
from dist_logreg.tabular.options import TableOptions
from dist_logreg.tabular.roles import ColumnRoles
from dist_logreg.tabular.table import DistributedTable

# The entries of a row of unit length are small, so `C=1` would underfit a detected column.
_DEFAULT_MULTIPLIER = 2.0


@dataclass(frozen=True, repr=False)
class TextBuilder:
    """Fits text terms to the training rows in `table`, and remembers them for later calls."""

    backend: Backend
    table: DistributedTable
    roles: ColumnRoles
    options: TableOptions
    is_penalized: bool
    _features: dict[tuple[Term, str], Feature | str] = field(default_factory=dict)

    @cached_property
    def excluded_columns(self) -> dict[str, str]:
        """The columns that are not categories because they are free text, with that reason."""
        advice = "" if self.is_penalized else ", which has too many terms for a fit with no penalty"
        names = self.roles.text - self._category_columns
        return dict.fromkeys([*names, *self._ngram_lengths], f"it is free text{advice}")

    @cached_property
    def default_terms(self) -> dict[str, Term]:
        """The term of each detected column. Without a penalty, its words would separate classes."""
        if not self.is_penalized:
            return {}
        for name in self._ngram_lengths:
            log_warning(
                f"column {format_value(name)} is treated as free text. To prevent that, list it in "
                "`categorical` or `drop`"
            )
        return {
            name: Term((Factor(name, "text", length),), _DEFAULT_MULTIPLIER)
            for name, length in self._ngram_lengths.items()
        }

    def resolve_terms(self, terms: Sequence[Term]) -> list[Term]:
        """Return `terms`, with each detected column that stands alone replaced by its text term."""
        defaults: dict[tuple[Factor, ...], Term] = {
            (Factor(name),): term for name, term in self.default_terms.items()
        }
        return [
            replace(default, multiplier=default.multiplier * term.multiplier)
            if (default := defaults.get(term.factors))
            else term
            for term in terms
        ]

    def build_features(self, terms: Sequence[Term]) -> dict[Term, Feature | str]:
        """Return for each text term among `terms` its feature, or why it is left out."""
        use_counts = Counter(term.factors[0].column for term in terms if len(term.factors) == 1)
        results = {}
        for term in (term for term in terms if term.has_text):
            column = term.factors[0].column
            key = term, column if use_counts[column] == 1 else str(term)
            if key not in self._features:
                self._features[key] = build_text_feature(
                    self.backend, self.table, self.options, *key
                )
            results[term] = self._features[key]
        return results

    @cached_property
    def _category_columns(self) -> frozenset[str]:
        factors = (factor for term in self.roles.terms or () for factor in term.factors)
        return self.roles.categorical | {item.column for item in factors if item.function == "C"}

    @cached_property
    def _ngram_lengths(self) -> dict[str, int]:
        known_names = {*self.table.numeric_parsers, *self._category_columns, *self.roles.text}
        names = set(self.roles.features) - known_names
        return find_ngram_lengths(self.backend, self.table, names)
