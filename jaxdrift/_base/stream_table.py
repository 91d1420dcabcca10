"""A user's table that has passed its checks, and is read as blocks of numbers without a copy."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import numpy as np

from .containers import is_pandas
from .input_table import CHUNK, Cells


@dataclasses.dataclass(frozen=True, eq=False)
class StreamTable:
    """One or more rows of numbers, with NaN for a gap. `columns.py` makes one of any table.

    The `cells` stay in the user's memory, in the user's dtypes. Indicator columns exist only in the
    blocks that are read.
    """

    cells: Cells  # zero in a column of categories
    # For each row and each column of categories, the place of its indicator, or −1 for a gap.
    indicators: np.ndarray | None = None
    added: int = 0  # the number of indicator columns after the table's own
    has_gaps: bool = False  # among the numbers
    positions: np.ndarray | None = None  # of the rows among the cells; None for all in their order

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.cells.shape[1] + self.added

    def __len__(self) -> int:
        return len(self.cells if self.positions is None else self.positions)

    def take(self, indices: np.ndarray) -> Self:
        """The table of these rows, in this order."""
        positions = indices if self.positions is None else self.positions[indices]
        return dataclasses.replace(self, positions=positions)

    def read(self, first: int, count: int) -> np.ndarray:
        """Up to `count` rows as float64, which may be a view of the user's memory."""
        rows = slice(first, first + count)
        rows = rows if self.positions is None else self.positions[rows]
        part = self.cells.iloc[rows] if is_pandas(self.cells) else self.cells[rows]
        numbers = part.to_numpy(float) if is_pandas(part) else np.asarray(part, float)
        if self.indicators is None:
            return numbers
        # The place −1 of a gap lies in a spare last column, which is cut off again.
        wide = np.zeros((len(numbers), self.shape[1] + 1))
        wide[:, : numbers.shape[1]] = numbers
        np.put_along_axis(wide, self.indicators[rows], 1, axis=1)
        return wide[:, :-1]

    def chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """All rows, a few at a time, each with its slice of the table."""
        count = -(-CHUNK // self.shape[1])
        for first in range(0, len(self), count):
            yield slice(first, first + count), self.read(first, count)

    def write_to(self, out: np.ndarray) -> None:
        for span, chunk in self.chunks():
            out[span] = chunk

    def column(self, index: int) -> np.ndarray:
        cells = self.cells.iloc[:, index] if is_pandas(self.cells) else self.cells[:, index]
        values = np.asarray(cells, float)
        return values if self.positions is None else values[self.positions]

    def flat_view(self) -> np.ndarray | None:
        """All the numbers, row after row, if the user's memory holds them so as float64."""
        cells = self.cells
        if self.positions is not None or not isinstance(cells, np.ndarray):
            return None
        is_flat = cells.dtype == np.float64 and cells.flags.c_contiguous and cells.flags.aligned
        return cells.reshape(-1) if is_flat else None
