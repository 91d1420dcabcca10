"""The data of `replay`, checked and turned into numbers."""

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import Condition, first_failure, is_traced, numbers, require
from .._base.columns import encode_table, note_of_stream
from .._base.containers import from_arrow
from .._base.encoding import Encoding, is_too_varied
from .._base.input_table import (
    Cells,
    as_cells,
    check_same_columns,
    columns_of,
    empty_aligned,
    shape_of,
)
from .._base.label_types import label_places, list_labels
from .._base.stream_table import StreamTable
from .._base.targets import (
    as_column,
    as_labels,
    as_numbers,
    check_not_an_input,
    checked_label_list,
    note_of_column,
)
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._core.scaling import Scaler, Scaling
from .._learners.softmax import Softmax, with_labels
from .._results.replayed import Replay
from .._simulation.row_step import Rows
from .._user_code.streams import Targets, targets_of

_MANY_LABELS = 100  # more distinct numbers are hardly meant as labels

# The user's own labels, in the order of the model's.
type Labels = tuple[Hashable, ...]
# The inputs or targets are JAX's arrays if they are traced.
type CheckedRows = Rows[StreamTable | np.ndarray | Array, np.ndarray | Array]


class Data(NamedTuple):
    rows: CheckedRows
    test: CheckedRows | None
    labels: Labels | None
    columns: tuple[str, ...] | None
    encoding: Encoding


def checked_data(
    model: AbstractModel,
    X: object,
    y: object,
    test: object = None,
    labels: object = None,
    start: Replay | None = None,
    scale: bool = True,
) -> Data:
    """The tables as numbers, in the encoding and with the labels of any `start`."""
    targets, X = targets_of(model), from_arrow(X)
    labels = _labels_so_far(model, targets, labels, start)
    columns, cells = columns_of(X), _cells_of("X", X)
    if start is None:
        encoding = Encoding.alike(cells.shape[1], "empty", scale)
    else:
        check_same_columns("X", cells, columns, "start", start.N, start.columns)
        columns, encoding = columns or start.columns, start.encoding
    table, encoding = encode_table("X", cells, columns, encoding)
    rows, labels = _with_targets("X", X, table, "y", y, targets, labels)
    if test is None:
        return Data(rows, None, labels, columns, encoding)

    if not isinstance(test, tuple | list) or len(test) != 2:
        raise TypeError(f"test must be a pair (X, y), got a {type(test).__name__}")
    X, y = from_arrow(test[0]), test[1]
    cells = _cells_of("test[0]", X)
    check_same_columns("test[0]", cells, columns_of(X), "X", encoding.N, columns)
    table, _ = encode_table("test[0]", cells, columns, encoding, learns=False)
    held_out, _ = _with_targets("test[0]", X, table, "test[1]", y, targets, labels)
    return Data(rows, held_out, labels, columns, encoding)


def _labels_so_far(
    model: AbstractModel, targets: Targets, labels: object, start: Replay | None
) -> Labels | None:
    """The labels that the user or an earlier replay has fixed, if any."""
    labels = labels if labels is None else checked_label_list(labels)
    if start is not None:
        labels, learnt = labels or start.labels, start.labels or ()
        # A loaded result may hold a label as text, such as an enum's name.
        are_same = label_places(learnt, labels or ()).tolist() == list(range(len(learnt)))
        if not are_same or (start.labels is None) != (targets.labels is None):
            kind = f"the labels {list_labels(learnt)}" if learnt else "numbers"
            raise ValueError(
                f"start has learnt to predict {kind}, and can go on only with those; pass "
                "start.W to begin anew from its students"
            )
    if targets.labels is None and labels is not None:
        raise ValueError(f"labels is for a classifier, and {type(model).__name__} predicts numbers")
    return labels


def _cells_of(name: str, X: object) -> Cells | Array:
    cells = jnp.asarray(X) if is_traced(X) else as_cells(X, name)
    shape_of(cells, name, least=1)
    return cells


def _with_targets(
    inputs: str,
    X: object,
    table: StreamTable | Array,
    name: str,
    y: object,
    targets: Targets,
    labels: Labels | None,
) -> tuple[CheckedRows, Labels | None]:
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


def with_students_for(model: AbstractModel, data: Data, are_named: bool) -> AbstractModel:
    """A `Softmax` with the default clusters gets a student for each of the data's labels.

    Unless those `are_named` by the user, there must be too few of them to be measurements.
    """
    if not isinstance(model, Softmax) or (not are_named and _are_measurements(data)):
        return model
    return with_labels(model, len(data.labels or ()))


def _are_measurements(data: Data) -> bool:
    labels = data.labels or ()
    are_many_numbers = len(labels) > _MANY_LABELS and all(
        isinstance(x, int | float) for x in labels
    )
    return are_many_numbers or is_too_varied(len(labels), len(data.rows.targets))


def checked_targets(model: AbstractModel, data: Data) -> Targets:
    """The learner's kind of targets. Raises unless it has as many labels as the data."""
    targets = targets_of(model)
    if (labels := data.labels) is None:
        return targets
    targets = targets if targets.labels else Targets(tuple(range(max(len(labels), 2))))
    _check_labels(model, labels, len(targets.labels or ()), _are_measurements(data))
    return targets


def _check_labels(model: AbstractModel, labels: Labels, wanted: int, are_too_many: bool) -> None:
    if (count := len(labels)) == wanted and count > 1:
        return
    if are_too_many:
        remedy = 'for numbers use SCM(eta, K=1, M=1, activation="linear"). If all are labels, '
        remedy += "use Softmax(eta) and list them in labels="
    elif count < max(wanted, 2):
        remedy = "name all of them with labels="
    else:
        each = tuple(range(count))
        calls = f"Softmax(eta) or Prototypes(eta, labels={each}, clusters={each})"
        remedy = f"use {calls if model.traits().labels else 'a model for that many'}"
    raise ValueError(
        f"this {type(model).__name__} has {wanted} labels, and y has {count:,}: "
        f"{list_labels(labels)}; {remedy}"
    )


def visit(rows: CheckedRows, visits: object) -> CheckedRows:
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
    return take_rows(rows, positions.astype(int))


def take_rows(rows: CheckedRows, indices: np.ndarray) -> CheckedRows:
    inputs, targets = rows
    taken = inputs.take(indices) if isinstance(inputs, StreamTable) else inputs[indices]
    return Rows(taken, targets[indices])


def as_concrete(rows: CheckedRows) -> Rows[StreamTable, np.ndarray]:
    """Rows that are not traced, in the form that is read in blocks."""
    inputs, targets = rows
    table = inputs if isinstance(inputs, StreamTable) else StreamTable(np.asarray(inputs))
    return Rows(table, np.asarray(targets))


def as_array(inputs: StreamTable | np.ndarray | Array) -> np.ndarray | Array:
    if not isinstance(inputs, StreamTable):
        return inputs
    inputs.write_to(rows := empty_aligned(inputs.shape))
    return rows


def first_scaler(data: Data, earlier: Scaling | None) -> Scaler:
    """The scaler before the first row, with an `earlier` replay's statistics if there are any."""
    tables = [rows.inputs for rows in (data.rows, data.test) if rows]
    has_gaps = any(not isinstance(table, StreamTable) or table.has_gaps for table in tables)
    if earlier is None:
        first, total, squares = np.zeros((3, data.encoding.width))
        if not has_gaps:  # with gaps, the scaler finds each column's first value itself
            first = as_concrete(data.rows).inputs.read(0, 1)[0].copy()
        earlier = Scaling(np.zeros(()), first, total, squares)
    return Scaler.of(earlier, data.encoding, has_gaps)


def recorded_argument(name: str, value: object) -> object:
    """An argument of `replay` as a sweep records it, with shapes and digests in place of data."""
    if name == "test" and isinstance(value, tuple | list):
        return [recorded_argument(*each) for each in zip("Xy", value, strict=False)]
    if isinstance(value, Replay):
        # Checkpoints of format 3 name a start without the fields that came later.
        later = {"measure": None, "why_no_theory": None, "input_spread": None}
        later |= {} if value.encoding.has_indicators else {"encoding": None}
        return with_fields(value.storable(), each_row=None, **later)
    if value is None or name not in ("X", "y", "rows"):
        return value
    return note_of_stream(value) if name == "X" else note_of_column(value)
