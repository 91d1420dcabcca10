"""How the columns of a user's table become a learner's inputs.

A column of numbers or of booleans is one input. Each category is an input too, its *indicator*. A
column's first category takes that column's place. The others follow the table's own columns, in the
order of their first rows, so a later row never moves an input.
"""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from .label_types import list_labels, storable_label

# A column is "empty" while it has had nothing but gaps.
type Kind = Literal["number", "boolean", "category", "empty"]

# The standard deviation, as a share of the mean, up to which a column holds rounding errors alone,
# by the bytes of its floats. For float64 that covers long sums, and files with 15 digits. Shorter
# floats have no digits to spare, and get four units in the last place, or one.
ROUNDING = {8: 1e-14, 4: 4 * 2.0**-23, 2: 2.0**-10}
# So few different values may be categories even if none recurs, as in the first rows of a table.
_FEW_VALUES = 12
_MOST_VALUES = 1000  # each costs every row as much as a column does


def is_too_varied(distinct: int, cells: float) -> bool:
    """Whether so many different values among so many cells are hardly meant as categories."""
    return distinct > min(max(_FEW_VALUES, cells / 2), _MOST_VALUES)


class Encoding(NamedTuple):
    """The first three fields have an entry for each of the table's own columns."""

    kinds: tuple[Kind, ...]
    rounding: tuple[float, ...]  # entries of `ROUNDING`
    gaps: tuple[int, ...]  # the number of them so far
    # Each category with the index of its column, in the order of their first rows.
    categories: tuple[tuple[int, Hashable], ...] = ()
    scale: bool = True  # whether the numbers are standardised

    @classmethod
    def alike(cls, N: int, kind: Kind, scale: bool) -> Self:
        """The encoding of N columns of one kind, without gaps."""
        return cls((kind,) * N, (ROUNDING[8],) * N, (0,) * N, (), scale)

    @property
    def N(self) -> int:
        return len(self.kinds)

    @property
    def width(self) -> int:
        """The number of inputs, and so of W's columns."""
        return self.N + len(self.categories) - self.kinds.count("category")

    @property
    def has_indicators(self) -> bool:
        return "boolean" in self.kinds or "category" in self.kinds

    def places(self) -> np.ndarray:
        """For each of the `categories`, the index of its input."""
        columns = np.array([column for column, _ in self.categories], int)
        is_first = np.zeros(len(columns), bool)
        is_first[np.unique(columns, return_index=True)[1]] = True
        return np.where(is_first, columns, self.N - 1 + np.cumsum(~is_first))

    def categories_of(self, column: int) -> tuple[Hashable, ...]:
        return tuple(category for index, category in self.categories if index == column)

    def is_scaled(self) -> np.ndarray:
        """For each input, whether it is standardised."""
        are_numbers = [self.scale and kind in ("number", "empty") for kind in self.kinds]
        return np.pad(are_numbers, (0, self.width - self.N))

    def input_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """A name for each input, such as "region=north", given those of the columns."""
        inputs = [*names, *[""] * (self.width - self.N)]
        for (column, category), place in zip(self.categories, self.places(), strict=True):
            inputs[place] = f"{names[column]}={storable_label(category)}"
        return tuple(inputs)

    def describe(self, column: int) -> str:
        """What has been done to that column, in words."""
        kind, gaps = self.kinds[column], self.gaps[column]
        if kind == "empty":
            return "nothing but gaps, which are 0"
        if kind == "number":
            text, filling = "scaled" if self.scale else "not scaled", "the running mean"
        elif kind == "boolean":
            text, filling = "an indicator of True", "0"
        else:
            categories = self.categories_of(column)
            text = f"indicators of {len(categories):,} categories ({list_labels(categories)})"
            filling = "no category"
        return f"{text}, with {filling} in {gaps:,} gap{'s' * (gaps > 1)}" if gaps else text

    def storable(self) -> Self:
        return self._replace(categories=tuple((j, storable_label(x)) for j, x in self.categories))
