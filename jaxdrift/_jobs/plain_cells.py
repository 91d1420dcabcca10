"""Evaluates a function that JAX cannot trace, cell by cell."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from .._results.status import SolveError, Status
from .checkpoint import Checkpoint
from .enclosure import Enclosure, within
from .grid import Arrays, Block, Grid, known_status
from .naming import named


@dataclass(frozen=True)
class PlainCells:
    """Every process does all cells, since the function may itself share work between them."""

    block: Block

    def code(self) -> str | None:
        """A digest of what a cell computes. It is None for a user's function, which may read
        anything, so a resumed sweep calls that again.
        """
        return self.block.code()

    def fill(self, grid: Grid, tick: Callable[[float], None], checkpoint: Checkpoint) -> None:
        block = self.block
        for cell, place in enumerate(np.ndindex(block.shape)):
            if (piece := checkpoint.get(block.key(cell))) is None:
                checkpoint.put(block.key(cell), piece := _packed(self.again(cell, checkpoint)))
                if block.verb:  # else its simulations stay, so that calling it again is quick
                    checkpoint.within(block.key(cell)).clear()
            if isinstance(found := _unpacked(piece), Status):
                grid.fail((*block.place, *place), found)
            else:
                grid.add((*block.place, *place), found)
            tick(1)

    def saved(self, checkpoint: Checkpoint) -> Iterator[tuple[int, Arrays | Status]]:
        for cell in range(self.block.cells):
            if (piece := checkpoint.get(self.block.key(cell))) is None:
                continue
            if piece[0].ndim:  # the piece of a function that JAX could trace
                return
            yield cell, _unpacked(piece)

    def again(self, cell: int, checkpoint: Checkpoint) -> Arrays | Status:
        """The cell's arrays, or why it failed."""
        block = self.block
        model = block.model.replace(
            **{path: values[cell] for path, values in block.columns.items()}
        )
        try:
            with within(Enclosure(checkpoint.within(block.key(cell)))):
                output, status = block.call(model)
            return named(output, 0, known_status(output, status))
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
