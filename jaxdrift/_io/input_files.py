"""Tables of inputs, streams and new rows, out of files. docs/appendix/files.md has the layouts."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from .._base.encoding import Encoding
from .._base.input_table import check_size
from .._base.label_types import list_labels
from .file_columns import as_inputs, as_numbers, as_targets
from .spreadsheet import is_number
from .table_files import ColumnName, TableFile, as_spelled, column_names
from .target_files import TargetFile, read_targets

type Names = ColumnName | Sequence[ColumnName]


class Labelled(NamedTuple):
    """Inputs and their targets, indexed by the lines of their file."""

    X: pandas.DataFrame
    y: pandas.Series
    # If y is numbers, each as the file spells it. As labels, 1.1 and 1.10 are not the same.
    spelled: pandas.Series | None
    # Reads the inputs again, with the columns of these names as words.
    with_words: Callable[[Collection[str]], pandas.DataFrame]


class NewRows(NamedTuple):
    """A file of rows to predict, and how it is written."""

    path: Path
    header: bool | None = None
    drop: Names = ()
    encoding: str | None = None

    def read(self, columns: Sequence[str] | None, encoding: Encoding) -> pandas.DataFrame:
        """The inputs for a learner that knows these columns, in that encoding."""
        columns = columns or tuple(map(str, range(encoding.N)))
        with in_file(self.path.name):
            return _read_new_rows(self, columns, columns_of_words(columns, encoding))


def columns_of_words(columns: Sequence[str], encoding: Encoding) -> set[str]:
    """The columns whose categories are text, even where one spells a number."""
    return {columns[j] for j, category in encoding.categories if isinstance(category, str)}


@contextlib.contextmanager
def in_file(name: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def read_inputs(
    path: Path,
    header: bool | None = None,
    drop: Names = (),
    target: ColumnName | TargetFile | None = None,
    encoding: str | None = None,
    categories: Names = (),
) -> np.ndarray | pandas.DataFrame | Labelled:
    """A row of numbers for each example. With a `target` it is a stream, with words and gaps too.

    `drop` names the other columns that are no inputs, and `categories` those of a stream whose
    values are categories, whatever they look like.
    """
    drop, categories = column_names("drop", drop), column_names("categories", categories)
    if type(target) not in (str, int, TargetFile, type(None)):
        raise TypeError(
            f'target must be a column\'s name, its number from 1, or {{ file = "y.csv" }}, got '
            f"{target!r}"
        )
    if categories and target is None:
        raise ValueError("categories is for a stream, which has a target")
    if path.suffix.lower() == ".npy":
        if header is not None or drop or categories or encoding or isinstance(target, str | int):
            raise ValueError(
                "header, drop, categories, encoding and a target among the columns are for a table "
                "of text"
            )
        return _from_array(path, target if isinstance(target, TargetFile) else None)

    named = [*drop, *categories, *([target] if isinstance(target, str) else [])]
    file = TableFile(path, header, named, encoding)
    dropped = [j for name in drop for j in file.find("each of drop", name)]
    if target is not None:
        return _read_stream(file, dropped, target, drop, categories)
    kept, rows = file.columns_but(dropped), file.rows()
    if len(rows) < 2:
        raise ValueError("it must have a row of numbers for each of two or more examples")
    table = np.empty((len(rows), len(kept)))
    for i, (j, name) in enumerate(kept.items()):
        table[:, i] = as_numbers(file.source, rows.loc[:, j], name)
    if not file.has_header:
        return table
    return pandas.DataFrame(table, columns=list(kept.values()), copy=False)


def _from_array(path: Path, target: TargetFile | None) -> np.ndarray | Labelled:
    table = np.lib.format.open_memmap(path, mode="r")
    check_size(table.shape, np.float64().itemsize)
    if target is None:
        return table
    X = pandas.DataFrame(table, copy=False)
    return Labelled(X, *read_targets(target, X.index), lambda _: X)


def _read_stream(
    file: TableFile,
    dropped: list[int],
    target: ColumnName | TargetFile,
    drop: list[ColumnName],
    categories: list[ColumnName],
) -> Labelled:
    own = [] if isinstance(target, TargetFile) else [file.find_one("target", target)]
    if not (kept := file.columns_but({*dropped, *own})):
        raise ValueError("it has no column of inputs beside the target and those to drop")
    declared = {j for name in categories for j in file.find("each of categories", name)}
    rows = file.rows(as_text={*own, *declared})
    X = _inputs(file, rows, kept, declared)
    X.attrs = {"drop": drop, "categories": categories}  # for the advice of a refusal

    def with_words(names: Collection[str]) -> pandas.DataFrame:
        words = declared | {j for j, name in kept.items() if name in names}
        return _inputs(file, file.rows(as_text=words), kept, words)

    if isinstance(target, TargetFile):
        return Labelled(X, *read_targets(target, X.index), with_words)
    cells = pandas.Series(rows[own[0]], name=file.names[own[0]])
    return Labelled(X, *as_targets(file.source, cells), with_words)


def _inputs(
    file: TableFile, rows: pandas.DataFrame, kept: dict[int, str], words: Collection[int]
) -> pandas.DataFrame:
    convert = functools.partial(as_inputs, file.source)
    columns = {j: convert(rows.loc[:, j], name, j in words) for j, name in kept.items()}
    return pandas.DataFrame(columns, rows.index).set_axis(list(kept.values()), axis=1)


def _read_new_rows(rows: NewRows, columns: Sequence[str], words: set[str]) -> pandas.DataFrame:
    """The columns are found by their names. If either side has only numbers for names, they are
    the file's columns in their order, less those to drop.
    """
    path, header, drop, encoding = rows
    drop = column_names("drop", drop)
    if path.suffix.lower() == ".npy":
        table = pandas.DataFrame(np.lib.format.open_memmap(path, mode="r"), copy=False)
        _check_width(table.shape[1], columns)
        return table.set_axis(list(columns), axis=1).rename_axis("row")
    are_named = not all(map(is_number, columns))
    file = TableFile(path, header, [*drop, *(columns if are_named else ())], encoding)
    kept = file.columns_but([j for name in drop for j in file.find("each of drop", name)])
    spelled = [as_spelled(name, list(kept.values())) for name in columns]
    missing = [name for name in spelled if name not in kept.values()]
    if file.has_header and are_named and missing:
        raise ValueError(f"it lacks columns that were learnt from: {list_labels(missing)}")
    if file.has_header and not missing and spelled != list(kept.values()):
        indices = [file.find_one("a column", name) for name in spelled]
    else:
        _check_width(len(indices := list(kept)), columns)
    kept = dict(zip(indices, columns, strict=True))
    as_text = {j for j, name in kept.items() if name in words}
    return _inputs(file, file.rows(as_text), kept, as_text)


def _check_width(count: int, columns: Sequence[str]) -> None:
    if count != len(columns):
        raise ValueError(
            f"it has {count} columns, and {len(columns)} were learnt from. Without names to find "
            "those by, drop the others by their numbers"
        )
