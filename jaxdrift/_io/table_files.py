"""Opens a CSV or ARFF file, and finds its header and the columns that a user names."""

import itertools
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas

from .._base.checks import choice, flag, integer
from .arff import Arff
from .spreadsheet import Row, Sheet, is_number
from .text import inner_suffix

# A column's name, or its number from 1.
type ColumnName = str | int

SHEETS = ".csv", ".tsv", ".txt", ".dat"
# What stands above a column of row names that pandas or R has saved.
INDEX = "", "Unnamed: 0"
_MANY = 8  # numbers, which are in order by chance once in 20,160 rows


class TableFile:
    """A table with the `names` of its columns, which are their numbers if it has no header.

    The names that the user has `named` help to find the header.
    """

    def __init__(
        self, path: Path, header: bool | None, named: Sequence[ColumnName], encoding: str | None
    ) -> None:
        if (suffix := inner_suffix(path)) not in (*SHEETS, ".arff"):
            raise ValueError(
                f"it must be a .npy file or a table of text: {', '.join(SHEETS)} or .arff, which "
                "may be packed as .gz or .zip"
            )
        self.source = (Arff if suffix == ".arff" else Sheet)(path, encoding)
        if isinstance(self.source, Arff):
            self.has_header, self.names = True, self.source.names
            return
        sheet, words = self.source, [name for name in named if isinstance(name, str)]
        sheet.begin_at(0 if header is False else _title_rows(sheet.top, words))
        if not (top := sheet.top):
            raise ValueError("it is empty")
        if header is None:
            spelled = {as_spelled(name, top[0].cells) for name in words if not is_number(name)}
            header = (bool(spelled) and spelled <= set(top[0].cells)) or _is_header(sheet, top)
        self.has_header = flag("header", header)
        if not header:
            sheet.begin_without_header()
        self.names = top[0].cells if header else [str(j + 1) for j in range(len(top[0].cells))]

    def find(self, what: str, column: ColumnName) -> list[int]:
        """The indices of the columns with that name or number. `what` is the user's key."""
        if isinstance(column, int):
            return [integer(f"{what}, if it is a number,", column, 1, len(self.names)) - 1]
        if not self.has_header and column not in self.names:
            raise ValueError(
                f"{what} names {column!r}, and the file has no header (a line with # first is a "
                "comment); give the column's number, from 1"
            )
        name = choice(what, as_spelled(column, self.names), self.names)
        return [j for j, x in enumerate(self.names) if x == name]

    def find_one(self, what: str, column: ColumnName) -> int:
        if len(found := self.find(what, column)) > 1:
            raise ValueError(f"it has two columns named {self.names[found[0]]}")
        return found[0]

    def columns_but(self, dropped: Collection[int]) -> dict[int, str]:
        """The other columns' names by their indices. A column of row names is left out too."""
        dropped = {*dropped, 0} if self.names[0] in INDEX else dropped
        return {j: x or str(j + 1) for j, x in enumerate(self.names) if j not in dropped}

    def rows(self, as_text: Collection[int] = ()) -> pandas.DataFrame:
        """The rows, indexed by their lines: see `Sheet.rows`."""
        if isinstance(self.source, Arff):
            return self.source.rows(as_text).rename_axis("line")
        if self.has_header and len(self.source.top) < 2:
            self.source.check_no_row_is_a_comment()
            raise ValueError("it has a header, and no examples")
        rows = self.source.rows(self.has_header, as_text)
        self.source.check_widths(rows)
        if 0 in as_text or rows[0].dtype.kind not in "iuf":
            self.source.check_no_row_is_a_comment()
        return rows.rename_axis("line")


def column_names(what: str, value: object) -> list[ColumnName]:
    """A user's name or number of a column, or a list of those, as a list."""
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not all(type(name) in (str, int) for name in names):
        raise TypeError(
            f"{what} must be a column's name or its number from 1, or a list of those, got "
            f"{value!r}"
        )
    return [name for name in names if isinstance(name, str | int)]


def _title_rows(top: list[Row], drop: list[str]) -> int:
    """Count the rows above the header. Without one, a title may be a faulty example, and stays."""
    candidates = {}
    for i, row in enumerate(top):
        numbers = sum(map(is_number, row.cells))
        names_drop = bool(drop) and all(as_spelled(x, row.cells) in row.cells for x in drop)
        if names_drop or _is_words(row.cells):
            candidates[i] = names_drop, len(row.cells) == len(top[-1].cells)
        if is_number(row.cells[0]) or 2 * numbers > len(row.cells):
            break  # the examples have begun
    # The header is the first row that names the dropped columns, or else is as wide as the table.
    return max(candidates, key=candidates.__getitem__, default=0)


def as_spelled(name: str, names: list[str]) -> str:
    """The header's spelling of a name, if just one differs from it by case or typography."""

    def fold(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold()

    matches = {x for x in names if fold(x) == fold(name)}
    return matches.pop() if len(matches) == 1 else name


def _is_header(sheet: Sheet, top: list[Row]) -> bool:
    """Whether the first row is a header: it has no numbers, or counts columns as pandas does."""
    cells = top[0].cells[1:] if top[0].cells[0] in INDEX else top[0].cells
    if _is_words(cells):
        return not _recurs(top)
    counted = list(itertools.takewhile(str.isdecimal, cells))  # a label's name may follow
    counts = any(counted == [str(j + first) for j in range(len(counted))] for first in (0, 1))
    if counts and len(counted) > 2 and not any(map(is_number, cells[len(counted) :])):
        return True
    is_ordered = [_is_ordered(sheet, row) for row in (Row(top[0].line, cells), *top[1:2])]
    if is_ordered == [True, False]:
        raise ValueError(
            f"the ordered numbers of line {top[0].line} may name the columns; say "
            '{ file = "…", header = true } or header = false'
        )
    return False


def _recurs(top: list[Row]) -> bool:
    """Whether most of the first row's words stand in their columns again, as categories do."""
    later = [row for row in top[1:] if row.cells != top[0].cells]  # a header may be repeated
    again = [any(row.cells[j : j + 1] == [x] for row in later) for j, x in enumerate(top[0].cells)]
    return 2 * sum(again) > len(again)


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
