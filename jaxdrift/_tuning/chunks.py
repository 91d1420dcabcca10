"""The compiled programs of a sweep: one for a single cell, and one for a chunk of cells.

On a CPU the cells of a chunk follow one another, so a slow one holds up no other. An accelerator
does a chunk in lockstep.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._models.base import AbstractModel
from .._simulation import devices
from .._simulation.devices import FIRST_AXIS
from .grid import Block


class Programs:
    def __init__(self, block: Block) -> None:
        self._block, self.lockstep, self._compiled = block, jax.default_backend() != "cpu", None
        fn, _, arguments = block[:3]
        # Only our own verbs are remembered. A user's function may read globals that have changed.
        ours = getattr(fn, "__module__", "").startswith("jaxdrift._") and not arguments
        make = _programs if ours else _programs.__wrapped__
        self.one, self._chunk = make(fn, self.lockstep, **arguments)

    def model_of(self, cell: int) -> AbstractModel:
        return jax.tree.map(lambda column: jnp.asarray(column[cell]), self._models)

    def compile(self, width: int) -> Any:
        """The program for chunks of up to `width` cells on each device."""
        if self._compiled is None:
            self._compiled = self._chunk.lower(*self._dealt(np.zeros(1, int), width)).compile()
        return self._compiled

    def chunk(self, cells: np.ndarray, width: int) -> list[np.ndarray]:
        """The leaves of those cells' results, stacked."""
        lanes, turn = jax.local_device_count(), np.arange(len(cells))
        found = jax.tree.leaves(self.compile(width)(*self._dealt(cells, width)))
        return [np.asarray(x)[turn % lanes * width + turn // lanes] for x in found]

    @functools.cached_property
    def _models(self) -> AbstractModel:
        """Every field gets a column, so that one program serves whichever of them vary."""
        block = self._block
        models = jax.tree.map(lambda x: np.broadcast_to(x, (block.cells, *x.shape)), block.model)
        return jax.tree.map(np.asarray, models.with_leaves(block.columns))

    def _dealt(self, cells: np.ndarray, width: int) -> tuple[AbstractModel, np.ndarray]:
        """Deals the cells out to the devices in turn."""
        lanes = jax.local_device_count()
        slots = np.arange(width * lanes).reshape(width, lanes).T.ravel()
        dealt = cells[np.minimum(slots, len(cells) - 1)]
        counts = -((np.arange(lanes) - len(cells)) // lanes)
        return jax.tree.map(lambda column: column[dealt], self._models), counts


@functools.lru_cache(maxsize=16)
def _programs(fn: Callable[..., Any], lockstep: bool, /, **arguments: Any) -> tuple[Any, Any]:
    one = jax.jit(lambda model: fn(model, **arguments))

    def chunk(models: AbstractModel, counts: Any) -> Any:
        width = len(jax.tree.leaves(models)[0])
        if lockstep:
            return jax.vmap(one)(models)

        def cell(i: Any) -> Any:
            return one(jax.tree.map(lambda column: column[i], models))

        def store(i: Any, results: Any) -> Any:
            return jax.tree.map(lambda whole, part: whole.at[i].set(part), results, cell(i))

        shapes = jax.eval_shape(cell, 0)
        empty = jax.tree.map(lambda leaf: jnp.zeros((width, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, counts[0], store, empty)

    return one, devices.sharded(chunk, FIRST_AXIS, FIRST_AXIS)
