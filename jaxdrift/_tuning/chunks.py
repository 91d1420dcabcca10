"""The compiled programs of a sweep: one for a single cell, and one for a chunk of cells.

On a CPU the cells of a chunk follow one another, so a slow one holds up no other. An accelerator
does a chunk in lockstep.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.model import AbstractModel
from .._host import compiler_options, is_accelerated
from .._programs.program import Program
from .._programs.traced import Traced
from .._simulation import devices
from .grid import Block


class Programs:
    def __init__(self, block: Block) -> None:
        self._block, self.lockstep = block, is_accelerated()
        self._traced = Traced(self.function, block.model)
        self.shapes = self._traced.operations.shapes

    def function(self, model: AbstractModel) -> Any:
        return self._block.fn(model, **self._block.arguments)

    def one(self, model: AbstractModel) -> Any:
        """The model may differ from the block's in more than its numbers."""
        alike = jax.tree.structure(model) == jax.tree.structure(self._block.model)
        return _cell(self._traced if alike else Traced(self.function, model), model)

    def model_of(self, cell: int) -> AbstractModel:
        return jax.tree.map(lambda column: jnp.asarray(column[cell]), self._models)

    def compile(self, width: int) -> None:
        """The program for chunks of up to `width` cells on each device."""
        _chunk.shapes(self._traced, self.lockstep, *self._dealt(np.zeros(1, int), width))

    def chunk(self, cells: np.ndarray, width: int) -> list[np.ndarray]:
        """The leaves of those cells' results, stacked."""
        lanes, turn = devices.local_count(), np.arange(len(cells))
        found = jax.tree.leaves(_chunk(self._traced, self.lockstep, *self._dealt(cells, width)))
        return [np.asarray(x)[turn % lanes * width + turn // lanes] for x in found]

    @functools.cached_property
    def _models(self) -> AbstractModel:
        """Every field gets a column, so that one program serves whichever of them vary."""
        block = self._block
        models = jax.tree.map(lambda x: np.broadcast_to(x, (block.cells, *x.shape)), block.model)
        return jax.tree.map(np.asarray, models.with_leaves(block.columns))

    def _dealt(self, cells: np.ndarray, width: int) -> tuple[AbstractModel, np.ndarray]:
        """Deals the cells out to the devices in turn."""
        lanes = devices.local_count()
        slots = np.arange(width * lanes).reshape(width, lanes).T.ravel()
        dealt = cells[np.minimum(slots, len(cells) - 1)]
        counts = -((np.arange(lanes) - len(cells)) // lanes)
        return jax.tree.map(lambda column: column[dealt], self._models), counts


@Program
def _cell(function: Traced, model: AbstractModel) -> Any:
    return function(model)


@functools.partial(Program, options=compiler_options)
def _chunk(function: Traced, lockstep: bool, models: AbstractModel, counts: Any) -> Any:
    def part(models: AbstractModel, counts: Any) -> Any:
        if lockstep:
            return jax.vmap(function)(models)

        def store(i: Any, results: Any) -> Any:
            cell = function(jax.tree.map(lambda column: column[i], models))
            return jax.tree.map(lambda whole, part: whole.at[i].set(part), results, cell)

        width, shapes = len(jax.tree.leaves(models)[0]), function.operations.shapes
        empty = jax.tree.map(lambda leaf: jnp.zeros((width, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, counts[0], store, empty)

    return devices.sharded(part)(models, counts)
