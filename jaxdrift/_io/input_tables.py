"""A table of inputs out of a CSV or .npy file. docs/files.md shows the layouts."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from .._checks import choice, flag
from .._tables import check_size
from .spreadsheet import Row, Sheet, is_number

# What stands above a column of row names that pandas or R has saved.
_INDEX = "", "Unnamed: 0"
_MANY = 8  # numbers, which are in order by chance once in 20,160 rows


def read_inputs(path: Path, header: Any = None, drop: Any = ()) -> np.ndarray:
    """A row for each example. `drop` names the columns that are no inputs, such as labels."""
    drop = [drop] if isinstance(drop, str) else drop
    if not isinstance(drop, list | tuple) or not all(isinstance(name, str) for name in drop):
        raise TypeError(f"drop must be a column's name or a list of names, got {drop!r}")
    if path.suffix.lower() != ".npy":
        return _from_sheet(Sheet(path), header, drop)
    if header is not None or drop:
        raise ValueError("header and drop are for a CSV file")
    table = np.lib.format.open_memmap(path, mode="r")
    check_size(table.shape, np.float64().itemsize)
    return table


def _from_sheet(sheet: Sheet, header: Any, drop: Any) -> np.ndarray:
    top = list(itertools.islice(sheet, 3))
    if len(top) < 2:
        raise ValueError("it must have a row of numbers for each of two or more examples")
    has_header = _is_header(sheet, top) if header is None else flag("header", header)
    width = len(top[0].cells)
    if drop and not has_header:
        raise ValueError("drop needs a header, and it has none (a line with # first is a comment)")
    names = top[0].cells if has_header else [str(j + 1) for j in range(width)]
    dropped = [choice("each of drop", name, names) for name in drop]
    kept = {j: name or str(j + 1) for j, name in enumerate(names) if name not in dropped}
    if names[0] in _INDEX:
        kept.pop(0, None)
    check_size((sheet.lines, len(kept)), np.float64().itemsize)
    table, count = np.empty((sheet.lines, len(kept))), 0
    for row in itertools.islice(sheet, int(has_header), None):
        # Between spaces a gap would shift the later cells.
        if len(row.cells) > width or (len(row.cells) < width and sheet.separator == " "):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} cells and line {top[0].line} has {width}. "
                "Leave no cell empty, remove any title, and with decimal commas separate the "
                "cells by semicolons"
            )
        table[count] = sheet.numbers(row, kept)
        for j in np.flatnonzero(np.isinf(table[count]))[:1]:
            raise ValueError(f"line {row.line}, column {list(kept.values())[j]}: it is infinite")
        count += 1
    return table[:count]


def _is_header(sheet: Sheet, top: list[Row]) -> bool:
    """A header has no numbers, or else counts its columns as pandas does."""
    cells = top[0].cells[top[0].cells[0] in _INDEX :]
    if not any(map(is_number, cells)):
        return len(set(cells)) != 1 or len(cells) == 1  # no row of NA
    counted = list(itertools.takewhile(str.isdecimal, cells))  # a label's name may follow
    counts = any(counted == [str(j + first) for j in range(len(counted))] for first in (0, 1))
    if counts and len(counted) > 2 and not any(map(is_number, cells[len(counted) :])):
        return True
    if _is_ordered(sheet, Row(top[0].line, cells)) and not _is_ordered(sheet, top[1]):
        raise ValueError(
            f"the ordered numbers of line {top[0].line} may name the columns; say "
            '{ file = "…", header = true } or header = false'
        )
    return False


def _is_ordered(sheet: Sheet, row: Row) -> bool:
    """Like years or wavelengths: many numbers that only rise or fall, or a few in equal steps."""
    if len(row.cells) < 3 or not all(map(is_number, row.cells)):
        return False
    steps = np.diff(sheet.numbers(row, {j: str(j + 1) for j in range(len(row.cells))}))
    is_monotonic = abs(np.sign(steps).sum()) == len(steps)
    return bool(is_monotonic and (len(row.cells) >= _MANY or np.allclose(steps, steps[0])))
