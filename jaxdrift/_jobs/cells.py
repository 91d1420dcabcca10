"""Evaluates the cells (grid points) of a sweep whose function JAX can trace.

Every core takes the next chunk of cells when it is free. A function that simulates gets a plain
call for each cell instead, which is a call outside any JAX transformation.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._base.host import check_memory
from .._jax.fingerprint import code_digest, fingerprint
from .._jax.jaxprs import callbacks
from .._results.status import SolveError, Status
from . import devices
from .checkpoint import Checkpoint, CheckpointError
from .chunks import Programs
from .enclosure import Enclosure, within
from .grid import UNKNOWN, Arrays, Block, Grid, has_nan, known_status
from .job import tile_size
from .naming import named
from .threads import in_parallel

_CHUNK_BYTES = 2**25
_CHUNK_SECONDS = 0.2
# Failures that a plain call may be able to avoid.
_MENDABLE = Status.inaccurate, Status.not_converged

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
        self._shapes, self._structure = jax.tree.flatten(self._programs.shapes)
        self._share = devices.own_share(block.cells)

        size = sum(leaf.size * leaf.dtype.itemsize for leaf in self._shapes)
        what = f"the results of {block.cells:,} cells"
        check_memory(what, 3 * block.cells * size, "return less, or use fewer values")
        each = -(-block.cells // (devices.count() * devices.threads()))
        widest = min(each, self._programs.lanes) if self._programs.lockstep else 256
        self._width = int(np.clip(_CHUNK_BYTES // max(size, 1), 1, widest))

    def code(self) -> str | None:
        """A digest of what a cell computes, constants included; None if it calls user callbacks."""
        if self.block.verb:
            return self.block.code()
        traced = self._programs.traced
        modules = (getattr(x, "__module__", None) for x in callbacks(traced.operations.jaxpr))
        if any(not str(name).startswith(("jaxdrift.", "equinox.")) for name in modules):
            return None
        return fingerprint(traced.closed_over, code_digest(traced.operations.jaxpr))

    def fill(self, grid: Grid, tick: Callable[[float], None], checkpoint: Checkpoint) -> None:
        block, share = self.block, self._share
        devices.agree_on(block.cells, block.model, block.columns)
        results = [np.zeros((len(share), *leaf.shape), leaf.dtype) for leaf in self._shapes]
        missing = np.ones(len(share), bool)

        def keep(index: np.ndarray, found: Leaves) -> None:
            for whole, part in zip(results, found, strict=True):
                whole[index] = part
            missing[index] = False
            tick(len(index) * block.cells / len(share))

        for index, *found in self._pieces(checkpoint):
            keep(index, found)
        self._solve(np.flatnonzero(missing), checkpoint, keep)
        whole = jax.tree.unflatten(
            self._structure, [devices.joined(x, block.cells) for x in results]
        )
        output, status = jax.tree.map(lambda x: x.reshape(block.shape + x.shape[1:]), whole)
        grid.add(block.place, named(output, len(block.shape), status))
        if self._programs.report.names_order and not self._tiles:
            for cell in {0, block.cells // 2, block.cells - 1}:  # these warn of a coarse order
                self._plainly(cell, Enclosure())

    def saved(self, checkpoint: Checkpoint) -> Iterator[tuple[np.ndarray, Arrays]]:
        """The cells and arrays of each saved piece. Stops at one that does not fit this block."""
        for index, *found in self._pieces(checkpoint):
            shapes = [(len(np.atleast_1d(index)), *x.shape) for x in self._shapes]
            fits = index.ndim == 1 and [x.shape for x in found] == shapes
            if not fits or index.max() >= len(self._share):
                return
            yield index, self._named(found)

    def again(self, index: np.ndarray, _: Checkpoint) -> Arrays:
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
                # Compiles once for all threads, and here, where Ctrl-C can interrupt.
                self._programs.compile(self._width)
            workers = -(-devices.threads() // max(self._tiles, 1))
            in_parallel(work, range(workers), workers)

    def _evaluate(self, index: np.ndarray, enclosure: Enclosure) -> Leaves:
        """Evaluates those cells of this process's share, and stacks their leaves."""
        if self._tiles:
            cell = self._share[index[0]]
            if isinstance(found := self._plainly(cell, enclosure), Status):
                # Under a trace a failure is NaN with a status.
                output, _ = self._programs.one(self._programs.model_of(cell))
                found = self._as_leaves(output, found)
            return found
        leaves = self._programs.chunk(self._share.start + index, self._width)
        status = leaves[-1]
        again = np.isin(status, _MENDABLE) & self._programs.report.was_limited
        for i in np.flatnonzero(status == UNKNOWN):
            again[i], status[i] = has_nan([x[i] for x in leaves]), Status.ok
        for i in np.flatnonzero(again):
            if isinstance(found := self._plainly(self._share[index[i]], enclosure), Status):
                status[i] = found
                continue
            for whole, part in zip(leaves, found, strict=True):
                whole[i] = part[0]
        return leaves

    def _plainly(self, cell: int, enclosure: Enclosure) -> Leaves | Status:
        """One cell's leaves from a plain call, or the status of the error that it raised.

        In a plain call a simulation is faster, can be interrupted and saves as it goes, and the
        theory can try again with more nodes or another solver.
        """
        try:
            with within(enclosure), devices.alone():
                return self._as_leaves(*self.block.call(self._programs.model_of(cell)))
        except CheckpointError:
            raise
        except (ValueError, SolveError) as error:
            return getattr(error, "status", Status.invalid_input)

    def _as_leaves(self, output: Any, status: Any) -> Leaves:
        def filled(x: Any, like: Any) -> np.ndarray:
            # Under a trace an optimum's history has its full length.
            gaps = [(0, full - size) for size, full in zip(np.shape(x), like.shape, strict=True)]
            x = np.asarray(x, like.dtype)
            return (x if x.shape == like.shape else np.pad(x, gaps, constant_values=np.nan))[None]

        leaves = *jax.tree.leaves(output), known_status(output, status)
        return list(map(filled, leaves, self._shapes))

    def _pieces(self, checkpoint: Checkpoint) -> Iterator[Leaves]:
        """The saved pieces. Each has its cells' indices in the share, their leaves and statuses."""
        for key in checkpoint.keys(self.block.key()):
            yield checkpoint.get(key) or []

    def _named(self, leaves: Leaves) -> Arrays:
        output, status = jax.tree.unflatten(self._structure, leaves)
        return named(output, 1, status)
