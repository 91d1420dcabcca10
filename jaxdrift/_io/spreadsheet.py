"""The cells of a CSV file, and the numbers in them, however a spreadsheet has written those."""

import csv
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from .text import read_text

_MOST_BYTES = 2**28
_SAMPLE = 200  # rows that show how the file is written


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{thousands} '’][0-9]{{3}})+)"
    return re.compile(rf"(?=\D*\d)([+-]?{whole})(?:[{decimal}]([0-9]*))?([eE][+-]?[0-9]+)? ?(%?)")


# By the decimal mark.
_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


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
        lines = ["" if line.startswith("#") else line for line in text.split("\n")]
        separator = _separator([line.strip(" ") for line in lines[:_SAMPLE] if line.strip()])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        try:
            rows = [Row(reader.line_num, _trimmed(cells)) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None
        self.rows = [row for row in rows if row.cells]
        readings = [_readings(cell) for row in self.rows[:_SAMPLE] for cell in row.cells]
        marks = {mark for found in readings if len(found) == 1 for mark in found}
        self._decimal_marks = marks or ({"."} if separator == "," else set())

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
