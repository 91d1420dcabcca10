"""The compiled programs of a sweep: one for a single cell, and one for a chunk of cells.

On a CPU the cells of a chunk follow one another, so a slow one holds up no other. An accelerator
does a chunk in lockstep, and so does a CPU for replays, which all take the same steps.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.host import compiler_options, is_accelerated
from .._core.fields import with_fields, write
from .._core.model import AbstractModel
from .._core.verbs import reporting
from .._core.world import has_spectrum
from .._jax.program import Program
from .._user_code.traced import Traced
from . import devices
from .grid import Block


class Programs:
    def __init__(self, block: Block) -> None:
        self._block = block
        self.traced = Traced(self._function, block.model)
        # The most cells in a chunk that is done in lockstep.
        self.lanes = 2**14 if is_accelerated() else min(self.report.lanes, default=1)
        self.lockstep = self.lanes > 1
        self.shapes = self.traced.operations.shapes

    def _function(self, model: AbstractModel) -> Any:
        """Evaluates a cell. A spectrum that is not swept stays concrete, as it picks the solver."""
        block = self._block
        if has_spectrum(model) and not any(path.startswith("spectrum") for path in block.columns):
            model = with_fields(model, spectrum=block.model.spectrum)
        with reporting() as self.report:
            return block.call(model)

    def one(self, model: AbstractModel) -> Any:
        return _cell(self.traced, model)

    def model_of(self, cell: int) -> AbstractModel:
        return jax.tree.map(lambda column: jnp.asarray(column[cell]), self._models)

    def compile(self, width: int) -> None:
        """Compiles the program for chunks of up to `width` cells on each device."""
        _chunk.shapes(self.traced, self.lockstep, *self._dealt(np.zeros(1, int), width))

    def chunk(self, cells: np.ndarray, width: int) -> list[np.ndarray]:
        """The leaves of those cells' results, stacked."""
        lanes, turn = devices.local_count(), np.arange(len(cells))
        found = jax.tree.leaves(_chunk(self.traced, self.lockstep, *self._dealt(cells, width)))
        return [np.asarray(x)[turn % lanes * width + turn // lanes] for x in found]

    @functools.cached_property
    def _models(self) -> AbstractModel:
        """All cells' models. Every field gets a column, so one program serves whichever vary."""
        block = self._block
        models = jax.tree.map(lambda x: np.broadcast_to(x, (block.cells, *x.shape)), block.model)
        return jax.tree.map(np.asarray, write(models, block.columns))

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
