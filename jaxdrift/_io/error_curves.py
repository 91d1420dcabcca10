"""Times and observed errors out of a CSV file. docs/files.md shows the layouts."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from .._checks import choice
from .spreadsheet import Row, Sheet, is_number

# The columns in which our own files have the errors, in order of preference.
_ERRORS = "observed_mean", "error", "error_mean"
_SYNONYMS = {"α": "alpha", "alphas": "alpha", "errors": "error", "runs": "run"}


def read_times(path: Path, column: Any = None) -> np.ndarray:
    """The times, in the order in which `read_errors` gives the errors."""
    table = _Table(Sheet(path), wanted := _wanted(column))
    if not table.names:
        times = np.squeeze(table.matrix())
        if times.ndim > 1:
            raise ValueError("it has no column named alpha")
        return np.atleast_1d(times.filled(np.nan))
    times = table.times(*wanted[:1])
    return np.unique(times) if "alpha" in table.names else times


def read_errors(path: Path, column: Any = None) -> Any:
    """A table with a row for each run and a column for each time, masked where a cell is empty."""
    table = _Table(Sheet(path), wanted := _wanted(column))
    if not table.names:
        return np.squeeze(table.matrix())
    table.check_status()
    columns = [table.place(name) for name in wanted] or table.error_columns()
    errors = np.ma.stack([table.numbers(column) for column in columns])
    if "alpha" not in table.names:
        if len(set(table.runs())) > 1:
            raise ValueError("it has a column run, but no column named alpha")
        return errors
    return _by_run_and_time(table, errors.filled(np.nan))


class _Table:
    """The rows below the header, which is the first row that names a column that we know."""

    def __init__(self, sheet: Sheet, wanted: list[str]) -> None:
        self._sheet, rows, known = sheet, list(sheet), {"alpha", "run", *_ERRORS, *wanted}
        top = next((i for i, row in enumerate(rows) if known & set(map(_name, row.cells))), None)
        self.names = [] if top is None else list(map(_name, rows[top].cells))
        self.rows = rows if top is None else rows[top + 1 :]
        if not self.rows:
            raise ValueError("it has no rows of numbers")
        if top is None and (wanted or not all(map(is_number, rows[0].cells))):
            raise ValueError(
                f"it has no header with the columns alpha and {(*wanted, 'error')[0]}; "
                f"line {rows[0].line} holds {', '.join(rows[0].cells)!r:.80}"
            )
        for row in self.rows:
            if self.names and len(row.cells) > len(self.names):
                raise ValueError(
                    f"line {row.line} has {len(row.cells)} cells and the header {len(self.names)}; "
                    "name every column, and with decimal commas separate the cells by semicolons"
                )
        if self.names[:1] == ["run"] and all(map(is_number, self.names[1:])) and top is not None:
            self._unstack(rows[top])

    def place(self, name: str) -> int:
        if self.names.count(choice("the column", name, list(filter(None, self.names)))) > 1:
            raise ValueError(f"it has two columns named {name}")
        return self.names.index(name)

    def error_columns(self) -> list[int]:
        """That of the errors; or else one for each run, which are named alike but for a number."""
        for name in _ERRORS:
            if name in self.names:
                return [self.place(name)]
        others = [name for name in self.names if name not in ("", "alpha", "run")]
        stems = {re.sub(r"[\s_.#-]*\d+$", "", name) for name in others}
        if not others:
            raise ValueError("it has no column named error")
        if len(stems) != 1 or stems - {"", "run", "seed", "error"}:
            raise ValueError(
                f"it has no column named error; say which of {', '.join(others):.200} holds the "
                'errors, as in { file = "…", column = "…" }'
            )
        return [self.place(name) for name in others]

    def times(self, name: str = "alpha") -> np.ndarray:
        column = self.place(name)
        return np.array([self._sheet.number(row, column, name) for row in self.rows])

    def runs(self) -> list[str]:
        if "run" not in self.names:
            return [""] * len(self.rows)
        runs = [row.cell(self.place("run")) for row in self.rows]
        if "" in runs:
            raise ValueError(f"line {self.rows[runs.index('')].line}, column run: it is empty")
        return runs

    def numbers(self, column: int) -> np.ma.MaskedArray:
        name = self.names[column] if self.names else str(column + 1)
        values = [
            self._sheet.number(row, column, name) if row.cell(column) else None for row in self.rows
        ]
        return np.ma.masked_array(np.array(values, float), [x is None for x in values])

    def matrix(self) -> Any:
        width = max(len(row.cells) for row in self.rows)
        return np.ma.stack([self.numbers(column) for column in range(width)], axis=1)

    def check_status(self) -> None:
        """Our files leave a run's cells empty once it has diverged. The others' mean is biased."""
        if "status" in self.names:
            column = self.place("status")
            for row in self.rows:
                if is_number(row.cell(column)) and self._sheet.number(row, column, "status"):
                    raise ValueError(
                        f"line {row.line} has the status {row.cell(column)}, so it has failed; a "
                        "fit to the other runs alone would be biased"
                    )

    def _unstack(self, header: Row) -> None:
        """From a row for each run, under a header of times, to a row for each run and time."""
        self.names = ["run", "alpha", "error"]
        self.rows = [
            Row(row.line, [row.cell(0), time, row.cell(column)])
            for row in self.rows
            for column, time in enumerate(header.cells[1:], 1)
        ]


def _by_run_and_time(table: _Table, errors: np.ndarray) -> pandas.DataFrame:
    """`errors` has the numbers of each column of errors."""
    index = pandas.MultiIndex.from_arrays([table.runs(), table.times()], names=["run", "alpha"])
    rows = pandas.DataFrame(errors.T, index)
    # A time may have been recorded twice, with the same error.
    clashes = index.duplicated() & ~rows.reset_index().duplicated().to_numpy()
    for i in np.flatnonzero(clashes)[:1]:
        raise ValueError(
            f"line {table.rows[i].line} gives a second error for α = {index[i][1]:g}; tell the "
            "runs apart in a column named run, and keep the rows of one model only"
        )
    return rows[~index.duplicated()].unstack("run").T.astype("Float64")


def _name(text: str) -> str:
    """Without case, and without a unit in brackets."""
    name = re.sub(r"\s*[(\[].*[)\]]$", "", text.strip()).lower()
    return _SYNONYMS.get(name, name)


def _wanted(column: Any) -> list[str]:
    columns = [] if column is None else column if isinstance(column, list) else [column]
    if not all(isinstance(name, str) for name in columns):
        raise TypeError(f"column must be a name or a list of names, got {column!r}")
    return list(map(_name, columns))
