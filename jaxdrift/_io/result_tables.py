"""Results as tidy tables: a row for each point, and a column for each number of that point."""

import re
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas
import xarray

from .._base.names import unused_name
from .._results.base import AbstractResult
from .spreadsheet import is_number
from .storable import split_complex

# Entries along these dimensions belong to one point, and become columns such as R_1_2.
WITHIN = "task", "student", "other_student", "teacher", "label", "mode", "component"
WITHIN += "field", "other_field", "band", "bound"
# How text begins that a spreadsheet would evaluate; a lone sign it leaves alone. Text that already
# has apostrophes before such a beginning gets one more, so that different texts stay different.
_FORMULA = re.compile(r"'*\s*(?:[=@]|[+-].)", re.DOTALL)


def write_csv(table: pandas.DataFrame, path: Path | TextIO) -> None:
    """Writes the table, with an apostrophe before any text that would pass for a formula."""

    def as_text(cell: object) -> object:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not is_number(cell)
        return f"'{cell}" if is_formula else cell

    table = table.rename(columns=as_text)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(as_text)
    table.to_csv(path, index=False)


def tidy(result: AbstractResult | xarray.Dataset) -> pandas.DataFrame:
    data, _ = split_complex(result if isinstance(result, xarray.Dataset) else result.to_xarray())
    # Whole vectors are no property of a point.
    vectors = ["teachers"] if "inputs" in data and "targets" in data else []  # a stream's
    data = data.drop_vars(["W", "B", *vectors], errors="ignore")
    if "row" in data.dims and "baseline" in data:  # nor are a replay's means and last extras
        data = data[[name for name in data if "row" in data[name].dims]]
    columns = {}
    for name, values in data.data_vars.items():
        inner = [dim for dim in values.dims if dim in WITHIN]
        for index in np.ndindex(*(data.sizes[dim] for dim in inner)):
            place = dict(zip(inner, index, strict=True))
            # Students, teachers and tasks count from 1, as in the papers. The labels are 0 and 1.
            words = [
                data[d].values[i] if d in data.coords else i + (0 if d == "label" else 1)
                for d, i in place.items()
            ]
            column = "_".join(map(str, [name, *words]))
            # A user's own variable may have the name of an entry, such as R_1_2.
            column = unused_name(column, {*columns, *data.variables}) if inner else column
            columns[column] = values.isel(place, drop=True)
    table = xarray.Dataset(columns)
    if not table.dims:
        return pandas.DataFrame({name: [x.item()] for name, x in table.items()})
    order = list(dict.fromkeys(dim for x in columns.values() for dim in x.dims))
    return table.to_dataframe(order).reset_index()
