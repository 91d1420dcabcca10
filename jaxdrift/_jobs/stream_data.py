"""The data of `replay`, checked and turned into numbers."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import Condition, first_failure, is_traced, numbers, require
from .._base.finite_table import FiniteTable
from .._base.input_table import check_same_columns, columns_of, empty_aligned, finite_rows, note_of
from .._base.targets import (
    as_column,
    as_labels,
    as_numbers,
    check_not_an_input,
    checked_label_list,
    list_labels,
    note_of_column,
)
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._results.replayed import Replay, Scaling
from .._simulation.row_step import Rows
from .._simulation.standardise import Scaler
from .._user_code.streams import Targets, targets_of

_MANY_LABELS = 100  # more distinct targets are hardly meant as labels
# The standard deviation, as a share of the mean, up to which a column holds rounding errors alone,
# by the bytes of its floats. For float64 that covers long sums, and files with 15 digits. Shorter
# floats have no digits to spare, and get four units in the last place, or one.
_ROUNDING = {8: 1e-14, 4: 4 * 2.0**-23, 2: 2.0**-10}


# The user's own labels, in the order of the model's.
type Labels = tuple[Hashable, ...]


# The inputs or targets are JAX's arrays if they are traced.
type CheckedRows = Rows[FiniteTable | np.ndarray | Array, np.ndarray | Array]


class Data(NamedTuple):
    rows: CheckedRows
    test: CheckedRows | None
    targets: Targets
    labels: Labels | None
    columns: tuple[str, ...] | None
    rounding: np.ndarray  # each column's entry of `_ROUNDING`


def checked_data(
    model: AbstractModel,
    X: object,
    y: object,
    visits: object,
    test: object,
    labels: object,
    start: Replay | None,
) -> Data:
    targets, columns = targets_of(model), columns_of(X)
    labels = labels if labels is None else checked_label_list(labels)
    if start is not None:
        if start.batch:
            raise ValueError(
                f"start must be one Replay, got a batch of {start.batch}; use jax.vmap"
            )
        if labels not in (None, start.labels) or (start.labels is None) != (targets.labels is None):
            learnt = f"the labels {list_labels(start.labels)}" if start.labels else "numbers"
            raise ValueError(
                f"start has learnt to predict {learnt}, and can go on only with those; pass "
                "start.W to begin anew from its students"
            )
        labels = start.labels
    if targets.labels is None and labels is not None:
        raise ValueError(f"labels is for a classifier, and {type(model).__name__} predicts numbers")
    rows, labels = _rows("X", X, "y", y, targets, labels)
    if labels is not None:
        targets = targets if targets.labels else Targets(tuple(range(max(len(labels), 2))))
        _check_labels(model, labels, len(targets.labels or ()))
    N = rows.inputs.shape[1]
    if start is not None:
        check_same_columns("X", rows.inputs, columns, "start", start.W.shape[-1], start.columns)
        columns = columns or start.columns
    held_out = None
    if test is not None:
        if not isinstance(test, tuple | list) or len(test) != 2:
            raise TypeError(f"test must be a pair (X, y), got a {type(test).__name__}")
        held_out = _rows("test[0]", test[0], "test[1]", test[1], targets, labels)[0]
        check_same_columns("test[0]", held_out.inputs, columns_of(test[0]), "X", N, columns)
    rows = rows if visits is None else _visit(rows, visits)
    return Data(rows, held_out, targets, labels, columns, _rounding_of(X, N))


def _rounding_of(X: object, N: int) -> np.ndarray:
    """Each column's entry of `_ROUNDING`. A column of any other type is read as float64."""
    dtypes = getattr(X, "dtypes", [getattr(X, "dtype", None)])
    sizes = [min(x.itemsize, 8) if getattr(x, "kind", None) == "f" else 8 for x in dtypes]
    return np.resize([_ROUNDING[size] for size in sizes], N)


def _rows(
    inputs: str, X: object, name: str, y: object, targets: Targets, labels: Labels | None
) -> tuple[CheckedRows, Labels | None]:
    table = finite_rows(inputs, X) if is_traced(X) else FiniteTable.of(inputs, X)
    column = as_column(name, y, inputs, X, len(table))
    if targets.labels is None:
        values = as_numbers(name, column)
    elif is_traced(column):  # its values are not known, so they must be the labels themselves
        if not (labels := labels or targets.labels) or np.array(labels).dtype.kind not in "biuf":
            raise TypeError(f"a traced {name} needs labels=, a list of the numbers that it takes")
        matches = column[:, None] == np.array(labels)
        values = jnp.where(matches.any(axis=1), matches.argmax(axis=1), jnp.nan)
    else:
        values, labels = as_labels(name, column, labels)
    check_not_an_input(name, column, values, inputs, X, table)
    return Rows(table, values), labels


def _check_labels(model: AbstractModel, labels: Labels, wanted: int) -> None:
    if (count := len(labels)) == wanted and count > 1:
        return
    each, ways = tuple(range(count)), []
    if 1 < count <= _MANY_LABELS:
        calls = f"Softmax(eta, clusters={each}) or Prototypes(eta, labels={each}, clusters={each})"
        ways.append(f"use {calls if model.traits().labels else 'a model for that many'}")
    if count < max(wanted, 2):
        ways.append("name all of them with labels=")
    if count > _MANY_LABELS:
        ways.append('for numbers use SCM(eta, K=1, M=1, activation="linear")')
    raise ValueError(
        f"this {type(model).__name__} has {wanted} labels, and y has {count:,}: "
        f"{list_labels(labels)}; " + ", or ".join(ways)
    )


def _visit(rows: CheckedRows, visits: object) -> CheckedRows:
    """The rows at these positions. A traced position that is out of range gives NaN."""
    count = len(rows.inputs)
    if isinstance(visits, slice) or getattr(visits, "dtype", None) == np.dtype(bool):
        raise TypeError(
            "rows must be indices, got a mask or a slice; pass numpy.arange(len(X))[it]"
        )
    positions = numbers("rows", visits)
    if positions.ndim != 1 or not positions.size:
        raise ValueError(f"rows must be a list of one or more indices, got shape {positions.shape}")
    holds = (positions >= 0) & (positions < count) & (positions % 1 == 0)

    def explain() -> str:
        i = first_failure(holds)
        return f"rows must be positions from 0 to {count - 1}, got rows[{i}] = {positions[i]:g}"

    require([Condition(holds, explain)])
    if is_traced(positions):
        index = jnp.where(holds, positions, count).astype(int)
        whole = as_array(rows.inputs), rows.targets
        return Rows(*(jnp.take(x, index, axis=0, fill_value=np.nan) for x in whole))
    inputs, index = rows.inputs, positions.astype(int)
    visited = FiniteTable(inputs.cells, index) if isinstance(inputs, FiniteTable) else inputs[index]
    return Rows(visited, rows.targets[index])


def as_concrete(rows: CheckedRows) -> Rows[FiniteTable, np.ndarray]:
    """Rows that are not traced, in the form that is read in blocks."""
    inputs, targets = rows
    table = inputs if isinstance(inputs, FiniteTable) else FiniteTable(np.asarray(inputs))
    return Rows(table, np.asarray(targets))


def as_array(inputs: FiniteTable | np.ndarray | Array) -> np.ndarray | Array:
    if not isinstance(inputs, FiniteTable):
        return inputs
    inputs.write_to(rows := empty_aligned(inputs.shape))
    return rows


def first_scaler(data: Data, earlier: Scaling | None) -> Scaler:
    """The scaler before the first row, with an `earlier` replay's statistics if there are any."""
    if earlier is not None:
        return Scaler(earlier, data.rounding)
    inputs = data.rows.inputs
    first = inputs.read(0, 1)[0].copy() if isinstance(inputs, FiniteTable) else inputs[0]
    zeros = np.zeros(len(first))
    return Scaler(Scaling(np.zeros(()), first, zeros, zeros), data.rounding)


def recorded_argument(name: str, value: object) -> object:
    """An argument of `replay` as a sweep records it, with shapes and digests in place of data."""
    if name == "test" and isinstance(value, tuple | list):
        return [recorded_argument(*each) for each in zip("Xy", value, strict=False)]
    if isinstance(value, Replay):
        return with_fields(value.storable(), each_row=None)
    if value is None or name not in ("X", "y", "rows"):
        return value
    return note_of(value, "X") if name == "X" else note_of_column(value)
