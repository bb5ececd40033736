"""The checkpoint file: a NumPy .npz archive with a JSON header, and no pickle.

The header holds `settings`, `digests` and one entry of `fits` for each snapshot. Snapshot k also
has the arrays `slopes_k`, `intercept_k` and `history_k`. Stored files depend on all these names.
"""

import os
from collections.abc import Mapping, Set
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dist_logreg._utils import archive
from dist_logreg._utils.atomic import open_atomic, require_writable, resolve_path
from dist_logreg._utils.urls import (
    StorageOptions,
    format_path,
)
from dist_logreg.fitting.recovery.snapshots import StoredCoefficients
from dist_logreg.fitting.result import deserialize_history, serialize_history
from dist_logreg.optimize.solvers.loop import IterationRecord, Status

FORMAT, VERSION = "checkpoint", 1

# The settings that change the objective and that earlier releases lack, with their defaults.
_ADDED_SETTINGS = {"firth": "False"} | dict.fromkeys(
    ("lower_bounds", "upper_bounds", "penalty_factor", "bounds", "monotone", "trials", "prior"),
    "None",
)


class Termination(NamedTuple):
    solver: str
    status: Status
    separating_columns: list[int]


@dataclass(frozen=True, repr=False)
class FitSnapshot:
    """The state of one solve after the last iteration in `history`."""

    penalty: tuple[float, float]  # the L1 and L2 strengths
    coef: StoredCoefficients  # an array if the solve has ended or the fit has a checkpoint
    intercept: np.ndarray  # (K,)
    history: list[IterationRecord]
    termination: Termination | None = None  # None if the solve has not ended


@dataclass(frozen=True, repr=False)
class CheckpointState:
    settings: dict[str, str]  # the public options, formatted for comparison
    digests: dict[str, str]  # the fingerprints of "data" and "folds"
    snapshots: list[FitSnapshot]  # in the order of the solves

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls({name: _format_setting(value) for name, value in settings.items()}, {}, [])

    def describe_difference(self, other: Self) -> str | None:
        """Describe the first setting that differs from `other`'s, or return None.

        A setting that only one side has is from another release, and is ignored. The exceptions
        are `cv`, which marks a search, and `_ADDED_SETTINGS`.
        """
        if (is_search := "cv" in self.settings) != ("cv" in other.settings):
            return f"{'with' if is_search else 'without'} cross-validation"
        for name, value in (_ADDED_SETTINGS | self.settings).items():
            if value != other.settings.get(name, value):
                saved, current = (text.removesuffix(".0") for text in (value, other.settings[name]))
                return f"with `{name}={saved}`, not `{name}={current}`"
        return None


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], storage_options: StorageOptions = None
    ) -> None:
        require_writable(path, storage_options)
        self.name, self._path, self._storage_options = format_path(path), path, storage_options
        self._location = resolve_path(path, storage_options)
        self._temporary_path = None
        if isinstance(self._location, Path):
            self._path = self._location  # the working directory may change during the fit
            # The name is fixed, so that the next run replaces the file that a killed run left.
            self._temporary_path = self._location.with_name(f".{self._location.name}.draft")

    @property
    def exists(self) -> bool:
        return self._location.exists()

    def read_state(self) -> CheckpointState | None:
        if not self.exists:
            return None
        return archive.read_archive(
            self._path, FORMAT, VERSION, _deserialize_state, self._storage_options
        )

    def write_state(self, state: CheckpointState) -> None:
        self._remove_temporary_file()
        with open_atomic(self._path, self._storage_options, self._temporary_path) as file:
            archive.write_archive(file, FORMAT, VERSION, *_serialize_state(state))

    def remove_file(self) -> None:
        self._remove_temporary_file()
        self._location.unlink(missing_ok=True)

    def _remove_temporary_file(self) -> None:
        if self._temporary_path:
            self._temporary_path.unlink(missing_ok=True)


def _format_setting(value: Any) -> str:
    """Format equivalent values alike: 1 and 1.0, a list and an array, a set in any order."""
    if isinstance(value, Mapping):
        return str(sorted(f"{key}: {_format_setting(item)}" for key, item in value.items()))
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_format_setting, value))}]"
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return repr(float(value)) if is_number else str(value)


def _serialize_state(state: CheckpointState) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    fits, arrays = [], dict[str, np.ndarray]()
    for index, snapshot in enumerate(state.snapshots):
        assert isinstance(snapshot.coef, np.ndarray)
        end = snapshot.termination
        ending = end and [end.solver, end.status.value, end.separating_columns]
        fits.append({"penalty": snapshot.penalty, "ending": ending})
        arrays |= {
            f"slopes_{index}": snapshot.coef,
            f"intercept_{index}": snapshot.intercept,
            f"history_{index}": serialize_history(snapshot.history),
        }
    return {"settings": state.settings, "digests": state.digests, "fits": fits}, arrays


def _deserialize_state(header: dict[str, Any], arrays: np.lib.npyio.NpzFile) -> CheckpointState:
    snapshots = [
        FitSnapshot(
            penalty=tuple(fit["penalty"]),
            coef=arrays[f"slopes_{index}"],
            intercept=arrays[f"intercept_{index}"],
            history=deserialize_history(arrays[f"history_{index}"]),
            termination=(end := fit["ending"])
            and Termination(solver=end[0], status=Status(end[1]), separating_columns=end[2]),
        )
        for index, fit in enumerate(header["fits"])
    ]
    return CheckpointState(dict(header["settings"]), dict(header["digests"]), snapshots)
