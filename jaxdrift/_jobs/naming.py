"""Names the arrays that a swept function returns, so that no two things share a name.

The sweep's axes keep their names, then its `status` and the quantities of results. Whatever would
take a name a second time gets the ending "_value".
"""

import collections
import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from .._base.names import unused_name
from .pieces import Label, Variable

_unused = functools.partial(unused_name, suffix="_value")


class Named(NamedTuple):
    variables: dict[str, Variable]
    coordinates: dict[str, Variable]


def name_arrays(arrays: dict[Label, Variable], axes: Collection[str]) -> Named:
    """The variables and the coordinates of a sweep, apart from its axes."""
    results = collections.defaultdict(dict)
    for label, variable in arrays.items():
        if label.quantity is not None:
            results[label.path][label] = variable
    coordinates, sizes, quantities = {}, {}, {}
    for result in results.values():
        quantities |= _share_dimensions(result, coordinates, sizes)
    taken = {*coordinates, *sizes, *map(_plain_name, quantities)}

    def claim(name: str) -> str:
        taken.add(name := _unused(name, taken))
        return name

    variables = {}
    for label, (dims, values) in arrays.items():
        name = _plain_name(label)
        if label.quantity is None:
            name = claim(name)
            variables[name] = Variable(tuple(claim(f"{name}_{dim}") for dim in dims), values)
        elif not label.is_coordinate:
            variables[claim(name) if name in variables else name] = quantities[label]
    return _avoid_axes(Named(variables, coordinates), axes)


def _plain_name(label: Label) -> str:
    """The array's name if nothing else has taken it."""
    prefix = f"value_{label.prefix}" if label.prefix[:1].isdigit() else label.prefix
    if label.quantity is None:
        return prefix or "value"
    return f"{prefix}_{label.quantity}" if prefix else label.quantity


def _share_dimensions(
    result: dict[Label, Variable], coordinates: dict[str, Variable], sizes: dict[str, int]
) -> dict[Label, Variable]:
    """One result's variables. Adds to the `coordinates`, and to the `sizes` of the dimensions.

    Results share a dimension, such as alpha or run, only if they agree on its size and values.
    """
    variables = {label: x for label, x in result.items() if not label.is_coordinate}
    own_coordinates = {str(label.quantity): x for label, x in result.items() if label.is_coordinate}
    own_sizes = {
        dim: values.shape[axis]
        for dims, values in variables.values()
        for axis, dim in enumerate(dims, -len(dims))
    }
    differing = [dim for dim, size in own_sizes.items() if sizes.get(dim, size) != size]
    for name, (_, values) in own_coordinates.items():
        if name in coordinates and not _are_equal(values, coordinates[name].values):
            differing.append(name)
    any_label = next(iter(result))
    new = {
        name: _unused(_plain_name(any_label._replace(quantity=name)), {*sizes, *coordinates})
        for name in differing
    }
    sizes.update({new.get(dim, dim): size for dim, size in own_sizes.items()})
    coordinates.update(_rename(own_coordinates, new))
    return {label: _rename_dims(variable, new) for label, variable in variables.items()}


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two coordinates agree. Both are NaN in a cell that has failed."""
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def _avoid_axes(named: Named, axes: Collection[str]) -> Named:
    """Renames each variable, coordinate and dimension that has the name of one of the axes."""
    used = {name for part in named for key, (dims, _) in part.items() for name in (key, *dims)}
    new = {}
    for name in axes:
        if name in used:
            new[name] = _unused(name, {*used, *axes, *new.values()})
    return Named(_rename(named.variables, new), _rename(named.coordinates, new))


def _rename(variables: dict[str, Variable], new: dict[str, str]) -> dict[str, Variable]:
    return {new.get(name, name): _rename_dims(x, new) for name, x in variables.items()}


def _rename_dims(variable: Variable, new: dict[str, str]) -> Variable:
    return variable._replace(dims=tuple(new.get(dim, dim) for dim in variable.dims))
