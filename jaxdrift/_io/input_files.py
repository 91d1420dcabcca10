"""A table of inputs, and any targets, out of a CSV or .npy file. docs/files.md has the layouts."""

import itertools
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

from .._base.checks import choice, flag, integer
from .._base.input_table import check_size
from .spreadsheet import Row, Sheet, is_number

# What stands above a column of row names that pandas or R has saved.
_INDEX = "", "Unnamed: 0"
# How R, spreadsheets and the UCI repository write a missing value.
_GAPS = "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "?"
_MANY = 8  # numbers, which are in order by chance once in 20,160 rows
EXACT_INTEGERS = 2**53  # below this size, float64 holds every whole number


class Labelled(NamedTuple):
    """Inputs and their targets, indexed by the lines of their file."""

    X: pandas.DataFrame
    y: pandas.Series
    # If y is numbers, each as the file spells it. As labels, 1.1 and 1.10 are not the same.
    spelled: pandas.Series | None


def read_inputs(
    path: Path,
    header: bool | None = None,
    drop: str | Sequence[str] = (),
    target: str | int | None = None,
    encoding: str | None = None,
) -> Any:
    """A row for each example, or with the name of a `target` column those as `Labelled`.

    `drop` names the other columns that are no inputs.
    """
    drop = [drop] if isinstance(drop, str) else drop
    if not isinstance(drop, list | tuple) or not all(isinstance(name, str) for name in drop):
        raise TypeError(f"drop must be a column's name or a list of names, got {drop!r}")
    if type(target) not in (str, int, type(None)):
        raise TypeError(f"target must be a column's name, or its number from 1, got {target!r}")
    if path.suffix.lower() != ".npy":
        return _from_sheet(Sheet(path, encoding), header, list(drop), target)
    if header is not None or drop or target is not None or encoding is not None:
        raise ValueError("header, drop, target and encoding are for a CSV file")
    table = np.lib.format.open_memmap(path, mode="r")
    check_size(table.shape, np.float64().itemsize)
    return table


def _from_sheet(
    sheet: Sheet, header: bool | None, drop: list[str], target: str | int | None
) -> Any:
    named = [*drop, target] if isinstance(target, str) else drop
    sheet.begin_at(0 if header is False else _title_rows(sheet.top, named))
    if len(top := sheet.top) < 2:
        raise ValueError("it must have a row of numbers for each of two or more examples")
    if header is None:
        spelled = [_as_spelled(name, top[0].cells) for name in named if not is_number(name)]
        header = (bool(spelled) and set(spelled) <= set(top[0].cells)) or _is_header(sheet, top)
    if not flag("header", header) and named:
        raise ValueError(
            f"{'drop' if drop else 'a target by name'} needs a header, and it has none (a line "
            "with # first is a comment)"
        )
    names = top[0].cells if header else [str(j + 1) for j in range(len(top[0].cells))]
    dropped = [choice("each of drop", _as_spelled(name, names), names) for name in drop]
    column = None if target is None else _target_column(target, names)
    kept = {j: x or str(j + 1) for j, x in enumerate(names) if x not in dropped and j != column}
    if names[0] in _INDEX:
        kept.pop(0, None)
    rows = sheet.rows(header, as_text=[] if column is None else [column])
    sheet.check_widths(rows)
    table = np.empty((len(rows), len(kept)))
    for i, (j, name) in enumerate(kept.items()):
        table[:, i] = sheet.numbers(rows.loc[:, j], name)
    if column is None:
        return pandas.DataFrame(table, columns=list(kept.values()), copy=False) if header else table
    if column == 0:
        sheet.check_no_row_is_a_comment()
    cells = pandas.Series(rows[column], name=names[column]).rename_axis("line")
    y = _targets(sheet, cells, names[column])
    X = pandas.DataFrame(table, y.index, list(kept.values()), copy=False)
    return Labelled(X, y, cells if y.dtype.kind in "if" else None)


def _target_column(target: str | int, names: list[str]) -> int:
    if isinstance(target, int):
        return integer("target, if it is a number,", target, 1, len(names)) - 1
    if names.count(name := choice("target", _as_spelled(target, names), names)) > 1:
        raise ValueError(f"it has two columns named {name}")
    return names.index(name)


def _targets(sheet: Sheet, cells: pandas.Series, name: str) -> pandas.Series:
    """Truth values, numbers if most cells are numbers, or words. Whole numbers stay whole."""
    texts = cells.drop_duplicates()
    if len(gaps := texts.loc[texts.isin(_GAPS) | texts.isna()]):
        line, text = gaps.index[0], gaps.iloc[0]
        cause = f"{text!r} marks a gap" if isinstance(text, str) else "the cell is empty"
        raise ValueError(f"line {line}, column {name}: {cause}")
    if texts.str.lower().isin(["true", "false"]).all():
        return cells.str.lower() == "true"
    if 2 * cells.isin([text for text in texts if is_number(text)]).sum() <= len(cells):
        return cells
    numbers = cells.map(dict(zip(texts, sheet.numbers(texts, name), strict=True)))
    is_whole = (numbers % 1 == 0).all() and abs(numbers).max() < EXACT_INTEGERS
    return numbers.astype(int if is_whole else float)


def _title_rows(top: list[Row], drop: list[str]) -> int:
    """Count the rows above the header. Without one, a title may be a faulty example, and stays."""
    candidates = {}
    for i, row in enumerate(top):
        numbers = sum(map(is_number, row.cells))
        names_drop = bool(drop) and all(_as_spelled(x, row.cells) in row.cells for x in drop)
        if names_drop or _is_words(row.cells):
            candidates[i] = names_drop, len(row.cells) == len(top[-1].cells)
        if is_number(row.cells[0]) or 2 * numbers > len(row.cells):
            break  # the examples have begun
    # The header is the first row that names the dropped columns, or else is as wide as the table.
    return max(candidates, key=candidates.__getitem__, default=0)


def _as_spelled(name: str, names: list[str]) -> str:
    """The header's spelling of a name, if just one differs from it by case or typography."""

    def fold(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold()

    matches = {x for x in names if fold(x) == fold(name)}
    return matches.pop() if len(matches) == 1 else name


def _is_header(sheet: Sheet, top: list[Row]) -> bool:
    """Whether the first row is a header: it has no numbers, or counts columns as pandas does."""
    cells = top[0].cells[1:] if top[0].cells[0] in _INDEX else top[0].cells
    if _is_words(cells):
        return True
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


def _is_words(cells: list[str]) -> bool:
    """No cell is a number, and the row is not one word repeated, such as NA."""
    return not any(map(is_number, cells)) and (len(set(cells)) != 1 or len(cells) == 1)


def _is_ordered(sheet: Sheet, row: Row) -> bool:
    """Like years or wavelengths: many numbers that only rise or fall, or a few in equal steps."""
    if len(row.cells) < 3 or not all(map(is_number, row.cells)):
        return False
    steps = np.diff([sheet.number(x, row.line, str(j)) for j, x in enumerate(row.cells, 1)])
    is_monotonic = abs(np.sign(steps).sum()) == len(steps)
    return bool(is_monotonic and (len(row.cells) >= _MANY or np.allclose(steps, steps[0])))
