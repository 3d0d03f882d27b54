"""A table's rows, read by column, with errors that name the row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sb3_ope.common.errors import InputError
from sb3_ope.common.spaces import to_batch
from sb3_ope.readers.table.cells import (
    MISSING_WORDS,
    InvalidCellError,
    encode_categories,
    factorize_identifiers,
    format_label,
    parse_numbers,
)
from sb3_ope.readers.table.columns import ColumnRoles, list_columns
from sb3_ope.readers.table.formats import FILE_COLUMN

_MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class Table:
    """
    :param frame: one row per step, indexed by the row's label in its source.
    :param categories: for each categorical column, the names of 0, 1, ...
    """

    frame: pd.DataFrame
    roles: ColumnRoles
    categories: Mapping[str, Sequence[Any]]

    def __len__(self) -> int:
        return len(self.frame)

    def select_rows(self, indices: np.ndarray) -> Self:
        return replace(self, frame=self.frame.take(indices))

    def describe_row(self, is_selected: ArrayLike) -> str:
        """The location of the first selected row, such as ``episode 10 (row 6)``."""
        row = self.frame.iloc[[np.argmax(is_selected)]]
        location = f"row {row.index[0]}"
        if self.frame.attrs.get("is_directory"):
            location += f" of {row[FILE_COLUMN].iloc[0]}"
        labels = [format_label(row[name].iloc[0]) for name in self.roles.get("episode", ())]
        return f"episode {'/'.join(labels)} ({location})" if labels else location

    def read_batch(self, columns: list[str] | dict[str, list[str]], is_optional: ArrayLike = False) -> np.ndarray:
        """[N, ...], the columns side by side, with one field per key if ``columns`` is a dict.

        :param is_optional: the rows that may be blank. Their blank cells are NaN.
        """
        if isinstance(columns, dict):
            return to_batch({key: self.read_batch(names, is_optional) for key, names in columns.items()})
        parts = [self._read_column(name) for name in columns]
        for name, part in zip(columns, parts, strict=True):
            if np.isfinite(part).all():
                continue
            if (is_invalid := ~np.isfinite(part).reshape(len(part), -1).all(axis=1) & ~np.array(is_optional)).any():
                raise InputError(
                    f"The {name!r} of {self.describe_row(is_invalid)} is blank, NaN or infinite. "
                    "Fill it in, or remove that episode."
                )
        if len(parts) == 1 and parts[0].ndim > 1:
            return parts[0]
        return np.hstack([part.reshape(len(part), -1) for part in parts])

    def read_scalars(self, name: str, is_optional: ArrayLike = False) -> np.ndarray:
        """[N], a column with one number per row."""
        values = self.read_batch([name], is_optional)
        if values.size != len(values):
            raise InputError(f"The column {name!r} has shape {values.shape[1:]} in each row. It needs one number.")
        return values.ravel()

    def read_flags(self, names: list[str]) -> np.ndarray:
        """[N, K] booleans."""
        values = self.read_batch(names).reshape(len(self), -1)
        if (is_invalid := ((values != 0) & (values != 1)).any(axis=1)).any():
            raise InputError(
                f"The {names[0]!r} of {self.describe_row(is_invalid)} is not a flag. Write TRUE or FALSE, or 1 or 0."
            )
        return values == 1

    def rank_groups(self, names: list[str]) -> np.ndarray:
        """[N], the dense rank of each row's combination of identifiers."""
        ranks = np.zeros(len(self), np.int64)
        for index, name in enumerate(names):
            missing_words = MISSING_WORDS if name in self.roles.get("episode", ()) else ("",)
            codes, identifiers = factorize_identifiers(self.frame[name], missing_words)
            ranks = pd.factorize(ranks * len(identifiers) + codes, sort=True)[0] if index else codes
        return ranks

    def _read_column(self, name: str) -> np.ndarray:
        cells = self.frame[name]
        try:
            return encode_categories(cells, self.categories[name]) if name in self.categories else parse_numbers(cells)
        except InvalidCellError as error:
            location = f"Row {cells.index[error.index]}"
            if self.frame.attrs.get("is_directory"):
                location += f" of {self.frame[FILE_COLUMN].iloc[error.index]}"
            cell = str(cells.iloc[error.index])
            raise InputError(f"{location} has {cell!r:.60} as its {name!r}. {self._describe_remedy(name)}") from None

    def _describe_remedy(self, name: str) -> str:
        if name in self.categories:
            return f"That is not among the names {list(self.categories[name])}. Add it to them, or correct the cell."
        labels = self.frame[name].dropna().astype(str).str.strip().unique()
        is_categorical = pd.Series(labels).str.match(r"[^\W\d][^(]*$").mean() > 0.5
        if is_categorical and name in list_columns(self.roles["obs"]) + list_columns(self.roles["action"]):
            names = sorted(labels)[:_MAX_LISTED_NAMES]
            option = f"observation_categories={{{name!r}: [...]}} (--observation-categories {name}=NAME,...)"
            if self.roles["action"] == [name]:
                option = "action_names=[...] (--action-names NAME,...)"
            elif name in self.roles["action"]:
                option = f"action_names={{{name!r}: [...]}} (--action-names {name}=NAME,...)"
            return (
                f"The column holds {len(labels)} names, {names}, and their order is unknown. "
                f"List them in the order in which the policy numbers them, from 0: {option}."
            )
        if self.roles.get("step") == [name]:
            return (
                "Steps are counters, or timestamps with a date. If the rows are in order, pass columns={'step': None}."
            )
        roles = [role for role in ("done", "reset_seed") if self.roles.get(role) == [name]]
        alternative = "".join(f" If it is not the {role} column, pass columns={{'{role}': None}}." for role in roles)
        return f"Every cell of that column must be a plain number, or a list of equally many.{alternative}"
