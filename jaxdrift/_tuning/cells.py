"""Evaluates a function that JAX can trace for many values of a model's fields.

Every core takes the next chunk of cells when it is free. A function that simulates is called
plainly for each cell instead.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._checkpoints.store import Checkpoint, CheckpointError
from .._core.fields import with_fields
from .._core.model import AbstractModel
from .._fingerprint import computation
from .._host import check_memory, in_parallel
from .._results.base import AbstractResult
from .._results.coarseness import some_of, warn_if_coarse
from .._results.status import SolveError
from .._simulation import devices
from .._simulation.enclosure import Enclosure, within
from .._simulation.job import tile_size
from .chunks import Programs
from .grid import Arrays, Block, Grid, judged_in, named, results_in

_CHUNK_BYTES = 2**25
_CHUNK_SECONDS = 0.2
# Fields that results have gained since release 0.1.0, whose checkpoints hold a result's leaves by
# their position. A grid shows none of them, so no checkpoint holds them.
_UNSAVED = (".made",)

Leaves = list[np.ndarray]


class Untraceable(Exception):
    """The function needs concrete numbers."""


class Cells:
    """A block whose function JAX can trace. Each process takes its share of the cells."""

    def __init__(self, block: Block) -> None:
        self.block = block
        try:
            with within(Enclosure()) as enclosure:
                self._programs = Programs(block)
        except Exception as error:  # a real fault comes again when fn is called plainly
            raise Untraceable from error
        # The most tiles in one of its simulations, or 0 if it has none.
        self._tiles = max((-(-job.runs // tile_size(job)) for job in enclosure.jobs), default=0)
        leaves, self._structure = jax.tree.flatten_with_path(self._programs.shapes)
        self._shapes = [shape for _, shape in leaves]
        self._is_saved = [not jax.tree_util.keystr(x).endswith(_UNSAVED) for x, _ in leaves]
        self._share = devices.own_share(block.cells)

        size = sum(leaf.size * leaf.dtype.itemsize for leaf in self._shapes)
        what = f"the results of {block.cells:,} cells"
        check_memory(what, 3 * block.cells * size, "return less, or use fewer values")
        each = -(-block.cells // devices.count())
        widest = min(each, 2**14) if self._programs.lockstep else 256
        self._width = int(np.clip(_CHUNK_BYTES // max(size, 1), 1, widest))

    def code(self) -> str:
        """What a cell computes, with every number that the function reads from elsewhere."""
        return computation(jax.jit(lambda model: self._programs.function(model)), self.block.model)

    def fill(self, grid: Grid, tick: Callable[[float], None], checkpoint: Checkpoint) -> None:
        block, share = self.block, self._share
        devices.agree_on(block.cells, block.model, block.columns)
        results = [np.zeros((len(share), *leaf.shape), leaf.dtype) for leaf in self._shapes]
        missing = np.ones(len(share), bool)

        def keep(index: np.ndarray, found: Leaves) -> None:
            for whole, part in zip(self._saved_of(results), found, strict=True):
                whole[index] = part
            missing[index] = False
            tick(len(index) * block.cells / len(share))

        for index, *found in self._pieces(checkpoint):
            keep(index, found)
        self._solve(np.flatnonzero(missing), checkpoint, keep)
        whole = jax.tree.unflatten(
            self._structure, [devices.joined(x, block.cells) for x in results]
        )
        shaped = jax.tree.map(lambda x: x.reshape(block.shape + x.shape[1:]), whole)
        grid.add(block.place, named(shaped, len(block.shape)))
        if not self._tiles:  # else each verb has been called plainly, and has done so itself
            self._check_quadrature(whole)

    def saved(self, checkpoint: Checkpoint) -> Iterator[tuple[np.ndarray, Arrays]]:
        """The cells of each piece with their arrays, up to a piece that is not this block's."""
        for index, *found in self._pieces(checkpoint):
            shapes = [(len(np.atleast_1d(index)), *x.shape) for x in self._saved_of(self._shapes)]
            fits = index.ndim == 1 and [x.shape for x in found] == shapes
            if not fits or index.max() >= len(self._share):
                return
            yield index, self._named(found)

    def again(self, index: np.ndarray) -> Arrays:
        step = 1 if self._tiles else self._width * devices.local_count()
        chunks = [
            self._evaluate(index[i : i + step], Enclosure()) for i in range(0, len(index), step)
        ]
        return self._named([np.concatenate(parts) for parts in zip(*chunks, strict=True)])

    def _solve(self, todo: np.ndarray, checkpoint: Checkpoint, keep: Any) -> None:
        lock, lanes = threading.Lock(), devices.local_count()

        def work(_: int, cancelled: threading.Event) -> None:
            nonlocal todo
            wanted = self._width if self._programs.lockstep else 1
            while not cancelled.is_set():
                with lock:
                    index, todo = np.split(todo, [1 if self._tiles else wanted * lanes])
                if not len(index):
                    return
                key, began = self.block.key(index[0]), time.perf_counter()
                enclosure = Enclosure(checkpoint.within(key), cancelled)
                checkpoint.put(key, [index, *(found := self._evaluate(index, enclosure))])
                enclosure.checkpoint.clear()
                keep(index, found)
                if not self._programs.lockstep:
                    fitting = wanted * _CHUNK_SECONDS / (time.perf_counter() - began)
                    wanted = int(np.clip(fitting, 1, min(self._width, 4 * wanted)))

        if len(todo):
            if not self._tiles:
                # Here, where Ctrl-C is heard, and once for all threads.
                self._programs.compile(self._width)
            workers = -(-devices.threads() // max(self._tiles, 1))
            in_parallel(work, range(workers), workers)

    def _evaluate(self, index: np.ndarray, enclosure: Enclosure) -> Leaves:
        """The saved leaves of those cells of the share, stacked."""
        if self._tiles:
            return self._saved_of(self._simulated(self._share[index[0]], enclosure))
        return self._saved_of(self._programs.chunk(self._share.start + index, self._width))

    def _simulated(self, cell: int, enclosure: Enclosure) -> Leaves:
        """A plain call, in which a simulation is faster, hears Ctrl-C and saves as it goes."""
        model = self._programs.model_of(cell)
        try:
            with within(enclosure), devices.alone():
                found = self._programs.function(model)
        except CheckpointError:
            raise
        except (ValueError, SolveError):
            found = self._programs.one(model)  # where a failure is NaN with a status

        def filled(x: Any, like: Any) -> np.ndarray:
            # Under a trace an optimum's history has its full length.
            gaps = [(0, full - own) for own, full in zip(np.shape(x), like.shape, strict=True)]
            x = np.asarray(x, like.dtype)
            return (x if x.shape == like.shape else np.pad(x, gaps, constant_values=np.nan))[None]

        return list(map(filled, jax.tree.leaves(found), self._shapes))

    def _check_quadrature(self, whole: Any) -> None:
        """Works out some of the cells again, with a finer quadrature."""
        if not (found := judged_in(whole)):
            return
        first, model = next(iter(found.values())), self.block.model
        cells = some_of(first.reshape(len(first), -1)[:, -1])
        made = [x.model for x in results_in(whole) if isinstance(x, AbstractResult)]
        if set(map(_order, jax.tree.map(lambda x: x[0], made))) - {None, _order(model)}:
            # The function makes models of its own. Called plainly, its verbs judge those.
            for cell in cells[:3]:
                with contextlib.suppress(ValueError, SolveError), devices.alone():
                    self._programs.function(self._programs.model_of(cell))
            return

        def again(finer: AbstractModel) -> dict[str, np.ndarray]:
            models = (with_fields(self._programs.model_of(i), order=finer.order) for i in cells)
            each = [judged_in(self._programs.one(model)) for model in models]
            return {name: np.stack([one[name] for one in each]) for name in found}

        warn_if_coarse(model, model.start(), {name: x[cells] for name, x in found.items()}, again)

    def _pieces(self, checkpoint: Checkpoint) -> Iterator[Leaves]:
        """Each holds the numbers of its cells within the share, and then their leaves."""
        return (checkpoint.get(key) or [] for key in checkpoint.keys(self.block.key()))

    def _saved_of(self, leaves: list[Any]) -> list[Any]:
        return [x for x, saved in zip(leaves, self._is_saved, strict=True) if saved]

    def _named(self, saved: Leaves) -> Arrays:
        given = iter(saved)
        leaves = [next(given) if is_saved else None for is_saved in self._is_saved]
        return named(jax.tree.unflatten(self._structure, leaves), 1)


def _order(model: AbstractModel) -> int | None:
    return model.quadrature_order(model.start())
