"""A table in ARFF, the format of Weka and MOA.

Its header is read here, and its rows by pandas. SciPy's reader fails on strings and on letters
outside ASCII. liac-arff fails on dates and on the comma with which MOA ends a row.
"""

import io
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas

from .._base.input_table import check_size
from .._base.label_types import list_labels
from .spreadsheet import EXACT, MOST_BYTES, NumberReader
from .text import read_text

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\{{.*\}}|\w+)", re.IGNORECASE)
_VALUE = re.compile(rf"{_QUOTED}|[^,\s][^,]*")
_SPARSE_ENTRY = re.compile(rf"(\d+)\s+({_QUOTED}|[^,}}]+)")
# Text in quotes where a value begins, or a comment after the last value.
_QUOTED_OR_COMMENT = re.compile(rf"(?<![^,\s{{}}])(?:{_QUOTED}|%.*)")
_NUMERIC, _OTHER_TYPES = ("numeric", "real", "integer"), ("string", "date")


class Arff(NumberReader):
    """The `names` of a file's attributes, and its `rows`."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        super().__init__({"."})
        text = unicodedata.normalize("NFC", read_text(path, MOST_BYTES, encoding))
        lines = enumerate(map(str.strip, text.split("\n")), 1)
        lines = ((number, line) for number, line in lines if line and line[0] != "%")
        self.names: list[str] = []
        self._types: list[str | list[str]] = []  # a nominal attribute's is the list of its values
        for number, line in lines:
            if line.lower().startswith("@data"):
                break
            if not line.lower().startswith("@relation"):
                self._add_attribute(number, line)
        self._lines = {number: self._as_csv(number, line) for number, line in lines}
        if not self.names or not self._lines:
            raise ValueError("it must have lines with @attribute, then @data, and then rows")

    def _add_attribute(self, number: int, line: str) -> None:
        line = _QUOTED_OR_COMMENT.sub(lambda x: "" if x[0][0] == "%" else x[0], line)
        if not (found := _ATTRIBUTE.match(line)):
            raise ValueError(f"line {number} must be like @attribute NAME numeric, or be @data")
        name, kind = _unquote(found[1]), found[2]
        if kind[0] != "{" and kind.lower() not in (*_NUMERIC, *_OTHER_TYPES):
            raise ValueError(
                f"line {number}: the type of {name!r} must be numeric, string, date or a list in "
                f"braces, got {kind!r}"
            )
        self.names.append(name)
        is_nominal = kind[0] == "{"
        self._types.append(
            [*map(_unquote, _VALUE.findall(kind[1:-1]))] if is_nominal else kind.lower()
        )

    def _as_csv(self, number: int, line: str) -> str:
        """The row with CSV's quotes, and with a value for each attribute."""
        if line[0] == "{":
            line = self._fill_sparse(number, line)
        bare = line
        if "'" in line or '"' in line or "%" in line:
            bare = _QUOTED_OR_COMMENT.sub(lambda x: "" if x[0][0] == "%" else "x", line).strip()
            line = _QUOTED_OR_COMMENT.sub(lambda x: _requote(x[0]), line).strip()
        count = bare.count(",") + 1 - bare.endswith(",")
        if count != len(self.names) or '"' in bare:
            raise ValueError(
                f"line {number} must have {len(self.names)} values between commas, with ? for a "
                f"gap, quotes that close and no weight in braces; it has {count}"
            )
        return line.removesuffix(",")

    def _fill_sparse(self, number: int, line: str) -> str:
        """A sparse row leaves out zeros, and the first value of a nominal attribute."""
        values = ["0" if isinstance(x, str) or not x else repr(x[0]) for x in self._types]
        entries = _SPARSE_ENTRY.findall(line)
        if line.count("{") > 1 + sum(value.count("{") for _, value in entries):
            raise ValueError(f"line {number} has a weight in braces, which no learner takes")
        for index, value in entries:
            if int(index) >= len(values):
                raise ValueError(f"line {number}: there is no attribute with the index {index}")
            values[int(index)] = value
        return ",".join(values)

    def rows(self, as_text: Iterable[int] = ()) -> pandas.DataFrame:
        """The rows, as `Sheet.rows` gives them. Nominal attributes are pandas's categories."""
        check_size((len(self._lines), len(self.names)), np.float64().itemsize)
        texts = {*as_text, *(j for j, kind in enumerate(self._types) if kind not in _NUMERIC)}
        rows = pandas.read_csv(
            io.StringIO("\n".join(self._lines.values())),
            names=list(range(len(self.names))),
            dtype=dict.fromkeys(texts, object),
            keep_default_na=False,
            na_values=["?", ""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            **EXACT,
        ).set_axis(list(self._lines))
        for j in rows.select_dtypes(exclude="number"):
            cells = rows[j].astype(object).map(lambda cell: str(cell).strip(), na_action="ignore")
            rows[j] = self._with_its_type(cells.where(cells != "?"), int(j))
        return rows

    def _with_its_type(self, cells: pandas.Series, j: int) -> pandas.Series:
        if (kind := self._types[j]) == "date":
            dates = pandas.to_datetime(cells, format="mixed", errors="coerce", utc=True)
            return dates if dates.notna().any() else cells
        if isinstance(kind, str):
            return cells
        if len(strays := cells.loc[cells.notna() & ~cells.isin(kind)]):
            raise ValueError(
                f"line {strays.index[0]}, column {self.names[j]}: {strays.iloc[0]!r:.40} is none "
                f"of its declared values, {list_labels(kind)}"
            )
        return cells.astype("category")


def _unquote(value: str) -> str:
    if not re.fullmatch(_QUOTED, value := value.strip()):
        return value
    return re.sub(r"\\([\\'\"%])", r"\1", value[1:-1]).strip()


def _requote(text: str) -> str:
    """Quoted text in CSV's quotes, and nothing for a comment."""
    return "" if text[0] == "%" else '"{}"'.format(_unquote(text).replace('"', '""'))
