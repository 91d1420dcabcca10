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

from .._host import check_memory, compiler_options, cores, in_parallel
from .._models.base import AbstractModel

_CHUNK_BYTES = 2**25
_CHUNK_SECONDS = 0.2


class Untraceable(Exception):
    """The function needs concrete numbers."""


def compiled_cells(
    fn: Callable[..., Any],
    model: AbstractModel,
    columns: dict[str, np.ndarray],
    arguments: dict[str, Any],
    tick: Callable[[float], None],
) -> Any:
    """The results of all cells, stacked. `columns` has each field's value in each cell."""
    cells = len(next(iter(columns.values()), [None]))
    # Every field gets a column, so that one program serves whichever of them vary.
    fixed = model.parameters()
    table = [np.broadcast_to(columns.get(name, fixed[name]), cells) for name in fixed]
    models = model.with_leaves(dict(zip(fixed, table, strict=True)))
    lockstep = jax.default_backend() != "cpu"
    # Only our own verbs are remembered. A user's function may read globals that have changed.
    ours = getattr(fn, "__module__", "").startswith("jaxdrift._") and not arguments
    one, chunk = (_programs if ours else _programs.__wrapped__)(fn, lockstep, **arguments)

    try:
        shapes = one.eval_shape(model)
    except Exception as error:  # a real fault comes again when fn is called plainly
        raise Untraceable from error
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    check_memory(
        f"the results of {cells:,} cells", 3 * cells * size, "return less, or use fewer values"
    )
    width = int(np.clip(_CHUNK_BYTES // max(size, 1), 1, min(cells, 2**14) if lockstep else 256))
    results = jax.tree.map(lambda leaf: np.empty((cells, *leaf.shape), leaf.dtype), shapes)

    def inputs(first: int) -> AbstractModel:
        index = np.minimum(np.arange(first, first + width), cells - 1)
        return jax.tree.map(lambda column: column[index], models)

    program = chunk.lower(inputs(0), 1).compile()
    lock, taken = threading.Lock(), 0

    def work(_: int, cancelled: threading.Event) -> None:
        nonlocal taken
        wanted = width if lockstep else 1
        while not cancelled.is_set():
            with lock:
                first, count = taken, min(wanted, cells - taken)
                taken += count
            if not count:
                return
            began = time.perf_counter()
            found = program(inputs(first), count)
            for whole, part in zip(*map(jax.tree.leaves, (results, found)), strict=True):
                whole[first : first + count] = np.asarray(part)[:count]
            tick(count)
            if not lockstep:
                fitting = count * _CHUNK_SECONDS / (time.perf_counter() - began)
                wanted = int(np.clip(fitting, 1, min(width, 4 * count)))

    in_parallel(work, range(cores()), cores())
    return results


@functools.lru_cache(maxsize=16)
def _programs(fn: Callable[..., Any], lockstep: bool, /, **arguments: Any) -> tuple[Any, Any]:
    one = jax.jit(lambda model: fn(model, **arguments))

    @functools.partial(jax.jit, compiler_options=compiler_options())
    def chunk(models: AbstractModel, count: Any) -> Any:
        if lockstep:
            return jax.vmap(one)(models)

        def cell(i: Any) -> Any:
            return one(jax.tree.map(lambda column: column[i], models))

        def store(i: Any, results: Any) -> Any:
            return jax.tree.map(lambda whole, part: whole.at[i].set(part), results, cell(i))

        shapes, width = jax.eval_shape(cell, 0), len(models.eta)
        empty = jax.tree.map(lambda leaf: jnp.zeros((width, *leaf.shape), leaf.dtype), shapes)
        return jax.lax.fori_loop(0, count, store, empty)

    return one, chunk
