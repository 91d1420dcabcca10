"""The grid of a sweep: the arrays of all its pieces joined, and the labels of its axes."""

import collections
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .._base.input_table import TableNote
from .._core.functions import describe
from .._core.parts import AbstractSpectrum
from .pieces import Label, Piece, Variable, concatenate

if TYPE_CHECKING:
    import xarray

_CELL = "cell"
# The status of an output that is one result. It is more detailed than the cell's: it may have runs.
_STATUS = Label(path="", prefix="", quantity="status")


def join_pieces(pieces: list[Piece], shape: tuple[int, ...]) -> dict[Label, Variable]:
    """The arrays of all cells, which begin with the grid's `shape`, and their status.

    What a cell lacks is NaN, as is the rest of an array that is larger in other cells. A coordinate
    on which all cells agree is given once.
    """
    import xarray

    # xarray takes a millisecond for each piece, so NumPy first joins those that are alike.
    alike = collections.defaultdict(list)
    # The first cell that has returned anything decides the order of the variables.
    for piece in sorted(pieces, key=lambda piece: (not piece.arrays, piece.cells.min())):
        alike[piece.layout, *((x.shape[1:], x.dtype) for x in piece.arrays)].append(piece)
    stacks = [concatenate(group) for group in alike.values()]
    variables = [_variables_of(stack) for stack in stacks]
    sources = collections.defaultdict(list)
    for found in variables:
        for label, variable in found.items():
            sources[label].append(variable)
    common = {
        label: Variable(found[0].dims, found[0].values[0].copy())
        for label, found in sources.items()
        if label.is_coordinate and _is_constant(found)
    }

    datasets = [
        _to_dataset(stack.cells, {label: x for label, x in found.items() if label not in common})
        for stack, found in zip(stacks, variables, strict=True)
    ]
    whole = xarray.concat(datasets, _CELL, data_vars="all", join="outer")
    whole = whole.reindex({_CELL: np.arange(math.prod(shape))}, copy=False)

    def on_grid(label: Label) -> Variable:
        variable = whole.variables[label].transpose(_CELL, ...)
        values, dtype = variable.values, np.result_type(*(x.values for x in sources[label]))
        if values.dtype != dtype:  # to make room for NaN, xarray turns Booleans into objects
            values = values.astype(np.promote_types(dtype, np.float32))
        dims = tuple(str(dim).removeprefix(f"{label.path} ") for dim in variable.dims[1:])
        return Variable(dims, values.reshape(*shape, *values.shape[1:]))

    return {label: common[label] if label in common else on_grid(label) for label in sources}


def axis_labels(values: Sequence[object] | np.ndarray) -> np.ndarray:
    """Labels for an axis: functions and schedules go by name, and long spectra by position."""
    if all(isinstance(x, int | float) for x in values):
        return np.asarray(values)
    labels = [str(x) if isinstance(x, str | TableNote) else describe(x) for x in values]
    for i, x in enumerate(values):
        if isinstance(x, AbstractSpectrum) and "<array" in labels[i]:
            labels[i] = f"spectrum {i + 1}, of {x.count} bands"
    return np.array(labels)


def _variables_of(piece: Piece) -> dict[Label, Variable]:
    pairs = zip(piece.layout or (), piece.arrays, strict=True)
    variables = {label: Variable(dims, values) for (label, dims), values in pairs}
    variables.setdefault(_STATUS, Variable((), piece.codes))
    return variables


def _is_constant(variables: list[Variable]) -> bool:
    first = variables[0].values[0]
    return all(x.values.shape[1:] == first.shape and (x.values == first).all() for x in variables)


def _to_dataset(cells: np.ndarray, variables: dict[Label, Variable]) -> "xarray.Dataset":
    """Each part of the output has dimensions of its own, which are aligned by position."""
    import xarray

    dataset = xarray.Dataset(
        {
            label: ((_CELL, *(f"{label.path} {dim}" for dim in dims)), values)
            for label, (dims, values) in variables.items()
        }
    )
    positions = {dim: np.arange(size) for dim, size in dataset.sizes.items()}
    return dataset.assign_coords(positions | {_CELL: cells})
