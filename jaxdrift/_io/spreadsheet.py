"""The cells of a CSV file, and the numbers in them, however a spreadsheet has written those."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .text import read_text

_MOST_BYTES = 2**28
_SAMPLE = 200  # rows that show how the file is written
# A row may also begin with a spreadsheet's error, such as #DIV/0! or #N/A.
_COMMENT = re.compile(r"#(?!(?:[A-Z/0]+[!?]|N/A|NV)(?:[,;\t]|\s*$))")


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+)"
    return re.compile(rf"(?=\D*\d)([+-]?{whole})(?:[{decimal}]([0-9]*))?([eE][+-]?[0-9]+)? ?(%?)")


# By the decimal mark.
_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
# The characters of numbers that Python reads as they are, but for that mark, if there is one.
_PLAIN = {mark: re.compile(f"[0-9eE{mark}+-]*") for mark in (".", ",", "")}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet:
    """The rows that hold anything, without the empty cells at their ends."""

    def __init__(self, path: Path) -> None:
        text = unicodedata.normalize("NFKC", read_text(path, _MOST_BYTES)).replace("−", "-")
        if "\0" in text:
            raise ValueError("it is no text file; save the table as CSV")
        self._lines = ["" if _COMMENT.match(line) else line for line in text.split("\n")]
        self.lines = len(self._lines)
        self.separator = _separator([x.strip(" ") for x in self._lines[:_SAMPLE] if x.strip()])
        cells = {cell for row in itertools.islice(self, _SAMPLE) for cell in row.cells}
        marks = {mark for found in map(_readings, cells) if len(found) == 1 for mark in found}
        self._decimal_marks = marks or ({"."} if self.separator == "," else set())

    def __iter__(self) -> Iterator[Row]:
        reader = csv.reader(self._lines, delimiter=self.separator, skipinitialspace=True)
        try:
            yield from (Row(reader.line_num, cells) for cells in map(_trimmed, reader) if cells)
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None

    def numbers(self, row: Row, columns: Mapping[int, str]) -> list[float]:
        """`number` for each of these named columns. A row of plain numbers is read much faster."""
        mark = next(iter(self._decimal_marks)) if len(self._decimal_marks) == 1 else ""
        with contextlib.suppress(IndexError, ValueError):
            cells = [row.cells[column] for column in columns]
            if _PLAIN[mark].fullmatch("".join(cells)):
                return [float(cell.replace(",", ".")) for cell in cells]
        return [self.number(row, column, name) for column, name in columns.items()]

    def number(self, row: Row, column: int, name: str) -> float:
        """`name` is that of the column, for a message."""
        found = _readings(text := row.cell(column))
        values = {x for mark, x in found.items() if mark in self._decimal_marks}
        values = values or set(found.values())
        if len(values) == 1:
            return values.pop()
        cause = f"{text!r:.40} is no number" if text else "the cell is empty"
        if values:
            cause = f"{text} may be {min(values):g} or {max(values):g}; write it without thousands"
        raise ValueError(f"line {row.line}, column {name}: {cause}")


def is_number(text: str) -> bool:
    return bool(_readings(text))


def _separator(lines: list[str]) -> str:
    """The first that most lines hold. A comma may be a decimal mark, so others go before it."""
    return next((x for x in "\t;, " if 2 * sum(x in line for line in lines) > len(lines)), ",")


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _readings(text: str) -> dict[str, float]:
    """The text's value for each decimal mark with which it is a number."""
    found = {}
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(text):
            whole, fraction, exponent, percent = match.groups("")
            if whole.strip("+-") or fraction:
                digits = re.sub(r"[^0-9+-]", "", whole)
                found[mark] = float(f"{digits}.{fraction}0{exponent}") / (100 if percent else 1)
    return found
