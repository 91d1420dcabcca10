"""Evaluates a function that JAX cannot trace, cell by cell."""

import functools
import inspect
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array

from .._fingerprint import fingerprint
from .._models.base import AbstractModel
from .._results.status import SolveError, Status
from .._simulation.checkpoint import Checkpoint
from .grid import Block, named


@dataclass(frozen=True)
class PlainCells:
    """Every process does all cells, since the function may itself share work between them."""

    fn: Callable[..., Any]
    model: AbstractModel
    arguments: dict[str, Any]

    def text(self) -> str:
        """The function's code and arguments, and the real numbers that it names.

        Whole numbers and lists that it names are left out, since those may be counters.
        """
        fn, bound = self.fn, []
        while isinstance(fn, functools.partial):
            fn, bound = fn.func, [*bound, fn.args, fn.keywords]
        if inspect.isfunction(fn):
            code, outer = fn.__code__, inspect.getclosurevars(fn)
            constants = [x for x in code.co_consts if not inspect.iscode(x)]
            read = {**outer.globals, **outer.nonlocals}
            real = {k: x for k, x in read.items() if isinstance(x, float | Array | AbstractModel)}
            bound += [code.co_code, code.co_names, constants, fn.__defaults__, real]
        return fingerprint(bound, self.arguments)

    def solve(
        self,
        columns: dict[str, np.ndarray],
        tick: Callable[[float], None],
        checkpoint: Checkpoint,
        name: str,
    ) -> Iterator[Block | Status]:
        """Each cell's arrays, or why it failed."""
        for cell in range(len(next(iter(columns.values()), [None]))):
            if (found := checkpoint.get(f"{name} {cell}")) is None:
                checkpoint.put(f"{name} {cell}", found := self.cell(columns, cell))
            yield _unpacked(found)
            tick(1)

    def cell(self, columns: dict[str, np.ndarray], cell: int) -> list[np.ndarray]:
        one = self.model.replace(**{path: values[cell] for path, values in columns.items()})
        try:
            return _packed(named(self.fn(one, **self.arguments), 0))
        except SolveError as error:
            return [np.array(error.status.value)]


def is_unchanged(
    blocks: dict[str, PlainCells], columns: dict[str, np.ndarray], checkpoint: Checkpoint
) -> bool:
    """Does one saved cell again: of those with the most numbers other than 0 and NaN, the last."""
    best = -1, None
    for name, block in blocks.items():
        for cell in itertools.count():
            if (saved := checkpoint.get(f"{name} {cell}")) is None:
                break
            telling = sum(
                np.count_nonzero(np.nan_to_num(x)) for x in saved[1:] if x.dtype.kind in "fiu"
            )
            best = (telling, (block, cell, saved)) if telling >= best[0] else best
    if best[1] is None:
        return True
    block, cell, saved = best[1]
    return _alike(saved, block.cell(columns, cell))


def _packed(block: Block) -> list[np.ndarray]:
    layout = json.dumps([{name: dims for name, (dims, _) in part.items()} for part in block])
    return [np.array(layout), *(np.asarray(x) for part in block for _, x in part.values())]


def _unpacked(arrays: list[np.ndarray]) -> Block | Status:
    layout, values = arrays[0].item(), iter(arrays[1:])
    if isinstance(layout, int):
        return Status(layout)
    variables, coordinates = (
        {name: (tuple(dims), next(values)) for name, dims in part.items()}
        for part in json.loads(layout)
    )
    return variables, coordinates


def _alike(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    def alike(x: np.ndarray, y: np.ndarray) -> bool:
        if x.shape == y.shape and x.dtype.kind == y.dtype.kind == "f":
            return np.allclose(x, y, rtol=1e-9, atol=1e-14, equal_nan=True)
        return np.array_equal(x, y)

    return len(first) == len(second) and all(map(alike, first, second))
