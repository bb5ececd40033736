"""Resolve the options of `train` against the headers, to give each column its role."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any

from dist_logreg._utils.messages import format_value
from dist_logreg.io.header import Header
from dist_logreg.io.text import libsvm
from dist_logreg.tabular.constraints.names import Constraints
from dist_logreg.tabular.formula.parsing import Formula
from dist_logreg.tabular.formula.terms import Factor, Term
from dist_logreg.tabular.options import Columns, TableOptions

_LIBSVM_OPTIONS = "positive", "exact_labels", "test_size"


@dataclass(frozen=True)
class ColumnRoles:
    """Column names by role, spelled as in the first header."""

    label: str
    features: list[str] = field(default_factory=list)
    categorical: frozenset[str] = frozenset()  # declared by the user; others may be inferred
    references: dict[str, str] = field(default_factory=dict)  # the reference level, by column
    weight: str | None = None
    offset: list[str] = field(default_factory=list)
    group: str | None = None
    time: str | None = None
    text: frozenset[str] = frozenset()  # the arguments of the formula's `text`
    terms: list[Term] | None = None  # those of the formula, whose columns are `features`
    trials: str | None = None
    cluster_by: str | None = None
    constraints: Constraints = field(default_factory=Constraints)

    @property
    def key_columns(self) -> list[str]:
        """The columns that identify groups of rows. They are read as text."""
        return [name for name in (self.group, self.cluster_by) if name]

    @property
    def sample_columns(self) -> list[str]:
        """The columns that have a role other than that of a feature."""
        names = self.label, self.weight, *self.offset, *self.key_columns, self.time, self.trials
        return [name for name in names if name]


def resolve_libsvm_roles(options: TableOptions) -> ColumnRoles:
    """Raise `ValueError` if an option for named columns is set, since LIBSVM files have none."""
    for option in fields(options):
        name, value = option.name, getattr(options, option.name)
        is_default = value in (option.default, [], (), {}) or (name, value) == ("scale", "none")
        if not is_default and name not in _LIBSVM_OPTIONS:
            raise ValueError(f"`{name}` does not apply to LIBSVM files")
    return ColumnRoles(libsvm.LABEL_COLUMN)


def resolve_table_roles(
    options: TableOptions,
    headers: Sequence[Header],
    has_all_headers: bool,
    formula: Formula | None = None,
) -> ColumnRoles:
    """Return the roles, or raise `ValueError` for an unknown column or conflicting roles.

    `has_all_headers` is False while only the first of several files has been inspected.
    """
    header = headers[0]
    if options.label is None:
        raise ValueError(
            f"name the label column with `label`; {header.source_name} has {header.formatted_names}"
        )

    def resolve_columns(columns: Columns) -> list[str]:
        return [header.resolve_column(column) for column in to_column_list(columns)]

    references = {
        header.resolve_column(column): str(level)
        for column, level in (options.reference or {}).items()
    }
    categorical = frozenset(references).union(
        *(
            header.find_group(column) or resolve_columns(column)
            for column in to_column_list(options.categorical)
        )
    )
    [label], offset = resolve_columns(options.label), _resolve_option(options, "offset", header)
    [weight], [group], [time], [trials], [cluster] = (
        _resolve_option(options, name, header) or [""]
        for name in ("weight", "group", "time", "trials", "cluster_by")
    )
    dropped = _resolve_dropped_columns(to_column_list(options.drop), headers, has_all_headers)
    numeric_roles = {"the weight": [weight], "an offset": offset, "the time": [time]}
    numeric_roles |= {"the trials": [trials]}
    _validate_exclusive_roles(
        {"the label": [label], **numeric_roles, "the group": [group]},
        {"the label": [label], **numeric_roles, "the time": [], "the cluster": [cluster]},
        {"the label": [label], **numeric_roles, "dropped": dropped},
        {"categorical": sorted(categorical), **numeric_roles, "dropped": dropped},
    )
    # The key columns and a frame's index are features only if they are declared categorical.
    index_names = {name for file_header in headers for name in file_header.index_names}
    excluded = {"", label, weight, time, trials, *offset, *dropped}
    excluded |= {group, cluster, *index_names} - categorical
    features = [name for name in header.names if name not in excluded]
    if not (features or formula):
        raise ValueError(
            f"{header.source_name} has no column to use as a feature, only {header.formatted_names}"
        )
    roles = ColumnRoles(
        label,
        features,
        categorical,
        references,
        weight or None,
        offset,
        group or None,
        time or None,
        trials=trials or None,
        cluster_by=cluster or None,
    )
    if trials and (label in categorical or options.positive is not None or options.exact_labels):
        raise ValueError(
            "with `trials` the label counts successes, so it has no classes for `positive`, "
            "`exact_labels` or `categorical`"
        )
    ignored = [*dropped, *index_names]
    if formula:
        roles = _apply_formula(roles, formula, header, dropped)
        ignored += (
            features if formula.has_dot else {name for item in headers for name in item.names}
        )
    _validate_same_columns(headers, [*roles.features, *roles.sample_columns], ignored)
    return roles


def _resolve_option(options: TableOptions, name: str, header: Header) -> list[str]:
    try:
        return [header.resolve_column(item) for item in to_column_list(getattr(options, name))]
    except ValueError as error:
        raise ValueError(f"`{name}`: {error}") from None


def _apply_formula(
    roles: ColumnRoles, formula: Formula, header: Header, dropped: list[str]
) -> ColumnRoles:
    """Return `roles` with the terms of `formula`, in which the dot stands for `roles.features`."""
    if formula.label is not None and header.resolve_column(formula.label) != roles.label:
        raise ValueError(
            f"`label` is {format_value(roles.label)}, but the left side of `formula` is "
            f"{format_value(formula.label)}. Omit `label`"
        )

    def resolve_columns(name: str) -> list[str]:
        return header.find_group(name) or [header.resolve_column(name)]

    if not (terms := formula.expand_terms(resolve_columns, roles.features)):
        raise ValueError("`formula` has no term other than the intercept")
    terms, text = _resolve_text_terms(terms, roles.categorical)
    functions = defaultdict(set)
    for factor in (factor for term in terms for factor in term.factors):
        functions[factor.column].add(factor.function)
    other_roles = {"the label": [roles.label], "the weight": [roles.weight or ""]}
    other_roles |= {"an offset": roles.offset, "dropped": dropped}
    _validate_exclusive_roles(
        *(
            {role: names, "a term of `formula`": list(functions)}
            for role, names in other_roles.items()
        )
    )
    if unused := sorted(roles.categorical - {*functions, roles.label, *roles.key_columns}):
        option = "reference" if unused[0] in roles.references else "categorical"
        raise ValueError(
            f"`{option}` names {format_value(unused[0])}, which `formula` does not use"
        )
    # A column that is only ever a category is read as text, which keeps codes such as 007.
    categorical = {name for name in functions if functions[name] == {"C"} or name == roles.group}
    return replace(
        roles,
        features=list(functions),
        categorical=roles.categorical | categorical,
        text=text,
        terms=terms,
    )


def _resolve_text_terms(
    terms: list[Term], categorical: frozenset[str]
) -> tuple[list[Term], frozenset[str]]:
    """Return `terms`, in which text(x) replaces a plain x, as from the dot; and each such x."""
    text_terms = [term for term in terms if term.has_text]
    if products := [str(term) for term in text_terms if len(term.factors) > 1]:
        raise ValueError(f"`formula`: text cannot be in an interaction, as in {products[0]!r}")
    text = frozenset(term.factors[0].column for term in text_terms)
    replaced = {Term((Factor(name),)) for name in text - categorical}
    return [term for term in terms if term not in replaced], text


def to_column_list(columns: Columns) -> list[Any]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str | Integral | int) else list(columns)


def _resolve_dropped_columns(
    columns: list[Any], headers: Sequence[Header], has_all_headers: bool
) -> list[str]:
    """Resolve `drop`. A name may occur in any of `headers`; a position refers to the first."""
    names: list[str] = []
    for column in columns:
        header = next((header for header in headers if header.find_matches(str(column))), None)
        members = [name for file_header in headers for name in file_header.find_group(column)]
        names += dict.fromkeys(members)
        if header and not isinstance(column, Integral):
            names += [header.names[index] for index in header.find_matches(column)]
        elif not members and (has_all_headers or str(column).lstrip("-").isdigit()):
            names.append(headers[0].resolve_column(column))
    return names


def _validate_exclusive_roles(*exclusive_sets: dict[str, list[str]]) -> None:
    """Raise `ValueError` if a column has two roles within one {role: columns} mapping."""
    for columns_by_role in exclusive_sets:
        role_by_column: dict[str, str] = {}
        for role, names in columns_by_role.items():
            for name in filter(None, names):
                if (first_role := role_by_column.setdefault(name, role)) != role:
                    raise ValueError(
                        f"column {format_value(name)} cannot be both {first_role} and {role}"
                    )


def _validate_same_columns(
    headers: Sequence[Header], required: list[str], ignored: list[str]
) -> None:
    """Check that each header has all `required` columns, and otherwise only `ignored` ones."""
    # Files usually share one header, so each distinct one is checked once, in its first file.
    for header in {tuple(header.names): header for header in headers[::-1]}.values():
        expected_indices = {
            *header.get_indices(dict.fromkeys(required)).values(),
            *(index for name in ignored for index in header.find_matches(name)),
        }
        for index, name in enumerate(header.names):
            if name and index not in expected_indices:
                raise ValueError(
                    f"{headers[0].source_name} has no column {format_value(name)}, "
                    f"which {header.source_name} has. Exclude it with `drop`"
                )
