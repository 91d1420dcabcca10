"""Names the arrays that a swept function returns, so that no two things share a name.

The sweep's axes keep their names, then its `status` and the quantities of results. Whatever would
take a name a second time gets the ending "_value".
"""

from collections.abc import Collection, Container
from typing import Any

import jax
import numpy as np

from .._results.base import AbstractResult, Variables
from .grid import Arrays


def named(output: Any, batch: int, status: Any) -> Arrays:
    """Names the arrays in a function's output, whose leaves begin with `batch` axes of the grid.

    `status` is added as a variable, unless the output is one result, which has its own.
    """
    leaves = jax.tree.leaves_with_path(output, is_leaf=lambda x: isinstance(x, AbstractResult))
    parts = [(_name_of(path), part) for path, part in leaves]
    coordinates: Variables = {}
    sizes: dict[str, int] = {}
    of_results = {
        index: _of_result(name, part, coordinates, sizes)
        for index, (name, part) in enumerate(parts)
        if isinstance(part, AbstractResult)
    }
    taken = {"status", *coordinates, *sizes, *(x for found in of_results.values() for x in found)}

    def claim(name: str) -> str:
        taken.add(name := _unused(name, taken))
        return name

    variables: Variables = {}
    for index, (name, part) in enumerate(parts):
        if index in of_results:
            for key, variable in of_results[index].items():
                variables[claim(key) if key in variables else key] = variable
        else:
            name = claim(name or "value")
            dims = tuple(claim(f"{name}_{i}") for i in range(np.ndim(part) - batch))
            variables[name] = dims, part
    variables.setdefault("status", ((), status))
    return variables, coordinates


def apart_from_axes(arrays: Arrays, axes: Collection[str]) -> Arrays:
    """Renames each variable, coordinate and dimension that has the name of one of the axes."""
    used = {name for part in arrays for key, (dims, _) in part.items() for name in (key, *dims)}
    new: dict[str, str] = {}
    for name in axes:
        if name in used:
            new[name] = _unused(name, {*used, *axes, *new.values()})

    def renamed(part: Variables) -> Variables:
        return {
            new.get(name, name): (tuple(new.get(dim, dim) for dim in dims), values)
            for name, (dims, values) in part.items()
        }

    return renamed(arrays[0]), renamed(arrays[1])


def _name_of(path: tuple[Any, ...]) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator="_")
    return f"value_{name}" if name[:1].isdigit() else name


def _of_result(
    name: str, result: AbstractResult, coordinates: Variables, sizes: dict[str, int]
) -> Variables:
    """A result's variables. Adds to the `coordinates`, and to the `sizes` of the dimensions.

    Results share a dimension, such as alpha or run, only if they agree on its size and values.
    """
    prefix = f"{name}_" if name else ""
    variables, own_coordinates = result.variables(), result.coordinates()
    own_sizes = {
        dim: np.shape(values)[axis]
        for dims, values in variables.values()
        for axis, dim in enumerate(dims, -len(dims))
    }
    differing = [dim for dim, size in own_sizes.items() if sizes.get(dim, size) != size]
    differing += [
        key
        for key, (_, values) in own_coordinates.items()
        if key in coordinates and not np.array_equal(values, coordinates[key][1])
    ]
    apart = {key: _unused(prefix + key, {*sizes, *coordinates}) for key in differing}

    def renamed(dims: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(apart.get(dim, dim) for dim in dims)

    sizes.update({apart.get(dim, dim): size for dim, size in own_sizes.items()})
    for key, (dims, values) in own_coordinates.items():
        coordinates[apart.get(key, key)] = renamed(dims), values
    return {prefix + key: (renamed(dims), values) for key, (dims, values) in variables.items()}


def _unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_value"
    return name
