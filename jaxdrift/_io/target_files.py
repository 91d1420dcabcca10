"""A stream's targets in a file of their own, with a row for each row of the inputs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from .file_columns import as_targets
from .spreadsheet import Sheet, is_number
from .table_files import INDEX, SHEETS, ColumnName, TableFile
from .text import inner_suffix


class TargetFile(NamedTuple):
    path: Path
    column: ColumnName | None = None  # None if it is the only one
    header: bool | None = None
    encoding: str | None = None


def read_targets(
    target: TargetFile, index: pandas.Index
) -> tuple[pandas.Series, pandas.Series | None]:
    """`as_targets` of that file, with the `index` of the inputs."""
    try:
        y, spelled = _read(target, len(index))
        if len(y) != len(index):
            raise ValueError(
                f"it has {len(y):,} targets for {len(index):,} rows of inputs. Empty lines count "
                "in neither file, and header = true or false says whether this one has a header"
            )
    except ValueError as error:
        raise ValueError(f"{target.path.name}: {error}") from None
    y = y.rename(None)  # which may be a mere number, and so the name of an input too
    return y.set_axis(index), None if spelled is None else spelled.set_axis(index)


def _read(target: TargetFile, count: int) -> tuple[pandas.Series, pandas.Series | None]:
    path, column, header, encoding = target
    if path.suffix.lower() == ".npy":
        return pandas.Series(np.lib.format.open_memmap(path, mode="r").squeeze()), None
    if column is None and inner_suffix(path) in SHEETS:
        sheet = Sheet(path, encoding, separators="\t;,")  # a label may have spaces
        return as_targets(sheet, _only_column(sheet, header, count))
    file = TableFile(path, header, [] if column is None else [column], encoding)
    if column is None and len(file.names) > 1:
        raise ValueError(f"it has {len(file.names)} columns; name the target with column =")
    j = 0 if column is None else file.find_one("column", column)
    return as_targets(file.source, pandas.Series(file.rows([j])[j], name=file.names[j]))


def _only_column(sheet: Sheet, header: bool | None, count: int) -> pandas.Series:
    """The cells of a file with one column, beside any names of its rows."""
    sheet.begin_at(0)
    if not sheet.top:
        raise ValueError("it is empty")
    has_index = sheet.top[0].cells[0] in INDEX
    if wide := [row for row in sheet.top if len(row.cells) > 1 + has_index]:
        raise ValueError(
            f"line {wide[0].line} has {len(wide[0].cells)} cells. Name the target with column =, "
            "put # before a title, or for decimal commas put sep=; in the first line"
        )
    j = int(has_index)
    rows = sheet.rows(has_header=False, as_text=[j])
    sheet.check_widths(rows)
    cells = pandas.Series(rows[j], name=str(j + 1))
    if header is None:
        # A label may look like a header, so only the number of rows and a word's rarity can tell.
        first = str(cells.iloc[0])
        is_lone_word = not is_number(first) and (cells == first).sum() == 1
        header = has_index or (is_lone_word and len(cells) == count + 1)
        if is_lone_word and not header and len(cells) == count:
            raise ValueError(
                f"{first!r:.40} in line {cells.index[0]} may be a header, and then a target is "
                "missing; if it is a label, say header = false"
            )
    return cells.iloc[1:] if header else cells
