"""Evaluates a function for many values of a model's fields, in chunks of bounded size.

On a CPU the cells of a chunk follow one another, so a slow one holds up no other, and every core
takes the next chunk when it is free. An accelerator does a chunk in lockstep.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._fingerprint import computation
from .._host import check_memory, in_parallel
from .._models.base import AbstractModel
from .._simulation import devices
from .._simulation.checkpoint import Checkpoint
from .._simulation.devices import FIRST_AXIS

_CHUNK_BYTES = 2**25
_CHUNK_SECONDS = 0.2


class Untraceable(Exception):
    """The function needs concrete numbers."""


class Cells:
    """fn(model, **arguments), compiled for any values of the model's real fields."""

    def __init__(
        self, fn: Callable[..., Any], model: AbstractModel, arguments: dict[str, Any]
    ) -> None:
        self._model, self._lockstep = model, jax.default_backend() != "cpu"
        # Only our own verbs are remembered. A user's function may read globals that have changed.
        ours = getattr(fn, "__module__", "").startswith("jaxdrift._") and not arguments
        make = _programs if ours else _programs.__wrapped__
        self._one, self._chunk = make(fn, self._lockstep, **arguments)
        try:
            self._shapes = self._one.eval_shape(model)
        except Exception as error:  # a real fault comes again when fn is called plainly
            raise Untraceable from error

    def text(self) -> str:
        """What a cell computes, with every number that the function reads from elsewhere."""
        return computation(self._one, self._model)

    def solve(
        self,
        columns: dict[str, np.ndarray],
        tick: Callable[[float], None],
        checkpoint: Checkpoint,
        name: str,
    ) -> Any:
        """The results of all cells, stacked. `columns` has each field's value in each cell."""
        cells, lanes = len(next(iter(columns.values()), [None])), jax.local_device_count()
        # Every field gets a column, so that one program serves whichever of them vary.
        models = jax.tree.map(lambda x: np.broadcast_to(x, (cells, *x.shape)), self._model)
        models = jax.tree.map(np.asarray, models.with_leaves(columns))
        shapes, structure = jax.tree.flatten(self._shapes)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in shapes)
        check_memory(
            f"the results of {cells:,} cells", 3 * cells * size, "return less, or use fewer values"
        )
        widest = min(-(-cells // jax.device_count()), 2**14) if self._lockstep else 256
        width = int(np.clip(_CHUNK_BYTES // max(size, 1), 1, widest))

        share = devices.own_share(cells, self._model, columns)
        results = [np.empty((len(share), *leaf.shape), leaf.dtype) for leaf in shapes]
        missing = np.ones(len(share), bool)

        def keep(index: np.ndarray, *found: np.ndarray) -> None:
            for whole, part in zip(results, found, strict=True):
                whole[index] = part
            missing[index] = False
            tick(len(index) * cells / len(share))

        for saved in checkpoint.under(f"{name} "):
            keep(*saved)
        todo, lock = np.flatnonzero(missing), threading.Lock()

        def inputs(index: np.ndarray) -> tuple[AbstractModel, np.ndarray]:
            """Deals the cells out to the devices in turn."""
            slots = np.arange(width * lanes).reshape(width, lanes).T.ravel()
            dealt = share.start + index[np.minimum(slots, len(index) - 1)]
            counts = -((np.arange(lanes) - len(index)) // lanes)
            return jax.tree.map(lambda column: column[dealt], models), counts

        def work(_: int, cancelled: threading.Event) -> None:
            nonlocal todo
            wanted = width if self._lockstep else 1
            while not cancelled.is_set():
                with lock:
                    index, todo = np.split(todo, [wanted * lanes])
                if not len(index):
                    return
                began, turn = time.perf_counter(), np.arange(len(index))
                found = jax.tree.leaves(program(*inputs(index)))
                found = [np.asarray(x)[turn % lanes * width + turn // lanes] for x in found]
                checkpoint.put(f"{name} {index[0]}", [index, *found])
                keep(index, *found)
                if not self._lockstep:
                    fitting = wanted * _CHUNK_SECONDS / (time.perf_counter() - began)
                    wanted = int(np.clip(fitting, 1, min(width, 4 * wanted)))

        if len(todo):
            program = self._chunk.lower(*inputs(todo[:1])).compile()
            in_parallel(work, range(devices.threads()), devices.threads())
        return jax.tree.unflatten(structure, [devices.joined(x, cells) for x in results])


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
