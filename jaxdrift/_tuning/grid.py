"""Gathers what a swept function returned into arrays over the whole grid."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core.model import AbstractModel
from .._results.base import AbstractResult, Variables
from .._results.status import Status

Index = tuple[int, ...]
Arrays = tuple[Variables, Variables]  # the variables and their coordinates


class Block(NamedTuple):
    """The cells of fn(model, **arguments) that differ only in the model's real fields."""

    fn: Callable[..., Any]
    model: AbstractModel
    arguments: dict[str, Any]
    # Its place along the other axes, and its own shape.
    place: Index
    shape: Index
    # Each field's value in each cell.
    columns: dict[str, np.ndarray]

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def verb(self) -> Any:
        """The function without its bound arguments, if it is ours and is handed no other."""
        function, given = getattr(self.fn, "func", self.fn), getattr(self.fn, "keywords", {})
        ours = getattr(function, "__module__", "").startswith("jaxdrift._")
        return (
            function if ours and not any(map(callable, (given | self.arguments).values())) else None
        )

    def key(self, cell: Any = "") -> str:
        """That of a checkpoint's piece which begins with this cell."""
        return f"{self.place} {cell}"


def results_in(output: Any) -> list[Any]:
    """What a function returned, as results and arrays."""
    return jax.tree.leaves(output, is_leaf=lambda x: isinstance(x, AbstractResult))


def judged_in(output: Any) -> dict[str, np.ndarray]:
    """The numbers in what a function returned that a finer quadrature must leave as they are."""
    found = {}
    for path, part in jax.tree.leaves_with_path(output, lambda x: isinstance(x, AbstractResult)):
        own = part.judged() if isinstance(part, AbstractResult) else {"value": part}
        for name, values in own.items():
            if np.asarray(values).dtype.kind == "f" and np.size(values):
                found[f"{jax.tree_util.keystr(path)} {name}".strip()] = np.asarray(values)
    return found


def named(output: Any, batch: int) -> Arrays:
    """What a function returned, whose leaves have `batch` axes of the grid in front."""
    variables, coordinates = {}, {}
    parts = jax.tree.leaves_with_path(output, is_leaf=lambda x: isinstance(x, AbstractResult))
    for path, part in parts:
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        name = f"value_{name}" if name[:1].isdigit() else name
        if isinstance(part, AbstractResult):
            prefix = f"{name}_" if name else ""
            own = part.coordinates()
            # Results share a dimension, such as alpha, only if they agree on its values.
            apart = {
                key: prefix + key
                for key, (_, values) in own.items()
                if key in coordinates and not np.array_equal(values, coordinates[key][1])
            }
            for key, (dims, values) in own.items():
                coordinates[apart.get(key, key)] = tuple(apart.get(d, d) for d in dims), values
            for key, (dims, values) in part.variables().items():
                variables[prefix + key] = tuple(apart.get(d, d) for d in dims), values
        else:
            name = name or "value"
            variables[name] = tuple(f"{name}_{i}" for i in range(np.ndim(part) - batch)), part
    return variables, coordinates


class Grid:
    def __init__(self, shape: Index) -> None:
        self._shape = shape
        self._blocks: list[tuple[Index, Variables, Variables]] = []
        self._failures: dict[Index, Status] = {}

    def add(self, index: Index, arrays: Arrays) -> None:
        """Those at `index`, which begin with the grid's other axes."""
        self._blocks.append((index, *arrays))

    def fail(self, index: Index, status: Status) -> None:
        self._failures[index] = status

    def arrays(self) -> tuple[Variables, Variables]:
        """The variables and their coordinates."""
        variables, coordinates = self._merge(1), self._merge(2)
        if self._failures:
            dims, status = variables.get("status", ((), np.zeros(self._shape)))
            for index, failure in self._failures.items():
                status[index] = failure
            variables["status"] = dims, np.nan_to_num(status).astype(np.int32)
        return variables, coordinates

    def _merge(self, which: int) -> Variables:
        """Where shapes differ, as they do over K, the smaller arrays are filled up with NaN."""
        blocks: list[tuple[Index, Any]] = [(block[0], block[which]) for block in self._blocks]
        merged = {}
        for name in {name: None for _, found in blocks for name in found}:
            having = [(index, *found[name]) for index, found in blocks if name in found]
            dims = having[0][1]
            parts = [(index, np.asarray(part)) for index, _, part in having]
            tails = {part.shape[part.ndim - len(dims) :] for _, part in parts}
            first = parts[0][1][(0,) * (parts[0][1].ndim - len(dims))]
            if which == 2 and len(tails) == 1 and all((part == first).all() for _, part in parts):
                merged[name] = dims, first
                continue
            shape = (*self._shape, *map(max, zip(*tails, strict=True)))
            dtype = np.result_type(*{part.dtype for _, part in parts})
            gaps = len(tails) > 1 or len(parts) < len(blocks) or self._failures
            whole = (
                np.full(shape, np.nan, np.promote_types(dtype, np.float32))
                if gaps
                else np.empty(shape, dtype)
            )
            for index, part in parts:
                whole[(*index, ..., *map(slice, part.shape[part.ndim - len(dims) :]))] = part
            merged[name] = dims, whole
        return merged
