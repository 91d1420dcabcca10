"""A user's table that has passed the checks of its cells, and is read in blocks without a copy."""

import dataclasses
from typing import Self

import numpy as np

from .containers import is_pandas
from .input_table import CHUNK, Cells, as_cells, check_cells, finite_rows, holds_numbers, shape_of


@dataclasses.dataclass(frozen=True, eq=False)
class FiniteTable:
    """One or more rows of finite numbers. It stays in the user's memory, in the user's dtypes."""

    cells: Cells
    positions: np.ndarray | None = None  # of the rows among the cells; None for all in their order

    @classmethod
    def of(cls, name: str, data: object) -> Self:
        """Raises for a bad cell. Python's objects are slow to read, and are converted once."""
        cells = as_cells(data, name)
        shape_of(cells, name, least=1)
        if not holds_numbers(cells):
            return cls(finite_rows(name, cells))
        check_cells(cells, name)
        return cls(cells if is_pandas(cells) else np.asarray(cells))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.cells.shape[1]

    def __len__(self) -> int:
        return len(self.cells if self.positions is None else self.positions)

    def read(self, first: int, count: int) -> np.ndarray:
        """Up to `count` rows as float64, which may be a view of the user's memory."""
        rows = slice(first, first + count)
        rows = rows if self.positions is None else self.positions[rows]
        part = self.cells.iloc[rows] if is_pandas(self.cells) else self.cells[rows]
        return part.to_numpy(float) if is_pandas(part) else np.asarray(part, float)

    def write_to(self, out: np.ndarray) -> None:
        """Copies all rows, a few at a time, so that no further table is needed on the way."""
        count = -(-CHUNK // self.shape[1])
        for first in range(0, len(self), count):
            out[first : first + count] = self.read(first, count)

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
