"""A CSV file as a DataFrame, and the numbers in it, whatever a spreadsheet's number format."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

from .._base.input_table import check_size
from .text import read_text

MOST_BYTES = 2**28
_SAMPLE = 200  # rows that show how the file is written
_SEPARATORS = "\t;, "  # a comma may be a decimal mark, so it comes late
_SEP_LINE = re.compile(r'"?sep=([,;|\t])')  # how Excel is told the separator
# A row may also begin with a spreadsheet's error, such as #DIV/0! or #N/A.
_COMMENT = re.compile(r"#(?!(?:[A-Z/0]+[!?]|N/A|NV)(?:[,;\t]|\s*$))")
# A number, by its decimal mark. pandas's `thousands=` does not check for groups of three digits,
# so it would read 1,5 as 15 and the date 1.2.2026 as 122026.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+)"
        rf"(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]+)? ?%?"
    )
    for mark, thousands in (".,", ",.")
}
# What else a number may be typed with: a true minus, no-break and thin spaces, full-width forms.
_TO_ASCII = str.maketrans("−\u00a0\u2007\u2009\u202f", "-    ")
_TO_ASCII |= {ord("！") + i: ord("!") + i for i in range(ord("~") - ord("!") + 1)}
# Before 3.1, pandas may get a float's last digit wrong without this option, which 3.1 deprecates.
_IS_OLD_PANDAS = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
EXACT: dict[str, Any] = {"float_precision": "round_trip"} if _IS_OLD_PANDAS else {}


class Row(NamedTuple):
    line: int
    cells: list[str]
    width: int = 0  # with the empty cells at its end, which `cells` lacks


class NumberReader:
    """Converts the cells of a file that has shown these decimal marks."""

    def __init__(self, marks: set[str]) -> None:
        self._marks = marks

    def numbers(self, cells: pandas.Series, name: str, gaps: bool = False) -> np.ndarray:
        """Convert a column of `rows` to floats. With `gaps`, an empty cell is allowed, as NaN."""
        if cells.dtype.kind in "iuf":
            values = cells.to_numpy(float)
        else:
            distinct = cells.dropna().drop_duplicates()
            found = {text: self.number(text, line, name) for line, text in distinct.items()}
            values = cells.astype(object).map(found).to_numpy(float)
        if (is_bad := np.isinf(values) if gaps else ~np.isfinite(values)).any():
            i = int(is_bad.argmax())
            cause = "it is infinite" if np.isinf(values[i]) else "the cell is empty"
            raise ValueError(f"line {cells.index[i]}, column {name}: {cause}")
        return values

    def number(self, text: str, line: Hashable, name: str) -> float:
        """Convert one cell that pandas has left as text, such as 1,500 or 25%."""
        marks = set(_decimal_marks(text))
        values = {_value(text, mark) for mark in marks & self._marks or marks}
        if len(values) == 1:
            return values.pop()
        cause = f"{text!r:.40} is no number"
        if values:
            cause = f"{text} may be {min(values):g} or {max(values):g}; write it without thousands"
        raise ValueError(f"line {line}, column {name}: {cause}")


class Sheet(NumberReader):
    """A reader finds the header among the `top` rows, calls `begin_at`, and asks for the `rows`."""

    def __init__(
        self, path: Path, encoding: str | None = None, separators: str = _SEPARATORS
    ) -> None:
        super().__init__(set())
        # NFC joins only the spellings of one letter, and so keeps labels such as m² and m2 apart.
        text = unicodedata.normalize("NFC", read_text(path, MOST_BYTES, encoding))
        if "\0" in text:
            raise ValueError("it is no text file; save the table as CSV")
        lines = text.split("\n")
        self._comments = {i: line for i, line in enumerate(lines, 1) if _COMMENT.match(line)}
        self._lines = ["" if i in self._comments else line for i, line in enumerate(lines, 1)]
        if declared := _SEP_LINE.match(text):
            self._lines[0] = ""
        self.separator = declared[1] if declared else _separator(self._lines, separators)
        reader = csv.reader(self._lines, delimiter=self.separator, skipinitialspace=True)
        rows = (Row(reader.line_num, cells, len(x)) for x in reader if (cells := _trim(x)))
        try:
            self.top = list(itertools.islice(rows, _SAMPLE))
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None

    def begin_at(self, index: int) -> None:
        """Skip the title above `top[index]`, and learn the decimal mark from the rows that stay."""
        self.top = self.top[index:]
        cells = {cell for row in self.top for cell in row.cells}
        marks = {found[0] for found in map(_decimal_marks, cells) if len(found) == 1}
        self._marks = marks or ({"."} if self.separator == "," else set())

    def begin_without_header(self) -> None:
        """Give the first row the empty cells at its end, as far as later rows fill them."""
        first, width = self.top[0], max(len(row.cells) for row in self.top)
        if self.separator != " ":
            first.cells.extend([""] * (min(first.width, width) - len(first.cells)))

    def rows(self, has_header: bool, as_text: Iterable[int] = ()) -> pandas.DataFrame:
        """The rows, indexed by their lines, with columns counted from 0 and NaN for an empty cell.

        A column that holds anything but plain numbers stays text, as do the columns `as_text`.
        """
        skipped = self.top[0].line if has_header else 0
        lines = self._lines[skipped:]
        separator = None if self.separator == " " else self.separator
        width = max(len(line.split(separator)) for line in lines)
        # A row that spans lines is wider than each of them, and may end with a separator.
        width = max(width, *(len(row.cells) + 1 for row in self.top))
        check_size((len(lines), width), np.float64().itemsize)
        # pandas 2 fills short rows up in a buffer that is sized by the text, and fails if there
        # are many. An indent, which it skips, makes room.
        indent = "\n" + " " * width
        rows = pandas.read_csv(
            io.BytesIO(indent.join(lines).encode()),
            sep=separator or r"\s+",
            names=list(range(width)),
            index_col=False,
            dtype=dict.fromkeys(as_text, object),
            # Unless the file shows one decimal mark, pandas converts whole numbers only.
            decimal=next(iter(self._marks)) if len(self._marks) == 1 else "\a",
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            **EXACT,
        )
        heights = np.ones(len(rows), int)  # in lines, since a quoted cell may hold line breaks
        for column in rows.select_dtypes(exclude="number"):
            text = rows[column].fillna("").astype(str).str.replace(indent, "\n")
            heights += text.str.count("\n").to_numpy(int)
            rows[column] = text.str.strip().where(lambda cell: cell != "")
        return rows.set_axis(skipped + heights.cumsum()).dropna(how="all")

    def check_no_row_is_a_comment(self) -> None:
        """Refuse a comment that looks like a row. A label in the first column may begin with #."""
        first = self.top[0]
        for line, text in self._comments.items():
            cells = next(csv.reader([text], delimiter=self.separator, skipinitialspace=True))
            fits = len(_trim(cells)) <= len(first.cells) <= len(cells)
            if self.separator == " " or len(first.cells) == 1:  # where any remark may fit
                fits = fits and is_number(_trim(cells)[-1])
            if line > first.line and fits:
                raise ValueError(
                    f"line {line} may be a comment, or a row that begins with {cells[0]!r:.40}; "
                    "delete it, or put that cell in quotes, or remove the #"
                )

    def check_widths(self, rows: pandas.DataFrame, gaps: bool = False) -> None:
        """Refuse a row whose cells would not lie in the columns of the first row."""
        first = self.top[0]
        widths = rows.shape[1] - rows.notna().to_numpy()[:, ::-1].argmax(axis=1)
        is_wrong = widths > len(first.cells)
        if self.separator == " " and not gaps:  # between spaces, a gap shifts the later cells
            is_wrong |= widths < len(first.cells)
        if is_wrong.any():
            i = is_wrong.argmax()
            raise ValueError(
                f"line {rows.index[i]} has {widths[i]} cells and line {first.line} has "
                f"{len(first.cells)}. Name every column, leave no cell empty, put # before a "
                "title, and with decimal commas separate the cells by semicolons"
            )
        # A cell that was left out would pass for a gap in the last column, and shift the others.
        ends = [first.line, *rows.index.tolist()]
        for i in () if gaps else np.flatnonzero(widths < len(first.cells)):
            lines = self._lines[ends[i] : ends[i + 1]]  # none for the first row itself
            count = 1 + sum(line.count(self.separator) for line in lines)
            if lines and count < len(first.cells):
                raise ValueError(
                    f"line {rows.index[i]} has only {count} of {len(first.cells)} cells. Keep the "
                    f"separator {self.separator!r} of an empty cell, and put # before a remark"
                )


def is_number(text: str) -> bool:
    return bool(_decimal_marks(text))


def _decimal_marks(text: str) -> list[str]:
    """The decimal marks with which the text is a number."""
    text = text.translate(_TO_ASCII)
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def _value(text: str, mark: str) -> float:
    text = text.translate(_TO_ASCII)
    plain = re.sub(f"[^0-9eE{mark}+-]", "", text).replace(",", ".")
    return float(plain) / (100 if text.endswith("%") else 1)


def _separator(lines: list[str], separators: str) -> str:
    """The first of the separators that most lines hold, outside quotes. If a line lacks it, as a
    header lacks the semicolons of the text below, it yields to one that divides all lines alike.
    """
    lines = [re.sub('"[^"]*"', "0", line).strip(" ") for line in lines[:_SAMPLE] if line.strip()]
    rows = [line for line in lines if re.search("[0-9]", line)] or lines  # few titles count
    common = next((x for x in separators if 2 * sum(x in row for row in rows) > len(rows)), ",")
    if all(common in line for line in lines):
        return common
    counts = {x: {line.count(x) for line in lines} for x in separators if x != " "}
    return next((x for x, found in counts.items() if len(found) == 1 and 0 not in found), common)


def _trim(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells
