"""A user's targets y, as numbers or as labels, checked against the table of inputs X."""

import hashlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from .checks import is_list, is_traced
from .input_table import TableNote, fault_of, number_in, row_name

_LISTED = 8  # labels that a message names
# A column may equal the targets by chance, if fewer of those differ from their commonest value.
_LEAST_RARE = 8


def as_column(name: str, y: Any, inputs: str, X: Any, count: int) -> Any:
    """The targets as a Series or an array, with an entry for each of X's `count` rows."""
    if isinstance(y, str | bytes):
        raise TypeError(
            f"{name} must hold the targets, got {y!r}; take that column out of the table with "
            f"y = X.pop({y!r})"
        )
    if is_traced(y):
        y = jnp.asarray(y)
    elif isinstance(y, list | tuple):  # NumPy would turn all its cells into text if one is
        y = cells if (cells := np.array(y, object)).ndim > 1 or _is_mixed(y) else np.array(y)
    elif not hasattr(y, "iloc") and not np.ma.isMaskedArray(y):
        y = np.asarray(y)
    return _matched(name, y, inputs, X, count)


def _matched(name: str, y: Any, inputs: str, X: Any, count: int) -> Any:
    if y.shape[1:] == (1,):
        y = y.iloc[:, 0] if hasattr(y, "iloc") else y[:, 0]
    if y.ndim != 1:
        raise ValueError(
            f"{name} must have one entry for each row of {inputs}, got shape {y.shape}"
        )
    if len(y) != count:
        raise ValueError(
            f"{name} must have one entry for each of the {count:,} rows of {inputs}, got "
            f"{len(y):,}, so row {min(count, len(y))} (counted from 0) is in only one of them"
        )
    if hasattr(X, "iloc") and hasattr(y, "iloc") and not X.index.equals(y.index):
        ours, theirs = y.index.tolist(), X.index.tolist()
        i = next((i for i in range(count) if ours[i] != theirs[i]), 0)
        raise ValueError(
            f"{inputs} and {name} must have the same index, but row {i} (counted from 0) is "
            f"{theirs[i]!r} in {inputs} and {ours[i]!r} in {name}; align them, or pass arrays"
        )
    return y


def _is_mixed(cells: Any) -> bool:
    return len(set(map(type, cells))) > 1


def as_numbers(name: str, y: Any) -> Any:
    if is_traced(y):
        return y.astype(float)
    cells = np.asarray(y)
    values = (
        cells.astype(float) if cells.dtype.kind in "biuf" else np.array([*map(number_in, cells)])
    )
    for i in np.flatnonzero(~np.isfinite(values) | _masked(y))[:1]:
        cause = "is empty" if np.isfinite(values[i]) else fault_of(cells[i])
        advice = "; labels need a classifier, such as Softmax" * isinstance(cells[i], str)
        raise ValueError(f"{name} must be finite numbers, but {_place(y, i)} {cause}{advice}")
    return values


def as_labels(name: str, y: Any, labels: tuple[Any, ...] | None) -> tuple[Any, tuple[Any, ...]]:
    """Each entry's index among the `labels`, and those. By default they are y's sorted values."""
    import pandas

    codes, found = pandas.factorize(y if hasattr(y, "iloc") else np.asarray(y))
    found = pandas.Index(found).tolist()
    is_gap = np.array([x in ("", np.inf, -np.inf) for x in found] + [True])
    for i in np.flatnonzero(is_gap[codes] | _masked(y))[:1]:
        raise ValueError(f"{name} must have a label in every row, but {_place(y, i)} has none")
    if labels is None:
        labels = _sorted(name, y, codes, found)
    # A file holds a label such as a date as text.
    places = {key: i for i, label in enumerate(labels) for key in (label, storable_label(label))}
    indices = np.array([places.get(x, places.get(storable_label(x), -1)) for x in found])[codes]
    for i in np.flatnonzero(indices < 0)[:1]:
        raise ValueError(
            f"{name} must have the labels {listed(labels)}, but {_place(y, i)} has "
            f"{found[codes[i]]!r:.40}"
        )
    return indices, labels


def _sorted(name: str, y: Any, codes: np.ndarray, found: list[Any]) -> tuple[Any, ...]:
    if getattr(y.dtype, "ordered", False):  # a pandas Categorical
        return tuple(x for x in y.dtype.categories.tolist() if x in found)
    try:
        return tuple(sorted(found))
    except TypeError:
        is_text = np.array([isinstance(x, str) for x in found])[codes]
        i = np.argmax(is_text == (is_text.mean() < 0.5))  # the first of the rarer kind
        raise TypeError(
            f"the labels of {name} must be of one type, so that they can be sorted, but "
            f"{_place(y, int(i))} has {found[codes[i]]!r:.40} among {listed(found)}"
        ) from None


def checked_label_list(labels: Any) -> tuple[Any, ...]:
    if not is_list(labels) or len(set(labels := np.array(labels, object).tolist())) < len(labels):
        raise ValueError(f"labels must be a list that has each label once, got {labels!r}")
    return tuple(x.item() if isinstance(x, np.number | np.bool_ | np.str_) else x for x in labels)


def storable_label(label: Any) -> Any:
    return label if isinstance(label, str | int | float) else str(label)


def listed(labels: Any) -> str:
    return ", ".join(f"{x!r:.40}" for x in labels[:_LISTED]) + ", …" * (len(labels) > _LISTED)


def check_not_an_input(name: str, y: Any, values: Any, inputs: str, X: Any, rows: Any) -> None:
    """Raises if X has the targets as a column. `values` are their numbers or indices."""
    names = list(getattr(X, "columns", range(rows.shape[1])))
    columns = [j for j, x in enumerate(names) if isinstance(x, str) and x == getattr(y, "name", 0)]
    for target in () if is_traced(y, rows) else (values, np.asarray(y)):
        if target.dtype.kind in "biuf":
            alike = np.flatnonzero((rows[:64] == target[:64, None]).all(axis=0))
            columns += [
                j for j in alike if np.array_equal(rows[:, j], target) and _varies_enough(target)
            ]
    for j in columns[:1]:
        raise ValueError(
            f"{name} must not be among the inputs, but column {names[j]!r} of {inputs} is that "
            "target; drop it"
        )


def _varies_enough(target: np.ndarray) -> bool:
    """Whether it is no coincidence if a column has these values."""
    counts = np.unique(target, return_counts=True)[1]
    return len(counts) > 3 or len(target) - int(counts.max()) >= _LEAST_RARE


def note_of_column(y: Any) -> TableNote:
    """What a sweep records of targets, or of the indices of rows."""
    cells = np.asarray(y)
    cells = cells.astype(float) if cells.dtype.kind in "biuf" else np.array([*map(str, cells.flat)])
    return TableNote((cells.size, 1), hashlib.sha256(cells.tobytes()).hexdigest())


def _masked(y: Any) -> Any:
    return np.ma.getmaskarray(y) if np.ma.isMaskedArray(y) else False


def _place(y: Any, i: Any) -> str:
    if not hasattr(y, "iloc"):
        return f"row {i} (counted from 0)"
    return row_name(y, i) + ("" if y.name is None else f", column {y.name!r}")
