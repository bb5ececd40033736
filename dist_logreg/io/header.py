"""Look up columns by name: exactly, or else ignoring case and white space."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from dist_logreg._utils.messages import format_list, format_value

MAX_COLUMNS = 1_000_000


def normalize_name(name: str) -> str:
    return "".join(name.split()).casefold()


class Header:
    """The column names of one file or frame, which messages call `source_name`.

    `names` has the columns, followed by the levels of a pandas index. An index level can be
    selected only by name, and a column with an empty name only by position. `groups` has
    the names of the columns into which each struct or vector is expanded.
    """

    def __init__(
        self,
        names: Sequence[str],
        source_name: str,
        index_names: Sequence[str] = (),
        groups: Mapping[str, list[str]] | None = None,
    ) -> None:
        self._groups = groups or {}
        self.names, self.source_name = [*names, *index_names], source_name
        self.column_names, self.index_names = list(names), list(index_names)
        self._exact_indices: dict[str, list[int]] = defaultdict(list)
        self._normalized_indices: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self.names):
            if name:
                self._exact_indices[name].append(index)
                self._normalized_indices[normalize_name(name)].append(index)

    @property
    def formatted_names(self) -> str:
        return format_list(self.names)

    def find_matches(self, name: str) -> list[int]:
        """Return the indices of the exact matches or, if there are none, the normalized matches."""
        return self._exact_indices.get(name) or self._normalized_indices.get(
            normalize_name(name), []
        )

    def find_group(self, column: str | int) -> list[str]:
        """Return the columns of the struct or vector `column`; none if it is not one."""
        if not self._groups or isinstance(column, Integral) or column in self._exact_indices:
            return []
        key = normalize_name(str(column))
        matches = (names for name, names in self._groups.items() if normalize_name(name) == key)
        return self._groups.get(str(column)) or next(matches, [])

    def get_indices(self, names: Iterable[str]) -> dict[str, int]:
        """Map each of `names` to a different column index. Exact matches take precedence."""
        names = list(names)
        assigned = {index for name in names for index in self._exact_indices.get(name, ())}
        indices = {}
        for name in names:
            matches = self._exact_indices.get(name) or [
                index for index in self.find_matches(name) if index not in assigned
            ]
            indices[name] = self._get_single_index(name, matches)
            assigned.add(indices[name])
        return indices

    def resolve_column(self, column: str | int) -> str:
        """Return the name of `column`, which is a name or else a position (0 first, -1 last)."""
        text = str(column)
        matches = (
            self._exact_indices.get(text, [])
            if isinstance(column, Integral)
            else self.find_matches(text)
        )
        if not matches and re.fullmatch(r"-?\d+", text):
            if not -len(self.column_names) <= int(text) < len(self.column_names):
                raise ValueError(
                    f"{self.source_name} has no column {text}: its {len(self.column_names)} "
                    f"columns are numbered from 0 to {len(self.column_names) - 1}"
                )
            if not self.column_names[int(text)]:
                raise ValueError(f"column {text} of {self.source_name} needs a name in the header")
            self._validate_position(int(text))
            return self.column_names[int(text)]
        return self.names[self._get_single_index(text, matches)]

    def _validate_position(self, position: int) -> None:
        """Reject a position that depends on whether a nested column counts as one or several."""
        counted = (
            self.column_names[position:] if position < 0 else self.column_names[: position + 1]
        )
        for name, members in self._groups.items():
            if not set(counted).isdisjoint(members):
                raise ValueError(
                    f"position {position} is ambiguous in {self.source_name}, because column "
                    f"{format_value(name)} is expanded into several. Give the column by name"
                )

    def _get_single_index(self, name: str, matches: list[int]) -> int:
        if len(matches) > 1:
            raise ValueError(
                f"{self.source_name} has {len(matches)} columns named {format_value(name)}, "
                f"at positions {format_list(matches)}: rename them"
            )
        if not matches and (members := self.find_group(name)):
            raise ValueError(
                f"column {format_value(name)} of {self.source_name} is not a single value, but is "
                f"expanded into {format_list(members)}"
            )
        if not matches:
            similar_names = difflib.get_close_matches(
                normalize_name(name), self._normalized_indices, n=1
            )
            hint = f"Its columns are {self.formatted_names}"
            if similar_names:
                index = self._normalized_indices[similar_names[0]][0]
                hint = f"Did you mean {format_value(self.names[index])}?"
            raise ValueError(f"{self.source_name} has no column {format_value(name)}. {hint}")
        return matches[0]
