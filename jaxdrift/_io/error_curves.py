"""Times and observed errors out of a CSV file. docs/appendix/fit.md shows the layouts."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from .._base.checks import choice
from .spreadsheet import Sheet, is_number

# The columns in which our own files have each quantity, in order of preference.
_COLUMNS = {name: ("observed_mean", name, f"{name}_mean") for name in ("error", "loss")}
_SYNONYMS = {"α": "alpha", "alphas": "alpha", "errors": "error", "losses": "loss", "runs": "run"}


def read_times(path: Path, column: object = None, encoding: str | None = None) -> np.ndarray:
    """The times, in the order in which `read_errors` gives the errors."""
    sheet, wanted = Sheet(path, encoding), _column_names(column)
    if not _find_header(sheet, wanted):
        times = _bare_numbers(sheet)
        if times.ndim > 1:
            raise ValueError("it has no column named alpha")
        return np.atleast_1d(times.filled(np.nan))
    rows, name = _named_rows(sheet), wanted[0] if wanted else "alpha"
    times = sheet.numbers(_column(rows, name), name)
    return np.unique(times) if "alpha" in rows else times


def read_errors(
    path: Path, column: object = None, quantity: str = "error", encoding: str | None = None
) -> Any:
    """A table with a row for each run and a column for each time, masked where a cell is empty."""
    sheet, wanted = Sheet(path, encoding), _column_names(column)
    if not _find_header(sheet, wanted):
        return _bare_numbers(sheet)
    rows = _named_rows(sheet, quantity)
    if "status" in rows:
        _check_status(sheet, _column(rows, "status"))
    names = wanted or _error_columns(list(rows), quantity)
    errors = np.stack([sheet.numbers(_column(rows, name), name, gaps=True) for name in names])
    runs = _column(rows, "run") if "run" in rows else pandas.Series("", rows.index)
    if runs.isna().any():
        raise ValueError(f"line {rows.index[runs.isna()][0]}, column run: it is empty")
    if "alpha" in rows:
        return _by_run_and_time(runs, sheet.numbers(_column(rows, "alpha"), "alpha"), errors)
    if runs.nunique() > 1:
        raise ValueError("it has a column run, but no column named alpha")
    return np.ma.masked_invalid(errors)


def _find_header(sheet: Sheet, wanted: list[str]) -> bool:
    """Begin the sheet at the first row that names a column that we know, if there is one."""
    known = {"alpha", "run", *_COLUMNS["error"], *_COLUMNS["loss"], *wanted}
    headers = (i for i, row in enumerate(sheet.top) if known & set(map(_name, row.cells)))
    has_header = (index := next(headers, None)) is not None
    sheet.begin_at(index or 0)
    if len(sheet.top) < (2 if has_header else 1):
        raise ValueError("it has no rows of numbers")
    if not has_header and (wanted or not all(map(is_number, sheet.top[0].cells))):
        raise ValueError(
            f"it has no header with the columns alpha and {(*wanted, 'error')[0]}; "
            f"line {sheet.top[0].line} holds {', '.join(sheet.top[0].cells)!r:.80}"
        )
    return has_header


def _bare_numbers(sheet: Sheet) -> Any:
    rows = sheet.rows(has_header=False)
    width = np.flatnonzero(rows.notna().any())[-1] + 1
    columns = [sheet.numbers(rows.loc[:, j], str(j + 1), gaps=True) for j in range(width)]
    return np.ma.masked_invalid(np.column_stack(columns).squeeze())


def _named_rows(sheet: Sheet, quantity: str = "error") -> pandas.DataFrame:
    """The rows below the header. A row for each run becomes a row for each run and time."""
    line, cells, _ = sheet.top[0]
    names = list(map(_name, cells))
    as_text = [j for j, name in enumerate(names) if name in ("run", "status")]
    rows = sheet.rows(has_header=True, as_text=as_text)
    sheet.check_widths(rows, gaps=True)
    if len(names) == 1 or names[0] != "run" or not all(map(is_number, names[1:])):
        return rows.iloc[:, : len(names)].set_axis(names, axis=1)
    times = [sheet.number(time, line, "alpha") for time in cells[1:]]
    errors = [sheet.numbers(rows.loc[:, j], cells[j], gaps=True) for j in range(1, len(cells))]
    runs = rows[0].repeat(len(times)).to_frame("run")
    return runs.assign(
        alpha=np.tile(times, len(rows)), **{quantity: np.column_stack(errors).ravel()}
    )


def _column(rows: pandas.DataFrame, name: str) -> Any:
    names = list(filter(None, rows.columns.tolist()))
    if names.count(choice("the column", name, names)) > 1:
        raise ValueError(f"it has two columns named {name}")
    return rows[name]


def _error_columns(names: list[str], quantity: str) -> list[str]:
    """The column of errors, or else one for each run, which are named alike but for a number."""
    if "observed_mean" in names and (held := "loss" if "loss" in names else "error") != quantity:
        raise ValueError(f'it is a fit to the {held}; say quantity = "{held}"')
    for name in _COLUMNS[quantity]:
        if name in names:
            return [name]
    others = [name for name in names if name not in ("", "alpha", "run")]
    stems = {re.sub(r"[\s_.#-]*\d+$", "", name) for name in others}
    if not others:
        raise ValueError(f"it has no column named {quantity}")
    if len(stems) != 1 or stems - {"", "run", "seed", quantity}:
        raise ValueError(
            f"it has no column named {quantity}; say which of {', '.join(others):.200} holds the "
            'values, as in { file = "…", column = "…" }'
        )
    return others


def _check_status(sheet: Sheet, statuses: pandas.Series) -> None:
    """Refuses failed runs: their cells are empty, and the mean of the other runs is biased."""
    for line, status in statuses.dropna().drop_duplicates().items():
        if is_number(status) and sheet.number(status, line, "status"):
            raise ValueError(
                f"line {line} has the status {status}, so it has failed; a fit to the other runs "
                "alone would be biased"
            )


def _by_run_and_time(
    runs: pandas.Series, times: np.ndarray, errors: np.ndarray
) -> pandas.DataFrame:
    """Pivots to (runs, times). `runs` is indexed by line; `errors` has a row for each column."""
    index = pandas.MultiIndex.from_arrays([runs, times], names=["run", "alpha"])
    rows = pandas.DataFrame(errors.T, index)
    # A time may have been recorded twice, with the same error.
    clashes = index.duplicated() & ~rows.reset_index().duplicated().to_numpy()
    if clashes.any():
        i = int(clashes.argmax())
        raise ValueError(
            f"line {runs.index[i]} gives a second error for α = {times[i]:g}; tell the "
            "runs apart in a column named run, and keep the rows of one model only"
        )
    return rows[~index.duplicated()].unstack("run").T.astype("Float64")


def _name(text: str) -> str:
    """A column's standard name: lower case, without a unit in brackets, and with no synonyms."""
    name = re.sub(r"\s*[(\[].*[)\]]$", "", unicodedata.normalize("NFKC", text).strip()).lower()
    return _SYNONYMS.get(name, name)


def _column_names(column: object) -> list[str]:
    columns = [] if column is None else column if isinstance(column, list) else [column]
    names = [name for name in columns if isinstance(name, str)]
    if len(names) < len(columns):
        raise TypeError(f"column must be a name or a list of names, got {column!r}")
    return list(map(_name, names))
