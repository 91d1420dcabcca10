"""A user's targets y, as numbers or as labels, checked against the table of inputs X."""

import enum
import hashlib
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .checks import is_list, is_traced
from .containers import from_arrow, is_pandas
from .input_table import Rows, TableNote, as_cells, fault_of, number_in, row_name
from .label_types import label_places, list_labels, python_label
from .stream_table import StreamTable

if TYPE_CHECKING:
    import pandas

# A user's targets before their cells are checked. They are JAX's if they are traced.
type Column = np.ndarray | pandas.Series | Array

# A column may equal the targets by chance, if fewer of those differ from their commonest value.
_LEAST_RARE = 8
_FEW_VALUES = 3  # and if they have no more different values than this
_FIRST_ROWS = 64  # that rule out most columns, before any is compared with the targets in full


def as_column(name: str, y: object, inputs: str, X: object, count: int) -> Any:
    """The targets as a Series or an array, with an entry for each of X's `count` rows."""
    if isinstance(y, str | bytes):
        raise TypeError(
            f"{name} must hold the targets, got {y!r}; take that column out of the table with "
            f"y = X.pop({y!r})"
        )
    column = _as_array_or_series(from_arrow(y))
    _check_matches(name, column, inputs, X, count)
    return column


def _as_array_or_series(y: object) -> Column:
    """Converts the targets. A table of one column counts as that column."""
    cells: Any
    if is_traced(y):
        cells = jnp.asarray(y)
    elif isinstance(y, list | tuple):  # NumPy would turn all its cells into text if one is
        cells = np.array(y, object)
        if cells.ndim == 1 and _suits_numpy(y):
            cells = np.array(y)
    else:
        cells = y if is_pandas(y) or np.ma.isMaskedArray(y) else np.asarray(y)
    if cells.shape[1:] != (1,):
        return cells
    return cells.iloc[:, 0] if is_pandas(cells) else cells[:, 0]


def _check_matches(name: str, y: Column, inputs: str, X: object, count: int) -> None:
    if y.ndim != 1:
        raise ValueError(
            f"{name} must have one entry for each row of {inputs}, got shape {y.shape}"
        )
    if len(y) != count:
        raise ValueError(
            f"{name} must have one entry for each of the {count:,} rows of {inputs}, got "
            f"{len(y):,}, so row {min(count, len(y))} (counted from 0) is in only one of them"
        )
    if is_pandas(X) and is_pandas(y) and not X.index.equals(y.index):
        ours, theirs = y.index.tolist(), X.index.tolist()
        i = next((i for i in range(count) if ours[i] != theirs[i]), 0)
        raise ValueError(
            f"{inputs} and {name} must have the same index, but row {i} (counted from 0) is "
            f"{theirs[i]!r} in {inputs} and {ours[i]!r} in {name}; align them, or pass arrays"
        )


def _suits_numpy(cells: Sequence[object]) -> bool:
    """Whether an array of NumPy's own dtypes would hold these values as they are."""
    kinds = set(map(type, cells))
    return len(kinds) <= 1 and not any(issubclass(kind, enum.Enum | bytes) for kind in kinds)


def as_numbers(name: str, y: Column) -> Any:
    if is_traced(y):
        return y.astype(float)
    cells = np.asarray(y)
    values = (
        cells.astype(float) if cells.dtype.kind in "biuf" else np.array([*map(number_in, cells)])
    )
    if (is_bad := ~np.isfinite(values) | _mask_of(y)).any():
        i = int(is_bad.argmax())
        cause = "is empty" if np.isfinite(values[i]) else fault_of(cells[i])
        advice = "; labels need a classifier, such as Softmax" if isinstance(cells[i], str) else ""
        raise ValueError(f"{name} must be finite numbers, but {_place(y, i)} {cause}{advice}")
    return values


def as_labels(
    name: str, y: Column, labels: tuple[Hashable, ...] | None
) -> tuple[Any, tuple[Any, ...]]:
    """Each entry's index among the `labels`, as a float, and those labels. By default they are y's
    sorted values.
    """
    import pandas

    codes, found = pandas.factorize(y if is_pandas(y) else np.asarray(y))
    found = list(map(python_label, pandas.Index(found).tolist()))
    is_gap = np.array([x in ("", np.inf, -np.inf) for x in found] + [True])
    if is_gap[:-1].any() or codes.min() < 0 or np.any(_mask_of(y)):
        i = int((is_gap[codes] | _mask_of(y)).argmax())
        raise ValueError(f"{name} must have a label in every row, but {_place(y, i)} has none")
    if labels is None:
        labels = _sort_labels(name, y, codes, found)
    indices = label_places(labels, found).astype(float)
    if (is_unknown := indices < 0).any():
        i = int(is_unknown[codes].argmax())
        raise ValueError(
            f"{name} must have the labels {list_labels(labels)}, but {_place(y, i)} has "
            f"{found[codes[i]]!r:.40}"
        )
    return indices.take(codes), labels


def _sort_labels(name: str, y: Column, codes: np.ndarray, found: list[Any]) -> tuple[Any, ...]:
    import pandas

    if isinstance(y.dtype, pandas.CategoricalDtype) and y.dtype.ordered:
        return tuple(x for x in y.dtype.categories.tolist() if x in found)
    if isinstance(found[0], enum.Enum) and len(set(map(type, found))) == 1:
        return tuple(x for x in type(found[0]) if x in found)
    try:
        return tuple(sorted(found))
    except TypeError:
        is_text = np.array([isinstance(x, str) for x in found])[codes]
        i = np.argmax(is_text == (is_text.mean() < 0.5))  # the first of the rarer kind
        raise TypeError(
            f"the labels of {name} must be of one type, so that they can be sorted, but "
            f"{_place(y, int(i))} has {found[codes[i]]!r:.40} among {list_labels(found)}"
        ) from None


def checked_label_list(labels: object) -> tuple[Any, ...]:
    entries = None
    if is_list(labels):
        entries = [x.item() if isinstance(x, Array) else python_label(x) for x in labels]
    if entries is None or len(set(entries)) < len(entries):
        got = labels if entries is None else entries
        raise ValueError(f"labels must be a list that has each label once, got {got!r}")
    return tuple(entries)


def check_not_an_input(
    name: str, y: Column, values: Rows, inputs: str, X: object, table: StreamTable | Array
) -> None:
    """Raises if X has the targets as a column. `values` are their numbers or indices."""
    names = list(getattr(X, "columns", range(table.shape[1])))
    columns = [j for j, x in enumerate(names) if isinstance(x, str) and x == getattr(y, "name", 0)]
    if isinstance(table, StreamTable) and not is_traced(y):
        for target in values, y:
            columns += _columns_equal_to(np.asarray(target), table)
        if table.indicators is not None:
            columns += _words_equal_to(np.asarray(y), X)
    if columns:
        raise ValueError(
            f"{name} must not be among the inputs, but column {names[columns[0]]!r} of {inputs} "
            "is that target; drop it"
        )


def _columns_equal_to(target: np.ndarray, table: StreamTable) -> list[int]:
    if target.dtype.kind not in "biuf":
        return []
    first_rows = table.read(0, _FIRST_ROWS)[:, : table.cells.shape[1]]
    is_alike = (first_rows == target[:_FIRST_ROWS, None]).all(axis=0)
    equal = [
        j for j in np.flatnonzero(is_alike).tolist() if np.array_equal(table.column(j), target)
    ]
    return equal if equal and _varies_enough(target) else []


def _words_equal_to(target: np.ndarray, X: object) -> list[int]:
    import pandas

    frame, target = pandas.DataFrame(as_cells(X)), target.astype(object)

    def is_equal(j: int, count: int) -> bool:
        return frame.iloc[:count, j].tolist() == target[:count].tolist()

    alike = [j for j in range(frame.shape[1]) if not frame.iloc[:_FIRST_ROWS, j].hasnans]
    alike = [j for j in alike if is_equal(j, _FIRST_ROWS) and not frame.iloc[:, j].hasnans]
    equal = [j for j in alike if is_equal(j, len(target))]
    return equal if equal and _varies_enough(pandas.factorize(target)[0]) else []


def _varies_enough(target: np.ndarray) -> bool:
    """Whether it is no coincidence if a column has these values."""
    counts = np.unique(target, return_counts=True)[1]
    return len(counts) > _FEW_VALUES or len(target) - int(counts.max()) >= _LEAST_RARE


def note_of_column(y: object) -> TableNote:
    """What a sweep records of targets, or of the indices of rows."""
    cells = np.asarray(from_arrow(y))
    cells = cells.astype(float) if cells.dtype.kind in "biuf" else np.array([*map(str, cells.flat)])
    return TableNote((cells.size, 1), hashlib.sha256(cells.tobytes()).hexdigest())


def _mask_of(y: Column) -> Any:
    return np.ma.getmaskarray(y) if np.ma.isMaskedArray(y) else False


def _place(y: Column, i: int) -> str:
    if not is_pandas(y):
        return f"row {i} (counted from 0)"
    return row_name(y, i) + ("" if y.name is None else f", column {y.name!r}")
