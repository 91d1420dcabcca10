"""Evaluates a function that JAX cannot trace, cell by cell."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array

from .._checkpoints.store import Checkpoint
from .._core.model import AbstractModel
from .._fingerprint import fingerprint
from .._results.status import SolveError, Status
from .._simulation.enclosure import Enclosure, within
from .grid import Arrays, Block, Grid, named


@dataclass(frozen=True)
class PlainCells:
    """Every process does all cells, since the function may itself share work between them."""

    block: Block

    def code(self) -> str:
        """The function's code and arguments, and the real numbers that it names.

        Whole numbers and lists that it names are left out, since those may be counters.
        """
        fn, bound = self.block.fn, []
        while isinstance(fn, functools.partial):
            fn, bound = fn.func, [*bound, fn.args, fn.keywords]
        if inspect.isfunction(fn):
            code, outer = fn.__code__, inspect.getclosurevars(fn)
            constants = [x for x in code.co_consts if not inspect.iscode(x)]
            read = {**outer.globals, **outer.nonlocals}
            real = {k: x for k, x in read.items() if isinstance(x, float | Array | AbstractModel)}
            bound += [code.co_code, code.co_names, constants, fn.__defaults__, real]
        return fingerprint(bound, self.block.arguments)

    def fill(self, grid: Grid, tick: Callable[[float], None], checkpoint: Checkpoint) -> None:
        block = self.block
        for cell, place in enumerate(np.ndindex(block.shape)):
            if (piece := checkpoint.get(block.key(cell))) is None:
                with within(Enclosure(checkpoint.within(block.key(cell)))) as enclosure:
                    checkpoint.put(block.key(cell), piece := _packed(self.again(cell)))
                enclosure.checkpoint.clear()
            if isinstance(found := _unpacked(piece), Status):
                grid.fail((*block.place, *place), found)
            else:
                grid.add((*block.place, *place), found)
            tick(1)

    def saved(self, checkpoint: Checkpoint) -> Iterator[tuple[int, Arrays | Status]]:
        for cell in range(self.block.cells):
            if (piece := checkpoint.get(self.block.key(cell))) is None:
                return
            if piece[0].ndim:  # the piece of a function that JAX could trace
                return
            yield cell, _unpacked(piece)

    def again(self, cell: int) -> Arrays | Status:
        """The cell's arrays, or why it failed."""
        fn, model, arguments, _, _, columns = self.block
        one = model.replace(**{path: values[cell] for path, values in columns.items()})
        try:
            return named(fn(one, **arguments), 0)
        except SolveError as error:
            return error.status


def _packed(found: Arrays | Status) -> list[np.ndarray]:
    if isinstance(found, Status):
        return [np.array(found.value)]
    layout = json.dumps([{name: dims for name, (dims, _) in part.items()} for part in found])
    return [np.array(layout), *(np.asarray(x) for part in found for _, x in part.values())]


def _unpacked(arrays: list[np.ndarray]) -> Arrays | Status:
    layout, values = arrays[0].item(), iter(arrays[1:])
    if isinstance(layout, int):
        return Status(layout)
    variables, coordinates = (
        {name: (tuple(dims), next(values)) for name, dims in part.items()}
        for part in json.loads(layout)
    )
    return variables, coordinates
