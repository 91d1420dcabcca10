"""Evaluates a function that JAX cannot trace, cell by cell."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._models.base import AbstractModel
from .._results.status import SolveError, Status
from .._simulation.checkpoint import Checkpoint, another_study, fingerprint
from .grid import Block, named


@dataclass(frozen=True)
class PlainCells:
    """Every process does all cells, since the function may itself share work between them."""

    fn: Callable[..., Any]
    model: AbstractModel
    arguments: dict[str, Any]
    path: Any  # of the checkpoint

    def text(self) -> str:
        """The function's own code and arguments. What it reads from elsewhere is not known."""
        fn, bound = self.fn, []
        while isinstance(fn, functools.partial):
            fn, bound = fn.func, [*bound, fn.args, fn.keywords]
        code = fn.__code__ if inspect.isfunction(fn) else None
        body = code and (code.co_code, code.co_names, [c for c in code.co_consts if _is_number(c)])
        return fingerprint(body, bound, self.arguments)

    def solve(
        self,
        columns: dict[str, np.ndarray],
        tick: Callable[[float], None],
        checkpoint: Checkpoint,
        name: str,
    ) -> Iterator[Block | Status]:
        """Each cell's arrays, or why it failed."""
        cells = len(next(iter(columns.values()), [None]))

        def solved(cell: int) -> list[np.ndarray]:
            one = self.model.replace(**{path: values[cell] for path, values in columns.items()})
            try:
                return _packed(named(self.fn(one, **self.arguments), 0))
            except SolveError as error:
                return [np.array(error.status.value)]

        for cell in range(cells):
            saved = checkpoint.get(f"{name} {cell}")
            # The last saved cell is done again, which shows whether the function has changed.
            if saved is None or checkpoint.get(f"{name} {cell + 1}") is None:
                fresh = solved(cell)
                if saved is not None and not _alike(saved, fresh):
                    raise another_study(self.path)
                checkpoint.put(f"{name} {cell}", saved := saved or fresh)
            yield _unpacked(saved)
            tick(1)


def _is_number(constant: Any) -> bool:
    return isinstance(constant, int | float)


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
